"""The default detector: an image against its own harmless views, and against the clean images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from toposentry.arrays import Floats
from toposentry.detectors.novelty import Novelty
from toposentry.detectors.protocol import Arrays, Scores
from toposentry.detectors.views import View, draw_views
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels, to_unit_range
from toposentry.models import Model
from toposentry.topology import ReferenceCloud

EVIDENCE = ("view_insertion", "prediction_change", "confidence_drop", "novelty", "stability")
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True)
class Settings:
    """`weights` are those of the first three kinds of evidence in the score for `attacked`."""

    views: tuple[View, ...]
    weights: tuple[float, float, float]

    def __post_init__(self) -> None:
        if not 1 <= len(self.views) <= 32:
            raise ToposentryError(f"got {len(self.views)} views; give from 1 to 32")


DEFAULTS = Settings(
    views=(
        View(zoom=(1.11, 1.25), mirror=True),
        View(zoom=(0.75, 0.85)),
        View(jpeg_quality=40),
    ),
    weights=(1.0, 0.75, 0.75),
)


class DefaultDetector:
    """Five kinds of evidence, each in standard deviations from the clean reference's mean.

    `view_insertion`, `prediction_change` and `confidence_drop` add up to the score for `attacked`. The larger
    of `novelty` and `stability` is the score for `altered`.
    """

    _offsets: Floats
    _novelty: Novelty
    _centres: Floats
    _spreads: Floats

    def __init__(self, settings: Settings = DEFAULTS) -> None:
        self.settings = settings
        self.passes = 1 + len(settings.views)

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        passes = [
            to_unit_range(member)
            for image, seed in zip(pixels, seeds, strict=True)
            for member in (image, *draw_views(self.settings.views, to_levels(image), seed))
        ]
        features = model(torch.stack(passes))
        logits, embeddings, hidden = (
            values.unflatten(0, (len(pixels), -1))
            for values in (features.logits, features.embedding, features.hidden)
        )
        # The floor keeps a class that the model rules out with -inf from giving 0 * inf.
        logs = logits.cpu().double().log_softmax(dim=2).clamp(min=-1e4)
        measured = {
            "predictions": logits.argmax(dim=2),
            "embeddings": embeddings,
            "divergence": _divergence(logs),
            "odds_drop": _odds_drop(logs),
            "hidden": hidden[:, 0].clone(),
        }
        return {name: values.cpu().numpy() for name, values in measured.items()}

    def fit(self, reference: Arrays) -> Self:
        self._offsets = reference["embeddings"].mean(axis=0, dtype=np.float64)
        self._novelty = Novelty.fit(reference["hidden"])
        evidence = self._evidence(reference, Novelty.held_out(reference["hidden"]))
        self._centres = evidence.mean(axis=1)
        self._spreads = np.maximum(evidence.std(axis=1), _LEAST_SPREAD)
        return self

    def score(self, measured: Arrays) -> Scores:
        evidence = self._evidence(measured, self._novelty(measured["hidden"]))
        standard = (evidence - self._centres[:, None]) / self._spreads[:, None]
        return Scores(
            attacked=np.array(self.settings.weights) @ standard[:3],
            altered=standard[3:].max(axis=0),
            evidence=dict(zip(EVIDENCE, standard, strict=True)),
        )

    def cloud(self, measured: Arrays) -> Floats:
        # A view moves every image's embedding in much the same direction, which says nothing about this one.
        centred: Floats = measured["embeddings"] - self._offsets
        return centred

    def _evidence(self, measured: Arrays, novelty: Floats) -> Floats:
        """(5, n) in the order of EVIDENCE, each on a scale where clean images spread about evenly."""
        insertion = [
            float(ReferenceCloud(cloud[1:]).insert(cloud[:1]).change) for cloud in self.cloud(measured)
        ]
        embeddings = measured["embeddings"]
        drift = np.linalg.norm(embeddings[:, 1:] - embeddings[:, :1], axis=2).mean(axis=1)
        return np.stack(
            [
                insertion,
                np.sqrt(measured["divergence"]),
                measured["odds_drop"],
                np.arcsinh(novelty),
                -np.log(drift + 1e-3),
            ]
        )

    def state(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {"offsets": self._offsets, "centres": self._centres, "spreads": self._spreads}
        return asdict(self.settings), {**arrays, **asdict(self._novelty)}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = cls(TypeAdapter(Settings).validate_python(settings))
        detector._offsets = arrays["offsets"]
        detector._centres, detector._spreads = arrays["centres"], arrays["spreads"]
        detector._novelty = Novelty(arrays["reference"], arrays["axes"], arrays["gains"])
        return detector


def _divergence(logs: Tensor) -> Tensor:
    """The Kullback-Leibler divergence, both ways added, between each image's prediction and its views' mean.

    `logs` is (n, passes, classes) log-probabilities, the image's own first.
    """
    own, views = logs[:, 0], logs[:, 1:].logsumexp(dim=1) - math.log(logs.shape[1] - 1)
    return ((own.exp() - views.exp()) * (own - views)).sum(dim=1).clamp(min=0)


def _odds_drop(logs: Tensor) -> Tensor:
    """How far the log-odds of each image's predicted class fall in its views, on average.

    Iterative attacks overshoot, so this is large even where the wrong class survives the views.
    """
    predicted = logs[:, :1].argmax(dim=2, keepdim=True).expand(-1, logs.shape[1], 1)
    odds = logs.gather(2, predicted)[:, :, 0] - logs.scatter(2, predicted, -math.inf).logsumexp(dim=2)
    return odds[:, 0] - odds[:, 1:].mean(dim=1)
