"""What each part of the default detector adds, as docs/tables/ablation.md.

    python benchmarks/ablation.py DATA

`splits.py` says what DATA holds. The images are those of `detection.py`, and are measured once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from subjects import HARMLESS, Subject, spread, write_tables
from tiny import sized
from toposentry import Model
from toposentry.arrays import Arrays, join, take
from toposentry.attacks.task import as_saved
from toposentry.detectors import DefaultDetector, Evidence, Observations, View
from toposentry.detectors.default.view_insertion import ViewInsertion
from toposentry.detectors.views import CORNER_PAD, CROP, JPEG, PAD, view_distances
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.protocol import harmless_sets
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import Study
from toposentry.report.tables import Table
from toposentry.sentry.calibration import DEFAULT_ALPHA
from toposentry.sentry.clean_set import calibrate

INTRODUCTION = """# The parts of the default detector

`python benchmarks/ablation.py DATA` writes this page. Alpha is 0.05. Each percentage is a mean over several
fits, with their 5th and 95th percentiles in brackets. The attacks are the five of [the comparison with
other detectors](detection.md).
"""
ABLATION_FITS, AIMED, STEPS, LEVELS = sized((8, 16, 24, 4), (1, 8, 6, 120))


class PlainDistance(Evidence):
    """The mean or the least distance from the image to its views, which needs no topology."""

    name = "plain_distance"

    def __init__(self, kind: str) -> None:
        super().__init__(weight=1.0, altered_sign=-1)
        self.kind = kind

    def score(self, observed: Observations) -> torch.Tensor:
        distances = view_distances(observed.centred)
        return distances.mean(dim=1) if self.kind == "mean" else distances.amin(dim=1)


class Variant(DefaultDetector):
    """The default detector with another list of evidence, or with fewer views."""

    # No variant's tail has been measured, so their fits are not screened.
    has_light_tail = False

    def __init__(self, model: Model, candidates=DefaultDetector.candidates, views=None) -> None:
        super().__init__(views=views)
        self.candidates = candidates
        self.prepare(model, 0)


def variants(subject: Subject) -> dict[str, Callable[[], Variant]]:
    """Return the default detector, and its forms that lack a kind of evidence, topology, or a view."""
    make = partial(Variant, subject.model)
    kinds, views = make().evidence, make().views
    (insertion,) = (kind for kind in kinds if isinstance(kind, ViewInsertion))
    plain = [PlainDistance("mean"), PlainDistance("least")]
    if subject.is_lenet:
        dropped = {
            "the bit depths": [view for view in views if view.bits < 8],
            "the median": [view for view in views if view.median > 1],
        }
    else:
        dropped = {"the crop": [CROP], "the padding": [PAD, CORNER_PAD]}

    def without(left_out, items):
        return [item for item in items if item not in left_out]

    return {
        "The default": make,
        **{f"Without {kind.name}": partial(make, without([kind], kinds)) for kind in kinds},
        **{
            f"The {one.kind} distance for insertion": partial(make, [one, *without([insertion], kinds)])
            for one in plain
        },
        "Insertion alone": partial(make, [insertion]),
        **{f"The {one.kind} distance alone": partial(make, [one]) for one in plain},
        **{
            f"Without {name}": partial(make, views=without(left_out, views))
            for name, left_out in (dropped | {"JPEG": [JPEG]}).items()
        },
    }


def of_views(measured: Arrays, all_views: Sequence[View], views: Sequence[View]) -> Arrays:
    """Return the measurements that a detector with only these `views` would have made."""
    columns = [0, *(1 + all_views.index(view) for view in views)]
    return {
        **measured,
        **{name: measured[name][:, columns] for name in ("predictions", "embeddings", "logs")},
    }


def ablation(subject: Subject, holdout: Arrays, attacks: list[Arrays], harmless: list[Arrays]) -> Table:
    rows, all_views = [], Variant(subject.model).views
    for title, make in variants(subject).items():
        fitted, *tested = (of_views(one, all_views, make().views) for one in (holdout, *attacks, *harmless))
        found = []
        for seed in range(ABLATION_FITS):
            calibration = calibrate(detector := make(), fitted, seed)
            limits = [calibration.threshold(DEFAULT_ALPHA, verdict) for verdict in ("attacked", "altered")]
            over = [detector.score(one).both() > np.array(limits)[:, None] for one in tested]
            attacked, flagged = np.array([(one[0].mean(), one.any(axis=0).mean()) for one in over]).T
            cut = len(attacks)
            found.append([1 - attacked[:cut].mean(), attacked[cut:].max(), 1 - flagged[:cut].mean()])
        rows.append([title, *map(spread, np.array(found).T)])
    columns = ["Detector", "Attacks not called attacked", "Worst harmless change", "Attacks called clean"]
    return Table(f"Ablation, over {ABLATION_FITS} fits", columns, rows, digits=1, scale=100)


class KeepingLogits(Model):
    """Keeps the views' logits, of which the detector's measurements hold only the leading classes."""

    def embed_views(self, pixels, corner=1.0):
        features = super().embed_views(pixels, corner)
        self.view_logits.append(features.logits)
        return features


def aimed_at_views(study: Study, detector: DefaultDetector, aim: str, group: Arrays) -> Arrays:
    """PGD that carries the runner-up class into the views, and lowers the score or their plain distance."""
    model = KeepingLogits(study.model.backend, study.model.recipe, study.model.class_vectors)
    random = np.random.default_rng(0)
    start = torch.stack(list(study.sources(group, at_input_size=False))).float()
    targets = torch.tensor(group["logits"]).topk(2).indices[:, 1]
    images, momentum = start, torch.zeros_like(start)
    for step in range(STEPS):
        inputs = (images / 255).requires_grad_()
        pixels = torch.stack([as_saved(model.preprocess, image) for image in inputs])
        own, model.view_logits = model(pixels), []
        measured = detector.measure_tensors(model, pixels, own, [random.bytes(8) for _ in pixels])
        fooling = sum(
            cross_entropy(logits, targets.repeat_interleave(len(logits) // len(pixels)), reduction="sum")
            for logits in (own.logits, *model.view_logits)
        ) / (len(pixels) * detector.passes)
        if aim == "score":
            hiding = detector.attacked_score(detector.standardised_evidence(measured)).mean() / 2
        else:
            hiding = 10 * view_distances(measured["embeddings"]).mean()
        (gradient,) = torch.autograd.grad(fooling + hiding, inputs)
        momentum = 0.7 * momentum + normalize(gradient.flatten(1)).view_as(gradient)
        images = (
            (images - LEVELS / 4 * (1 - 0.8 * step / STEPS) * momentum.sign())
            .clamp(start - LEVELS, start + LEVELS)
            .clamp(0, 255)
        )
    return {"pixels": study.resized(iter(images.round().byte()))}


def altered_evidence(study: Study) -> Table:
    """What the evidence for `altered` adds, against attackers who overlook it."""
    fits = {}
    for title, group in (("clean", study.holdout), ("mixed", study.mixed(at_input_size=False))):
        detector = Variant(study.model)
        fits[title] = detector, calibrate(detector, measure_group(study, detector, group), 0)
    originals, rows = study.originals(AIMED), []
    for aim in ("score", "distance"):
        parts = (take(originals, slice(start, start + 8)) for start in range(0, AIMED, 8))
        attack = partial(aimed_at_views, study, fits["clean"][0], aim)
        cached = partial(study.cache.get, (study.identity, aim), code=code_digest(aimed_at_views, Variant))
        made = join([cached(one["pixels"], partial(attack, one)) for one in parts])
        made = study.group("", made["pixels"], 0)
        fooling = take(made, study.predictions(made) != study.predictions(originals))
        for title, (detector, calibration) in fits.items():
            scores = detector.score(measure_group(study, detector, fooling))
            odd = detector.altered_evidence(
                {name: torch.tensor(values) for name, values in scores.evidence.items()}
            )
            over = odd.numpy() > calibration.threshold(DEFAULT_ALPHA, "altered")
            over = np.vstack([scores.attacked > calibration.threshold(DEFAULT_ALPHA), over])
            rows.append(
                [aim, title, len(scores.main), *over.sum(axis=1).tolist(), int(over.any(axis=0).sum())]
            )
    columns = [
        "Aim",
        "Fit",
        "Fool the model",
        "Attacked",
        *(kind.name for kind in detector.evidence if kind.altered_sign),
        "Any",
    ]
    return Table(
        f"Counts of {AIMED} images under PGD {LEVELS}/255 aimed at the views alone, {STEPS} steps",
        columns,
        rows,
    )


def tables(subject: Subject) -> Iterator[Table]:
    study = subject.study()
    measured = partial(measure_group, study, Variant(subject.model))
    attacks = [measured(study.image_set(settings, subject.count).changed) for settings in subject.attacks]
    image_sets = harmless_sets(study, subject.attacks, subject.count, at_input_size=False)
    harmless = [
        measured(image_set.changed) for image_set in image_sets if image_set.title.startswith(HARMLESS)
    ]
    yield ablation(subject, measured(study.holdout), attacks, harmless)
    if not subject.is_lenet:
        yield altered_evidence(study)


if __name__ == "__main__":
    write_tables(__doc__, "ablation", INTRODUCTION, tables)
