"""What each part of the default detector adds, as docs/ablation-tables.md.

    python benchmarks/ablation.py DATA

`splits.py` says what DATA holds. The images are those of `detection.py`, and are measured once.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from subjects import HARMLESS, Subject, spread, write_tables
from toposentry.arrays import Arrays, join, take
from toposentry.attacks.task import as_saved
from toposentry.detectors.default import WEIGHTS, DefaultDetector
from toposentry.detectors.views import CORNER_PAD, CROP, JPEG, PAD, view_features, with_views
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.protocol import harmless_sets
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import Study
from toposentry.report.tables import Table
from toposentry.sentry.calibration import DEFAULT_ALPHA
from toposentry.sentry.clean_set import calibrate

INTRODUCTION = """# Tables for the parts of the default detector

`python benchmarks/ablation.py DATA` writes this page, and [Results](results.md) explains it. Alpha is 0.05.
Each percentage is a mean over refits, with their 5th and 95th percentiles in brackets.
"""
ABLATION_FITS = 8
AIMED, STEPS = 16, 24


class Variant(DefaultDetector):
    """The default with other `weights`, with evidence `swapped` for another measure, or without a view."""

    # No variant's tail has been measured, so their fits are not screened.
    has_light_tail = False

    def __init__(self, model, weights=WEIGHTS, swapped=None, without=()):
        super().__init__()
        self.weights, self._swapped, self._without = weights, swapped or {}, without
        self.prepare(model, 0)

    def fit(self, reference, attacked=None):
        # A view that changes every prediction is one that the fit drops.
        predictions = reference["predictions"].copy()
        predictions[:, [1 + row for row, view in enumerate(self._offered) if view in self._without]] = -1
        return super().fit({**reference, "predictions": predictions})

    def _raw(self, observed, novelty, doubts):
        lengths = torch.cdist(*self._cloud(observed).tensor_split([1], dim=1))[:, 0]
        swapped = {name: plain(lengths) for name, plain in self._swapped.items()}
        return super()._raw(observed, novelty, doubts) | swapped


def variants(subject: Subject) -> dict[str, Callable[[], Variant]]:
    make = partial(Variant, subject.model)
    kinds = [name for name in WEIGHTS if subject.is_lenet or name != "second_opinion"]
    plain = {"mean": partial(torch.mean, dim=1), "least": partial(torch.amin, dim=1)}
    views = {"the crop": [CROP], "the padding": [PAD, CORNER_PAD], "JPEG": [JPEG]}
    if subject.is_lenet:
        offered = make().views
        views = {
            "JPEG": [JPEG],
            "the bit depths": [view for view in offered if view.bits < 8],
            "the median": [view for view in offered if view.median > 1],
        }
    return {
        "The default": make,
        **{f"Without {name}": partial(make, WEIGHTS | {name: 0}) for name in kinds},
        **{
            f"The {name} distance for insertion": partial(make, swapped={"view_insertion": function})
            for name, function in plain.items()
        },
        "Insertion alone": partial(make, {"view_insertion": 1}),
        **{
            f"The {name} distance alone": partial(make, {"view_insertion": 1}, {"view_insertion": function})
            for name, function in plain.items()
        },
        **{f"Without {name}": partial(make, without=dropped) for name, dropped in views.items()},
    }


def ablation(subject: Subject, holdout: Arrays, attacks: list[Arrays], harmless: list[Arrays]) -> Table:
    rows = []
    for title, make in variants(subject).items():
        found = []
        for seed in range(ABLATION_FITS):
            calibration = calibrate(detector := make(), holdout, seed)
            limits = [calibration.threshold(DEFAULT_ALPHA, verdict) for verdict in ("attacked", "altered")]
            over = [detector.score(one).both() > np.array(limits)[:, None] for one in attacks + harmless]
            attacked, flagged = np.array([(one[0].mean(), one.any(axis=0).mean()) for one in over]).T
            cut = len(attacks)
            found.append([1 - attacked[:cut].mean(), attacked[cut:].max(), 1 - flagged[:cut].mean()])
        rows.append([title, *map(spread, np.array(found).T)])
    columns = ["Detector", "Attacks not attacked", "Worst harmless change", "Attacks called clean"]
    return Table(f"Ablation, over {ABLATION_FITS} fits", columns, rows, digits=1, scale=100)


def aimed_at_views(study: Study, detector: DefaultDetector, aim: str, group: Arrays) -> Arrays:
    """PGD that carries the runner-up class into the views, and lowers the score or their plain distance."""
    model, random = study.model, np.random.default_rng(0)
    start = torch.stack(list(study.sources(group, at_input_size=False))).float()
    targets = torch.tensor(group["logits"]).topk(2).indices[:, 1].repeat_interleave(detector.passes)
    images, momentum = start, torch.zeros_like(start)
    for step in range(STEPS):
        inputs = (images / 255).requires_grad_()
        pixels = torch.stack([as_saved(model, image) for image in inputs])
        own = model(pixels)
        views = view_features(model, detector.views, pixels, [random.bytes(8) for _ in pixels])
        observed, logits = (
            detector.observe(pixels, own, views),
            with_views(own.logits, views.logits).flatten(0, 1),
        )
        if aim == "score":
            hiding = detector.attacked_score(detector.evidence(observed)).mean() / 2
        else:
            hiding = 10 * (observed["embeddings"][:, 1:] - observed["embeddings"][:, :1]).norm(dim=2).mean()
        (gradient,) = torch.autograd.grad(cross_entropy(logits, targets) + hiding, inputs)
        momentum = 0.7 * momentum + normalize(gradient.flatten(1)).view_as(gradient)
        images = (
            (images - (1 - 0.8 * step / STEPS) * momentum.sign()).clamp(start - 4, start + 4).clamp(0, 255)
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
    columns = ["Aim", "Fit", "Fool the model", "Attacked", "Novelty", "Stability", "Low insertion", "Any"]
    return Table(
        f"Counts of {AIMED} images under PGD 4/255 aimed at the views alone, {STEPS} steps", columns, rows
    )


def tables(subject: Subject) -> Iterator[Table]:
    study = subject.study()
    measured = partial(measure_group, study, Variant(subject.model))
    attacks = [measured(study.image_set(settings, subject.count).changed) for settings in subject.attacks]
    image_sets = harmless_sets(study, Plan(subject.attacks, subject.count), at_input_size=False)
    harmless = [
        measured(image_set.changed) for image_set in image_sets if image_set.title.startswith(HARMLESS)
    ]
    yield ablation(subject, measured(study.holdout), attacks, harmless)
    if not subject.is_lenet:
        yield altered_evidence(study)


if __name__ == "__main__":
    write_tables(__doc__, "ablation-tables.md", INTRODUCTION, tables)
