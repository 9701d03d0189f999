"""Measures a list of kinds of evidence, and puts them all on one scale. The default detector builds on this.

A kind of evidence is one number per image that may reveal an attack, such as how far the model's confidence
drops when the image is cropped or compressed. Such a harmless variation of an image is called a view.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, add_prefix, strip_prefix
from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.default.passes import OF_EACH_PASS, Tensors, measure_passes
from toposentry.detectors.default.tally import Tally
from toposentry.detectors.log_probabilities import narrow_classes
from toposentry.detectors.protocol import ImageDetector
from toposentry.detectors.views import (
    View,
    check_views,
    default_views,
    view_distances,
    view_features,
)
from toposentry.models import Features, Model

# A view flips a prediction if the model gives it another class than the image. `fit` drops a view whose rate
# of flips on clean images exceeds the lowest view's rate by this much, plus a margin for sampling noise.
_MAX_EXTRA_FLIPS = 0.1
_MIN_SPREAD = 1e-3


class WeighingDetector(ImageDetector):
    """Takes the evidence, converts it to standard deviations from the clean images' mean, and weighs it.

    `DefaultDetector` describes the argument and the attributes.
    """

    candidates: Sequence[Evidence]
    protected: tuple[int, ...] = ()
    _offsets: Tensor
    _view_weights: Tensor
    _moments: Tensor

    def __init__(self, *, views: Sequence[View] | None = None) -> None:
        self._chosen_views = None if views is None else check_views(views)

    def protect(self, classes: Sequence[int]) -> None:
        """Look only for images that were pushed out of some classes. Call this before `prepare`.

        Args:
            classes: The indices of those classes. Without any, every change of the prediction counts.
        """
        self.protected = tuple(classes)

    def prepare(self, model: Model, seed: int) -> None:
        self._recipe = model.recipe
        suitable = (kind for kind in self.candidates if kind.suits(model))
        self._suitable = self.evidence = [kind.for_model(model, self.protected) for kind in suitable]
        self._offer(self._chosen_views or default_views(model))

    def _offer(self, views: tuple[View, ...]) -> None:
        """Set the views that `fit` may choose from, and use all of them until it does."""
        self._offered = views
        self._keep_views(range(len(views)))

    def _keep_views(self, indices: Sequence[int]) -> None:
        """Use only the offered views with these indices."""
        self.views = tuple(self._offered[index] for index in indices)
        self._columns = [0, *(1 + index for index in indices)]
        self.passes = len(self._columns) + sum(kind.passes for kind in self.evidence)

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        measured = self.measure_tensors(model, pixels, model(pixels), seeds)
        return {name: values.numpy() for name, values in measured.items()}

    def measure_tensors(
        self,
        model: Model,
        pixels: Tensor,
        features: Features,
        seeds: Sequence[bytes],
        views: Features | None = None,
    ) -> Tensors:
        """Do the work of `measure` in tensors that keep their gradients, for an attacker to optimise.

        Args:
            model: The model to guard.
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            features: The result of `model(pixels)`.
            seeds: A secret seed for each image.
            views: The results of the images' views, with each image's views in consecutive rows. By default
                the views are made and run here.

        Returns:
            Named tensors on the CPU, with one row per image.
        """
        views = views or view_features(model, self.views, pixels, seeds)
        passes = measure_passes(model, self.protected, features, views)
        return {**passes, **_measured_by(self.evidence, model, pixels, features, seeds)}

    def measure_first_stage(
        self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]
    ) -> Tensors:
        """Do the part of `measure_tensors` that needs no further pass.

        Args:
            model: The model to guard.
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            features: The result of `model(pixels)`.
            seeds: A secret seed for each image.

        Returns:
            The first stage's measurements. In place of each view's results, they hold the image's own.
        """
        copies = features[torch.arange(len(pixels)).repeat_interleave(len(self.views))]
        first = [kind for kind in self.evidence if kind.stage == "first"]
        return {
            **measure_passes(model, self.protected, features, copies),
            **_measured_by(first, model, pixels, features, seeds),
        }

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        predictions = reference["predictions"]
        flips, count = (predictions[:, 1:] != predictions[:, :1]).sum(axis=0), len(predictions)
        max_flips = flips.min() + _MAX_EXTRA_FLIPS * count + math.sqrt(count)
        self._keep_views(np.flatnonzero(flips <= max_flips).tolist())
        measured = self._tensors(reference)
        # A view moves all embeddings in much the same direction, which says nothing about any one image.
        self._offsets = measured["embeddings"].double().mean(dim=0)
        weights = 1 / (view_distances(measured["embeddings"] - self._offsets).mean(dim=0) + _MIN_SPREAD)
        self._view_weights = weights / weights.sum()

        observed = self._observations(measured)
        fitted = {kind: kind.fit(observed) for kind in deepcopy(self._suitable)}
        self.evidence = [kind for kind, scores in fitted.items() if scores is not None]
        raw = torch.stack([scores.double() for scores in fitted.values() if scores is not None])
        spreads = raw.std(dim=1).clamp(min=raw.new_tensor([kind.min_spread for kind in self.evidence]))
        self._moments = torch.stack([raw.mean(dim=1), spreads], dim=1)
        return self

    def standardised_evidence(self, measured: Tensors) -> Tensors:
        """Score each kind of evidence, in standard deviations from the clean images' mean.

        Args:
            measured: What `measure_tensors` gave for N images.

        Returns:
            A tensor of shape (N,) under each kind's name.
        """
        return self._standardised(measured, ())

    def first_stage_evidence(self, measured: Tensors) -> Tensors:
        """Do the same for images that skip the gated evidence, which then counts as 0.

        Args:
            measured: What `measure_first_stage` or `measure_tensors` gave for N images.

        Returns:
            A tensor of shape (N,) under each kind's name.
        """
        return self._standardised(measured, ("gated",))

    def _standardised(self, measured: Tensors, skipped: Sequence[str]) -> Tensors:
        observed, average = self._observations(measured), torch.zeros(len(measured["predictions"])).double()
        return {
            kind.name: average if kind.stage in skipped else (kind.score(observed).double() - mean) / spread
            for kind, (mean, spread) in zip(self.evidence, self._moments.tolist(), strict=True)
        }

    def attacked_score(self, evidence: Tensors) -> Tensor:
        """Combine the evidence into the score for `attacked`.

        Args:
            evidence: What `standardised_evidence` gave for N images.

        Returns:
            The weighted sum, of shape (N,).
        """
        return torch.stack([kind.weight * evidence[kind.name] for kind in self.evidence]).sum(dim=0)

    def altered_evidence(self, evidence: Tensors) -> Tensor:
        """Collect the evidence for `altered`, with signs such that higher is more suspicious.

        Args:
            evidence: What `standardised_evidence` gave for N images.

        Returns:
            A tensor of shape (kinds, N). An image's score for `altered` is the maximum of its column.
        """
        signed = torch.stack([kind.altered_sign * evidence[kind.name] for kind in self.evidence])
        return signed[[bool(kind.altered_sign) for kind in self.evidence]]

    def _sum_up(self, evidence: Tensors, recovered: Array | None) -> Tally:
        """Return the scores and the reasons that the evidence gives before any test of its own."""
        heaviest, kinds = torch.stack([kind.weight * evidence[kind.name] for kind in self.evidence]).max(
            dim=0
        )
        scores = {"attacked": self.attacked_score(evidence)}
        reasons = {"attacked": np.array([kind.reason for kind in self.evidence])[kinds.numpy()]}
        if words := [kind.altered_reason for kind in self.evidence if kind.altered_sign]:
            scores["altered"], strongest = self.altered_evidence(evidence).max(dim=0)
            reasons["altered"] = np.array(words)[strongest.numpy()]
        return Tally(scores, reasons, heaviest, recovered, np.full((len(heaviest), 4), np.nan))

    def _tensors(self, measured: Arrays) -> Tensors:
        """Return the measurements as tensors, leaving out the views that `fit` has since dropped."""
        tensors = {name: torch.tensor(values) for name, values in measured.items()}
        if tensors["predictions"].shape[1] > len(self._columns):
            for name in tensors.keys() & OF_EACH_PASS:
                tensors[name] = tensors[name][:, self._columns]
        return tensors

    def _observations(self, measured: Tensors) -> Observations:
        embeddings = measured["embeddings"]
        nothing = embeddings[:, :, :0].double()
        margins = measured.get("margins", nothing).double()
        return Observations(
            predictions=measured["predictions"],
            embeddings=embeddings,
            centred=embeddings - self._offsets,
            log_probabilities=narrow_classes(measured["logs"]) if "logs" in measured else nothing,
            view_weights=self._view_weights,
            measured=measured,
            margins=margins,
            is_watched=(margins[:, 0] < 0) | (not self.protected),
        )

    def state(self) -> tuple[dict[str, Any], Arrays]:
        learnt = {"offsets": self._offsets, "view_weights": self._view_weights, "moments": self._moments}
        kinds, arrays = {}, {name: values.numpy() for name, values in learnt.items()}
        for kind in self.evidence:
            kinds[kind.name], own = kind.state()
            arrays |= add_prefix(kind.name, own)
        return {
            "views": list(map(asdict, self.views)),
            "evidence": kinds,
            "protected": self.protected,
        }, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector, known = cls.__new__(cls), {kind.name: kind for kind in cls.candidates}
        detector._chosen_views = check_views(settings["views"])
        detector.protect(settings["protected"])
        detector.evidence = [
            known[name].restore(own, strip_prefix(name, arrays)) for name, own in settings["evidence"].items()
        ]
        detector._offer(detector._chosen_views)
        detector._offsets, detector._view_weights, detector._moments = (
            torch.tensor(arrays[name]) for name in ("offsets", "view_weights", "moments")
        )
        return detector


def _measured_by(
    kinds: Sequence[Evidence], model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]
) -> Tensors:
    found = {kind.name: kind.measure(model, pixels, features, seeds) for kind in kinds}
    return {name: values.cpu() for name, values in found.items() if values is not None}
