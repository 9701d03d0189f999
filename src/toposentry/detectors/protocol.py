"""Defines what a sentry asks of a detector, which either scores single images or tests whole batches.

A detector works in two stages. `measure` runs the model and returns the arrays that the detector needs, which
are called measurements. Fitting, scoring and testing then use those arrays alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, Floats, Integers
from toposentry.detectors.saving import Saveable
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.stats import TwoSampleTest
from toposentry.stats.extremes import FITTED_SHARE


@dataclass(frozen=True)
class Scores:
    """What a detector's `score` returns for N images. Higher is always more suspicious.

    Give `attacked`, `altered` or both. A detector that cannot tell an attack from a harmless change, such as
    noise, gives `altered` alone.

    Attributes:
        attacked: The score for the verdict `attacked`, of shape (N,).
        altered: The score for the verdict `altered`, of shape (N,).
        evidence: The measurements behind the scores, by name. Reports list them for each image. A
            NaN means that the measurement was skipped.
        clouds: Points for the HTML report to plot, of shape (N, points, d). Each image's own point comes
            first, followed by the points that the detector compared it with. An image without points has NaN.
        reasons: Why each image would be flagged, as a word for `ImageResult.reason`, under the name of each
            verdict. Without them, the reason is `unusual`.
        recovered: The class that each image most likely had before an attack, as indices of shape (N,). For a
            multi-label model it is a mask of the labels, of shape (N, labels).
        regions: The top, left, bottom and right of the part of each image that would make it `attacked`, as
            fractions of the model's input, of shape (N, 4). A row is NaN if the cause is not local.

    Example:
        >>> Scores(attacked=np.array([0.5, 7.0])).main
        array([0.5, 7. ])
    """

    attacked: Floats | None = None
    altered: Floats | None = None
    evidence: Mapping[str, Floats] = field(default_factory=dict)
    clouds: Floats | None = None
    reasons: Mapping[str, Sequence[str]] = field(default_factory=dict)
    recovered: Array | None = None
    regions: Floats | None = None

    @property
    def main(self) -> Floats:
        """The scores that reports show: those for `attacked` or, without any, those for `altered`."""
        if (scores := self.altered if self.attacked is None else self.attacked) is None:
            raise ToposentryError("the detector gave no scores; set attacked, altered or both")
        return scores

    def both(self) -> Floats:
        """Return the scores for `attacked` and for `altered` as a (2, N) array. A missing row is zero."""
        kinds = self.attacked, self.altered
        return np.array([np.zeros(len(self.main)) if scores is None else scores for scores in kinds], float)


class _Detector(Saveable, ABC):
    """The methods that per-image and batch detectors share.

    Only `measure` runs the model on images. Its results can therefore be cached, split up and fitted on
    again.
    """

    passes: int = 1
    keeps_pixels: bool = False

    def prepare(self, model: Model, seed: int) -> None:
        """Choose whatever depends on the model alone, or refuse the model. This runs before any `measure`.

        Args:
            model: The model to guard.
            seed: The seed for any random choice.
        """
        return

    @abstractmethod
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        """Run the model on a batch of images, and keep what the detector needs of them.

        Args:
            model: The model to guard.
            pixels: Images of shape (N, C, H, W), at the model's input size. They are uint8, unless the user
                gave finer values, which come as floats in [0, 1].
            seeds: A secret seed for each image. Derive every random choice about an image from its seed, so
                that the choice is repeatable and an attacker cannot predict it.

        Returns:
            Named arrays with one row per image. They must include `predictions`, which has one column of
            class indices per model pass, with the image's own class first. `model.rule.indices(logits)` gives
            them for any kind of model.
        """


class ImageDetector(_Detector):
    """A detector that scores each image by itself. Subclass it, and write `measure` and `score`.

    A sentry saves the detector's attributes if they are arrays, tensors, or values that JSON can hold. To
    keep anything else, override `state` and `restore`.

    Attributes:
        passes: How many times the model runs for each image.
        keeps_pixels: Whether clean images can be read back from the saved state. The summary of a fit then
            warns of that.
        reference_every: One in this many clean images goes to `fit`. The scores of the others are kept, to
            compare new scores with.
        max_reference: The largest number of images that go to `fit`.
        is_trainable: Whether `fit` can learn from attacked examples.
        has_light_tail: Whether high scores for `attacked` become rarer about exponentially on clean images.
            Set it only if you have checked that on real scores. A score above all the clean ones then gets a
            lower p-value the higher it is, and `Sentry.fit` leaves out clean images that score far above the
            rest.
        reading_margins: A reading is one way to decode a file, such as with or without its EXIF orientation.
            These two margins are subtracted from the scores for `attacked` and `altered` of every reading but
            the usual one.
        storage_margins: Two such margins for every reading of a "palette" file, and of a "deep grey" file,
            which has more than 8 bits. They allow for what those formats do to a harmless colour photograph.
            They apply only if most clean images are ordinary colour images, of more than 64 pixels a side.

    Example:
        >>> class SmallMargin(ImageDetector):
        ...     @torch.no_grad()
        ...     def measure(self, model, pixels, seeds):
        ...         best = model(pixels).logits.cpu().topk(2)
        ...         return {"predictions": best.indices[:, :1].numpy(), "logits": best.values.numpy()}
        ...     def score(self, measured):
        ...         return Scores(altered=measured["logits"][:, 1] - measured["logits"][:, 0])
        >>> SmallMargin().score({"logits": np.array([[4.0, 1.0]])}).altered
        array([-3.])
    """

    reference_every: int = 5
    max_reference: int = 2_000
    is_trainable: bool = False
    has_light_tail: bool = False
    reading_margins: tuple[float, float] = (0.0, 0.0)
    storage_margins: Mapping[str, tuple[float, float]] = MappingProxyType({})

    @property
    def tail_share(self) -> float:
        """The fraction of the clean images' highest scores to which a light tail is fitted."""
        return FITTED_SHARE

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        """Learn what clean images are like. It may be called again, and must then start afresh.

        Args:
            reference: What `measure` gave for the clean reference images.
            attacked: What it gave for attacked examples, if the detector `is_trainable` and there are any.

        Returns:
            The detector itself.
        """
        return self

    def cross_fit(
        self, clean: Arrays, scenes: Integers, reference: Integers, calibration: Integers
    ) -> Arrays:
        """Learn from the calibration images too, after `fit`. Most detectors leave this as it is.

        A detector scores the images that it learnt from too low. It must therefore return measurements under
        which `score` treats each image as new, for example by cross-validation over the scenes.

        Args:
            clean: What `measure` gave for all the clean images, with their copies.
            scenes: The number of each row's scene. Near copies have the same number.
            reference: The rows that `fit` got.
            calibration: One row for each scene whose score will be kept.

        Returns:
            The measurements to score in place of `clean`.
        """
        return clean

    @abstractmethod
    def score(self, measured: Arrays) -> Scores:
        """Score images, without running the model.

        Args:
            measured: What `measure` gave for the images.

        Returns:
            One score per image, for one verdict or both.
        """


