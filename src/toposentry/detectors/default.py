"""The default detector: an image against its own harmless views, and against the clean images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from toposentry.arrays import Arrays, prefixed, under
from toposentry.detectors.changes import candidate_classes, divergence, narrowed, odds_drop
from toposentry.detectors.novelty import Novelty, Whitening, held_out
from toposentry.detectors.opinion import PixelOpinion, outline
from toposentry.detectors.protocol import ImageDetector, Scores
from toposentry.detectors.views import (
    CORNER_PAD,
    CROP,
    JPEG,
    PAD,
    View,
    check_views,
    is_small,
    rough_views,
    with_views,
)
from toposentry.images.convert import to_unit_range
from toposentry.models import Features, Model
from toposentry.topology.insertion import insert_first

VIEWS = (CROP, PAD, JPEG)
SMALL_IMAGE_VIEWS = (View(bits=1), View(bits=2), View(bits=4), View(median=3))
WEIGHTS = {"view_insertion": 1.0, "prediction_change": 0.6, "confidence_drop": 0.6, "second_opinion": 1.25}
# A view may change this share more of the clean predictions than the gentlest one does.
_MOST_FLIPS = 0.1
_LEAST = 1e-3
Tensors = Mapping[str, Tensor]


class DefaultDetector(ImageDetector):
    """Up to six kinds of evidence, each in standard deviations from the clean reference's mean.

    Those in `WEIGHTS` add up to the score for `attacked`, and the largest of the `oddities` is that for
    `altered`. `fit` keeps those of the `views` that the clean predictions survive.
    """

    weights = WEIGHTS
    has_light_tail = True
    reading_margins = (2.0, 2.0)
    _offsets: Tensor
    _shares: Tensor
    _moments: Tensor
    _novelty: Novelty
    _opinion: PixelOpinion | None

    def __init__(self, *, views: Sequence[View] | None = None) -> None:
        self._chosen = None if views is None else check_views(views)
        self._offer(self._chosen or VIEWS)

    def prepare(self, model: Model, seed: int) -> None:
        usual = (CROP, CORNER_PAD, JPEG) if model.takes_corners else VIEWS
        self._offer(self._chosen or usual + SMALL_IMAGE_VIEWS * is_small(model.preprocess.size))

    def _offer(self, views: tuple[View, ...]) -> None:
        self._offered = views
        self._keep(range(len(views)))

    def _keep(self, numbers: Sequence[int]) -> None:
        self.views, self.passes = tuple(self._offered[number] for number in numbers), 1 + len(numbers)
        self._columns = [0, *(1 + number for number in numbers)]

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        own, views = model(pixels), rough_views(model, self.views, pixels, seeds)
        return {name: values.numpy() for name, values in self.observe(pixels, own, views).items()}

    def observe(self, pixels: Tensor, own: Features, views: Features) -> Tensors:
        """`measure` from the features of the images and of their views. A gradient reaches all three."""
        logits = with_views(own.logits, views.logits)
        return {
            "predictions": logits.argmax(dim=2),
            "embeddings": with_views(own.embedding, views.embedding),
            "logs": candidate_classes(logits),
            "hidden": own.hidden.cpu(),
            **({"outlines": outline(to_unit_range(pixels)).cpu()} if is_small(pixels.shape[2:]) else {}),
        }

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        predictions, hidden = reference["predictions"], reference["hidden"]
        flips, count = (predictions[:, 1:] != predictions[:, :1]).sum(axis=0), len(predictions)
        self._keep(np.flatnonzero(flips <= flips.min() + _MOST_FLIPS * count + math.sqrt(count)).tolist())
        observed = self._tensors(reference)
        self._offsets = observed["embeddings"].double().mean(dim=0)
        self._shares = 1 / (_drifts(self._cloud(observed)).mean(dim=0) + _LEAST)
        self._shares /= self._shares.sum()

        # The reference images get the values that they would have had as new ones.
        self._novelty = Novelty.fit(hidden)
        novelty = held_out(lambda rows, others: Novelty.fit(hidden[rows])(hidden[others]).numpy(), count)
        opinion = (
            PixelOpinion.fit(observed["outlines"], predictions[:, 0]) if "outlines" in observed else None
        )
        self._opinion, doubts = (opinion[0], torch.from_numpy(opinion[1])) if opinion else (None, None)
        raw = torch.stack(list(self._raw(observed, torch.from_numpy(novelty), doubts).values()))
        self._moments = torch.stack([raw.mean(dim=1), raw.std(dim=1).clamp(min=_LEAST)], dim=1)
        return self

    def score(self, measured: Arrays) -> Scores:
        observed = self._tensors(measured)
        evidence = self.evidence(observed)
        return Scores(
            attacked=self.attacked_score(evidence).numpy(),
            altered=self.oddities(evidence).amax(dim=0).numpy(),
            evidence={name: values.numpy() for name, values in evidence.items()},
            clouds=self._cloud(observed).numpy(),
        )

    def evidence(self, observed: Tensors) -> Tensors:
        opinion, predictions = self._opinion, observed["predictions"][:, 0].numpy()
        doubts = None if opinion is None else opinion(observed["outlines"], predictions)
        raw = self._raw(observed, self._novelty(observed["hidden"]), doubts)
        pairs = zip(raw.items(), self._moments.tolist(), strict=True)
        return {name: (values - centre) / spread for (name, values), (centre, spread) in pairs}

    def attacked_score(self, evidence: Tensors) -> Tensor:
        terms = [weight * evidence[name] for name, weight in self.weights.items() if name in evidence]
        return torch.stack(terms).sum(dim=0)

    def oddities(self, evidence: Tensors) -> Tensor:
        """(3, n). An attacker who aims at the views tends to overshoot, in plain distance or in insertion."""
        return torch.stack([evidence["novelty"], evidence["stability"], -evidence["view_insertion"]])

    def _tensors(self, measured: Arrays) -> Tensors:
        """Without the views that `fit` dropped after they were measured."""
        observed = {name: torch.tensor(values) for name, values in measured.items()}
        if observed["logs"].shape[1] > self.passes:
            observed |= {name: observed[name][:, self._columns] for name in ("embeddings", "logs")}
        return observed

    def _cloud(self, observed: Tensors) -> Tensor:
        # A view moves every image's embedding in much the same direction, which says nothing about this one.
        return observed["embeddings"] - self._offsets

    def _raw(self, observed: Tensors, novelty: Tensor, doubts: Tensor | None) -> dict[str, Tensor]:
        """Each on a scale where clean images spread about evenly."""
        logs = narrowed(observed["logs"])
        return {
            "view_insertion": insert_first(self._cloud(observed)),
            "prediction_change": (divergence(logs, self._shares) + 1e-12).sqrt(),
            "confidence_drop": odds_drop(logs, self._shares),
            **({} if doubts is None else {"second_opinion": doubts.double()}),
            "novelty": novelty.arcsinh(),
            "stability": -(_drifts(observed["embeddings"].double()).mean(dim=1) + _LEAST).log(),
        }

    def state(self) -> tuple[dict[str, Any], Arrays]:
        learnt = {"offsets": self._offsets, "shares": self._shares, "moments": self._moments}
        return {"views": list(map(asdict, self.views)), "weights": self.weights}, {
            **{name: values.numpy() for name, values in learnt.items()},
            "reference": self._novelty.reference,
            **asdict(self._novelty.whiten),
            **prefixed("opinion", asdict(self._opinion) if self._opinion else {}),
        }

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector, opinion = cls(views=settings["views"]), under("opinion", arrays)
        detector.weights = TypeAdapter(dict[str, float]).validate_python(settings["weights"])
        detector._offsets, detector._shares, detector._moments = (
            torch.tensor(arrays[name]) for name in ("offsets", "shares", "moments")
        )
        detector._novelty = Novelty(arrays["reference"], Whitening(arrays["axes"], arrays["gains"]))
        detector._opinion = PixelOpinion(**opinion) if opinion else None
        return detector


def _drifts(cloud: Tensor) -> Tensor:
    """(n, views): how far each view is from its image."""
    drifts: Tensor = torch.linalg.vector_norm(cloud[:, 1:] - cloud[:, :1], dim=2)
    return drifts
