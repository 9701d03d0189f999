"""What an adaptive attacker knows of a sentry, and the losses that it can compute from that.

The sentry's default detector compares an image with its views, which are harmless copies such as random
crops, and with the opinion of a second model. An attacker with the `.sentry` file has the secret key that
seeds the views, and the second model. An attacker without the file lacks the key and a private second model,
and aims at public stand-ins for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from toposentry.attacks.goals import lead_of
from toposentry.attacks.stand_ins import Opponent, standardised_rows
from toposentry.attacks.task import AttackTask, as_saved, features_of
from toposentry.detectors.default import DefaultDetector
from toposentry.detectors.default.disagreement import confidences_of
from toposentry.detectors.default.gate import DOUBTS
from toposentry.detectors.default.opinions import Comparison
from toposentry.detectors.default.passes import Tensors
from toposentry.images.convert import to_levels
from toposentry.models import Features, Model
from toposentry.models.second import detail_preprocess
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration
from toposentry.sentry.measuring import keyed_digest

# The attack pushes the original class this many logits behind the best other class.
LOGIT_MARGIN = 0.25
# The attack aims this many standard deviations below each score at which the detector flags an image, because
# other views give other scores.
SLACK = 1.0
# The gate's signals do not depend on the key, and need less slack. Their excesses are multiplied by this.
_GATE_GAIN = 2.0
# This gives the results of the views, from the images' pixels, their own results and their seeds.
ViewRunner = Callable[[Tensor, Features, Sequence[bytes]], Features]


@dataclass(frozen=True)
class Losses:
    """The quantities that the attack lowers, for n images.

    Attributes:
        own: The guarded model's results.
        leads: The (n,) lead, in logits, of the classes to leave over those to reach.
        excesses: The (thresholds, n) excess over each threshold on the guarded model's evidence, in standard
            deviations. The first row is for the verdict `attacked`.
        disputes: The (1, n) excess of the second model's doubt. It has no rows if the attacker lacks that
            model.
    """

    own: Features
    leads: Tensor
    excesses: Tensor
    disputes: Tensor

    @property
    def worst(self) -> Tensor:
        """Each image's highest excess. An image is called `clean` if it is negative."""
        return torch.cat([self.excesses, self.disputes]).detach().amax(dim=0)

    @property
    def fooling_rows(self) -> list[int]:
        """The indices of the images that fool the guarded model with room to spare."""
        return torch.nonzero(self.leads < -LOGIT_MARGIN / 2).flatten().tolist()