class BatchDetector(_Detector):
    """A two-sample test of whether a batch comes from the same source as the clean images.

    It gives no verdict on single images. `Sentry.fit` splits the clean images into three parts: a holdout for
    `set_holdout`, some images for `train`, and the reference sample that `test` compares each batch with.

    Attributes:
        holdout_size: The largest number of clean images that `set_holdout` can use.
        max_images: The largest number of images in the reference sample and a batch together.
    """

    holdout_size = 0
    max_images = 6_000

    def set_holdout(self, holdout: Arrays, class_vectors: Floats | None) -> Self:
        """Learn from clean images that `train` and `test` will not get. This runs before any `describe`.

        Args:
            holdout: What `measure` gave for those images.
            class_vectors: A zero-shot model's prompt embeddings, of shape (classes, d). None for other
                models.

        Returns:
            The detector itself.
        """
        return self

    @abstractmethod
    def describe(self, measured: Arrays) -> Arrays:
        """Turn measurements into the arrays that `train` and `test` read.

        Args:
            measured: What `measure` gave for some images.

        Returns:
            Named arrays with one row per image, which must include `embeddings`. Each row must depend on its
            own image alone.
        """

    @abstractmethod
    def train(self, clean: Arrays, attacked: Arrays, seed: int) -> Self:
        """Tune the test on images that will not be tested later. It runs only with attacked examples.

        Args:
            clean: What `describe` gave for some clean images.
            attacked: What it gave for the same number of attacked images.
            seed: The seed for any random choice.

        Returns:
            The detector itself.
        """

    @abstractmethod
    def test(self, reference: Arrays, batch: Arrays, *, permutations: int, seed: int) -> TwoSampleTest:
        """Run a permutation test of whether two samples come from the same distribution.

        Args:
            reference: What `describe` gave for the clean reference sample, in random order.
            batch: What it gave for the images under test, also in random order.
            permutations: The number of random permutations.
            seed: The seed for the permutations.

        Returns:
            The test statistic, its values under the permutations, and the p-value.
        """


Detector = ImageDetector | BatchDetector


def checked_scores(detector: ImageDetector, measured: Arrays) -> Scores:
    """Return `detector.score(measured)` after checking its form, as the detector may be the user's own."""
    scores, shape = detector.score(measured), (len(measured["predictions"]),)
    kinds = [scores.attacked, scores.altered] if isinstance(scores, Scores) else [np.nan]
    if any(kind is not None and (np.shape(kind) != shape or np.isnan(kind).any()) for kind in kinds):
        raise ToposentryError(
            f"{type(detector).__name__}.score must return Scores with one number an image, and no NaN"
        )
    return scores


def prediction_arrays(model: Model, logits: Tensor) -> dict[str, Array]:
    """Return the `predictions` for (N, classes) `logits`, and the highest logits as `confidence`.

    A sentry reports an image as unreadable if any of its measurements is not finite. A class index is always
    finite, so `confidence` is included to catch the images for which the model gave NaN.
    """
    best = logits.amax(dim=1) if model.labels else logits.sum(dim=1)
    return {
        "predictions": model.rule.indices(logits)[:, None].cpu().numpy(),
        "confidence": best.cpu().numpy(),
    }


@torch.no_grad()
def measure_embeddings(model: Model, pixels: Tensor) -> Arrays:
    """Run the model once, and return the `prediction_arrays` together with the `embeddings`."""
    features = model(pixels)
    return {**prediction_arrays(model, features.logits), "embeddings": features.embedding.cpu().numpy()}
