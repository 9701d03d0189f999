"""Public models that stand in for a second model which the attacker lacks.

The attacker fits a head to each of them on clean images, as `fit` does for the real second model. A
perturbation that convinces all the stand-ins, under random crops, has the best chance of convincing it too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, join
from toposentry.detectors.default.disagreement import FEATURES, SCORES, Disagreement, measure_second
from toposentry.detectors.default.opinions import ClassOpinion, Comparison
from toposentry.errors import ToposentryError
from toposentry.models import Features, Model
from toposentry.models.loaders.second_models import PUBLIC_SIDES, SecondModel, load_second_model

MIN_OWN_IMAGES = 25
# Each side of a random crop keeps at least this fraction of the image.
_MIN_CROP = 0.7


@dataclass(frozen=True)
class Opponent:
    """A second model or a stand-in, with its fitted test."""

    model: Model
    test: Disagreement

    def compare(self, guarded: Model, own: Features, crops: Sequence[Tensor]) -> Comparison:
        """Run the model on `crops`, and return its results beside the `guarded` model's `own`."""
        if not self.model.has_gradients:
            crops = [crop.detach() for crop in crops]
        second = measure_second(self.model, guarded.recipe, crops)
        answers = _answers(guarded, own, self.test.opinion.protected)
        return Comparison(*answers, second[FEATURES], second[SCORES])

    def doubt(self, seen: Comparison, classes: Tensor | None, index: int = 0) -> Tensor:
        """Return one doubt in standard deviations, as if the guarded model had given `classes`, if any."""
        seen = seen if classes is None else replace(seen, classes=classes)
        return self.test.standardised(self.test.opinions[index].doubt(seen), index)

    def class_ease(self, seen: Comparison) -> Tensor | None:
        """Return (N, classes) scores for how readily the model would accept each class, if it has any."""
        opinion = self.test.opinion
        return standardised_rows(opinion.votes(seen)) if isinstance(opinion, ClassOpinion) else None


def load_stand_ins(given: Sequence[SecondModel] | None, guarded: Model) -> list[Model]:
    """Load the `given` stand-ins. By default they are the public models that toposentry names."""
    names = list(PUBLIC_SIDES) if given is None else [given] if isinstance(given, str) else given
    models = [model for name in names if (model := load_second_model(name, guarded)) is not None]
    if not models or not all(model.has_gradients for model in models):
        raise ToposentryError("give at least one stand-in, and only models that have gradients")
    return models


@torch.no_grad()
def fit_stand_ins(
    guarded: Model, models: Sequence[Model], images: Iterable[Tensor], protected: tuple[int, ...]
) -> tuple[Opponent, ...]:
    """Fit a test to each of `models`, on the attacker's own clean `images` at the `guarded` input size."""
    parts = [list[Arrays]() for _ in models]
    for batch in batched(images, guarded.batch_size, strict=False):
        answers = _answers(guarded, guarded(torch.stack(batch)), protected)
        for own, model in zip(parts, models, strict=True):
            tensors = *answers, *measure_second(model, guarded.recipe, batch).values()
            own.append({str(index): values.numpy() for index, values in enumerate(tensors)})
    if (count := sum(len(part["0"]) for part in parts[0])) < MIN_OWN_IMAGES:
        raise ToposentryError(
            f"this attacker lacks the second model, and has only {count} images to fit stand-ins on; give "
            f"at least {MIN_OWN_IMAGES}, and better 500, with --own-images, or own_images= in Python"
        )
    rows = np.arange(count)
    clean = (Comparison(*map(torch.from_numpy, join(own).values())) for own in parts)
    tests = (Disagreement.fit(guarded.recipe, protected, seen, rows, rows)[0] for seen in clean)
    return tuple(map(Opponent, models, tests, strict=True))


def random_crop(image: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random window of a (C, H, W) image, which is mirrored half of the time."""
    *draws, mirror = torch.rand(5, generator=generator).tolist()
    for axis, size, place in ((1, *draws[:2]), (2, *draws[2:])):
        side = max(1, round(image.shape[axis] * (_MIN_CROP + size * (1 - _MIN_CROP))))
        image = image.narrow(axis, int(place * (image.shape[axis] - side + 1)), side)
    return image.flip(2) if mirror < 0.5 else image


def standardised_rows(scores: Tensor) -> Tensor:
    """Return (N, classes) `scores` on the CPU, with a mean of 0 and a standard deviation of 1 in each row."""
    scores = scores.detach().cpu().clamp(min=-1e4)
    return (scores - scores.mean(dim=1, keepdim=True)) / scores.std(dim=1, keepdim=True).clamp(min=1e-12)


def _answers(guarded: Model, own: Features, protected: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first three attributes of a `Comparison`."""
    margins = own.logits[:, list(protected) or slice(None)]
    return guarded.rule.indices(own.logits).cpu(), margins.cpu(), own.embedding.cpu()
