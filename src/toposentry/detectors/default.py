"""The default detector: an image against its own harmless views, and against the clean images."""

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

EVIDENCE = ("view_insertion", "prediction_change", "novelty", "stability")
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True)
class Settings:
    """`prediction_weight` is that of `prediction_change` in the score, beside 1 for `view_insertion`."""

    views: tuple[View, ...]
    prediction_weight: float

    def __post_init__(self) -> None:
        if not 1 <= len(self.views) <= 32:
            raise ToposentryError(f"got {len(self.views)} views; give from 1 to 32")


DEFAULTS = Settings(
    views=(
        View(zoom=(1.11, 1.25), mirror=True),
        View(zoom=(0.75, 0.85)),
        View(jpeg_quality=40),
    ),
    prediction_weight=0.5,
)


class DefaultDetector:
    """Four kinds of evidence, each in standard deviations from the clean reference's mean.

    `view_insertion` and `prediction_change` add up to the score for `attacked`. The larger of `novelty` and
    `stability` is the score for `altered`.
    """

    _offsets: Floats
    _novelty: Novelty
    _centres: Floats
    _spreads: Floats

    def __init__(self, settings: Settings = DEFAULTS) -> None:
        self.settings = settings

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
        measured = {
            "predictions": logits.argmax(dim=2),
            "embeddings": embeddings,
            "divergence": _divergence(logits.cpu()),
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
        insertion, change, novelty, stability = standard
        return Scores(
            attacked=insertion + self.settings.prediction_weight * change,
            altered=np.maximum(novelty, stability),
            evidence=dict(zip(EVIDENCE, standard, strict=True)),
        )

    def cloud(self, measured: Arrays) -> Floats:
        # A view moves every image's embedding in much the same direction, which says nothing about this one.
        centred: Floats = measured["embeddings"] - self._offsets
        return centred

    def _evidence(self, measured: Arrays, novelty: Floats) -> Floats:
        """(4, n) in the order of EVIDENCE, each on a scale where clean images spread about evenly."""
        insertion = [
            float(ReferenceCloud(cloud[1:]).insert(cloud[:1]).change) for cloud in self.cloud(measured)
        ]
        embeddings = measured["embeddings"]
        drift = np.linalg.norm(embeddings[:, 1:] - embeddings[:, :1], axis=2).mean(axis=1)
        return np.stack(
            [insertion, np.sqrt(measured["divergence"]), np.arcsinh(novelty), -np.log(drift + 1e-3)]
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


def _divergence(logits: Tensor) -> Tensor:
    """The Kullback-Leibler divergence from each image's prediction to the mean of its views' predictions."""
    # The floor keeps a class that the model rules out with -inf from giving 0 * inf.
    logs = logits.double().log_softmax(dim=2).clamp(min=-1e4)
    own, views = logs[:, 0], logs[:, 1:].logsumexp(dim=1) - np.log(logs.shape[1] - 1)
    divergence: Tensor = (own.exp() * (own - views)).sum(dim=1).clamp(min=0)
    return divergence