@dataclass(frozen=True)
class Knowledge:
    """What an attacker knows of a fitted default detector that scans at the false positive rate `alpha`.

    Attributes:
        detector: The fitted detector.
        calibration: The clean scores that set its thresholds.
        key: The key that seeds the views. If it is None, the attacker takes a random one. The views also
            depend on the pixels, so they differ at each step, and momentum averages the gradient over them.
        alpha: The false positive rate of the scan.
        has_second: Whether the attacker has the detector's second model.
        stand_ins: The models to aim at if it does not, or if the second model gives no gradients.
        has_detail: Whether the second model reads the original image, as in a scan. In an evaluation it
            reads the guarded model's input.
        is_random: Whether each image must reach a random class, and not the easiest one.
        aims_at_gate: Whether to aim at being cleared by the detector's gate, if it has one, and to ignore the
            views. Otherwise the aim is to pass with all the evidence.
    """

    detector: DefaultDetector
    calibration: Calibration
    key: bytes | None = field(repr=False)
    alpha: float = DEFAULT_ALPHA
    has_second: bool = True
    stand_ins: tuple[Opponent, ...] = ()
    has_detail: bool = True
    is_random: bool = False
    aims_at_gate: bool = True

    @property
    def takes_gate(self) -> bool:
        """Whether the detector has a gate, and the attacker aims at it."""
        return self.aims_at_gate and self.detector.gate is not None

    @property
    def _known(self) -> Opponent | None:
        """The second model, if there is one and the attacker has it."""
        second, test = self.detector.second_model, self.detector.disagreement
        return Opponent(second, test) if second and test and self.has_second else None

    @torch.no_grad()
    def targets(self, task: AttackTask) -> Tensor | None:
        """Return a mask of the score that each image must make the highest, or None if any other will do.

        The easiest class is the one that the guarded model and the opponents together find likeliest.
        """
        if self.is_random and task.goal.task != "embedding":
            return task.goal.random_target(task.generator)
        own = features_of(task.model, task.originals)
        opponents = [known] if (known := self._known) else self.stand_ins
        crops = [task.model.preprocess.resize(image) for image in task.originals]
        eases = (one.class_ease(one.compare(task.model, own, crops)) for one in opponents)
        if not (votes := [ease for ease in eases if ease is not None]):
            return None
        ease = torch.stack([standardised_rows(own.logits), *votes]).sum(dim=0).to(task.goal.own.device)
        return one_hot(ease.masked_fill(task.goal.own, -torch.inf).argmax(dim=1), ease.shape[1]).bool()

    def losses(
        self,
        task: AttackTask,
        inputs: Sequence[Tensor],
        targets: Tensor | None,
        run_views: ViewRunner | None = None,
    ) -> Losses:
        """Run the models that the attacker has on `inputs`, which are (C, H, W) images in [0, 1]."""
        model, detector = task.model, self.detector
        pixels = torch.stack([as_saved(model.preprocess, image) for image in inputs])
        seeds = [keyed_digest(self.key or b"", to_levels(image.detach()).cpu()) for image in pixels]
        own = model(pixels)
        leads = task.goal.lead(own) if targets is None else -lead_of(task.goal.scores(own), targets)
        seen, classes = None, classes_of(model, targets)
        if (known := self._known) is not None:
            seen = known.compare(model, own, self.crops(model, known.model, inputs))
        doubts = [known.doubt(seen, classes, index) for index in (0, 1)] if known and seen else []
        if self.takes_gate:
            measured = detector.measure_first_stage(model, pixels, own, seeds)
            return Losses(own, leads.cpu(), *self._gate_excesses(measured, doubts))
        views = None if run_views is None else run_views(pixels, own, seeds)
        measured = detector.measure_tensors(model, pixels, own, seeds, views)
        return Losses(own, leads.cpu(), *self._score_excesses(measured, seen, doubts))

    def _gate_excesses(self, measured: Tensors, doubts: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the `excesses` and `disputes` of an image that should be cleared without its views."""
        detector, gate = self.detector, self.detector.gate
        assert gate is not None
        signals = {
            **detector.first_stage_evidence(measured),
            **dict(zip(DOUBTS, doubts, strict=False)),
        }
        excesses = {
            name: _GATE_GAIN * (signals[name] - gate.limits[name]) for name in gate.limits if name in signals
        }
        disputes = torch.empty(0, len(measured["predictions"]), dtype=torch.float64)
        if doubts:
            disputes = torch.stack([excesses.pop(name) for name in DOUBTS]).amax(dim=0, keepdim=True)
        # Only the signs of noise are worth lowering before the prediction has changed.
        altered = [
            excesses.pop(kind.name) for kind in detector.evidence if kind.altered_sign and kind.gate_share
        ]
        attacked = detector.attacked_score(signals) - self.calibration.threshold(self.alpha, "attacked")
        return torch.stack([torch.stack([attacked, *excesses.values()]).amax(dim=0), *altered]), disputes

    def _score_excesses(
        self, measured: Tensors, seen: Comparison | None, doubts: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the `excesses` and `disputes` of an image that should pass with all its evidence."""
        detector, calibration, test = self.detector, self.calibration, self.detector.disagreement
        evidence = detector.standardised_evidence(measured)
        threshold = calibration.threshold(self.alpha, "attacked")
        # Behind a gate, most clean images' scores lack the views, and so vary less than the sum does.
        spread = test.unit if test and detector.gate else float(calibration.scores[0].std()) or 1
        if not self.has_second:
            # The unknown second model may add to the sum, so the attack aims at the clean images' mean of 0.
            threshold = min(threshold, SLACK * spread)
        attacked = detector.attacked_score(evidence) - threshold
        altered = detector.altered_evidence(evidence) - calibration.threshold(self.alpha, "altered")
        disputes = torch.empty(0, len(attacked), dtype=torch.float64)
        if test is not None and seen is not None:
            added, (first, second) = test.addition(test.doubts(seen), confidences_of(measured)), doubts
            attacked = attacked + added
            disputes = first[None] - test.limit(threshold)
            # The addition has no gradient. While it keeps the sum too high, both doubts count as too high.
            is_adding = (added > 0) & (attacked > -SLACK * spread)
            raised = (-SLACK / 2 - disputes.detach()).clamp(min=0) + (second - second.detach())
            disputes = disputes + raised * is_adding
        attacked = detector.with_own_tests(attacked + threshold, evidence) - threshold
        return torch.stack([attacked / spread, *altered]), disputes

    def crops(self, guarded: Model, second: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the part of each image that both models see, in as much detail as `second` gets."""
        detail = detail_preprocess(guarded.preprocess, second.preprocess) if self.has_detail else None
        return [as_saved(detail or guarded.preprocess, image) for image in inputs]


def classes_of(model: Model, targets: Tensor | None) -> Tensor | None:
    """Return the index of each image's target class, or None if the attack has no such class."""
    if targets is None or model.recipe.task != "single-label":
        return None
    return targets.int().argmax(dim=1).cpu()
