"""Defines what the default detector asks of a kind of evidence.

A kind of evidence is one number per image that may reveal an attack. The detector combines several kinds.

A view is a harmless variation of an image, such as a crop. The detector runs the model once on the image and
once on each view, and each of those runs is called a pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from toposentry.detectors.saving import Saveable
from toposentry.errors import ToposentryError
from toposentry.models import Features, Model


@dataclass(frozen=True)
class Observations:
    """What is known about N images. Along the axis of passes, the image comes first and its views follow.

    Attributes:
        predictions: The class indices, of shape (N, passes). A multi-label model has a code for each set of
            labels, and an embedding model has zeros.
        embeddings: The unit embeddings, of shape (N, passes, d).
        centred: The embeddings, minus the clean images' mean embedding under the same view.
        log_probabilities: The log-probabilities, of shape (N, passes, classes), with the image's predicted
            class first. Classes past the 16 likeliest are merged into the last column. It has no classes
            unless the model chooses one class.
        view_weights: A weight for each view. They add up to 1, and favour views that change the embeddings of
            clean images little.
        measured: What each kind of evidence returned from `measure`, under that kind's name.
        margins: The logits of the model's yes-or-no decisions, of shape (N, passes, decisions). A decision is
            yes from 0 up. A multi-label model has one per label, or per protected label. A classifier has
            one only with protected classes, which says whether the image is in any of them.
        is_watched: Whether an attack could have changed each decision in a way that matters, of shape (N,
            decisions). With protected classes, only a decision that is now no can have been.
    """

    predictions: Tensor
    embeddings: Tensor
    centred: Tensor
    log_probabilities: Tensor
    view_weights: Tensor
    measured: Mapping[str, Tensor]
    margins: Tensor = field(default_factory=lambda: torch.empty(0, 0, 0))
    is_watched: Tensor = field(default_factory=lambda: torch.empty(0, 0, dtype=torch.bool))


class Located(NamedTuple):
    """Where a local cause lies in each of N images, and what the model says without it.

    Attributes:
        boxes: The top, left, bottom and right, as fractions of the model's input, of shape (N, 4).
        answers: The index of the class without that region or, for a multi-label model, of the label that
            changes.
        is_local: Whether that region explains each image better than a change to the whole image does.
    """

    boxes: Tensor
    answers: Tensor
    is_local: Tensor


class Evidence(Saveable, ABC):
    """One measurement that the default detector takes of each image. Subclass it, and write `score`.

    The detector converts the score to standard deviations from the clean images' mean, and saves the
    attributes that `fit` sets. If `score` needs more than logits and embeddings, such as the pixels, compute
    that in `measure`. Write both in differentiable PyTorch, so that an adaptive attack, which also optimises
    against the detector, gets their gradients. Otherwise your evidence will seem harder to evade than it is.

    Args:
        weight: This evidence's weight in the sum that decides whether an image is `attacked`.
        altered_sign: The verdict `altered` means unlike the clean images. Give 1 if high values point to it,
            -1 if low values do, and 0 if neither.
        own_share: The fraction of the false positive rate for `attacked` that goes to a test of this evidence
            alone. That suits evidence for one kind of attack. Only scores above 0 count in such a test.
        gate_share: For evidence of the `first` stage, the fraction of clean images that it sends on to the
            views. Those are the images with its highest scores.

    Attributes:
        name: The key under which reports and files hold this evidence.
        reason: The word for `ImageResult.reason` when this evidence does the most to make an image
            `attacked`.
        altered_reason: The same for `altered`.
        stage: When this evidence is taken. `"first"` means that it needs no views and no further pass.
            `"gated"` means that it does, and may be skipped for an image that the first stage clears. The
            default, `"always"`, makes the detector run everything on every image.
        passes: How many further model passes `measure` makes for each image.
        min_spread: The lowest standard deviation that the clean images' scores are taken to have.

    Example:
        >>> from toposentry.detectors import DefaultDetector
        >>> class ChangedViews(Evidence):
        ...     name = "changed_views"
        ...     def score(self, observed):
        ...         own_class_in_views = observed.log_probabilities[:, 1:, 0]
        ...         return 1 - own_class_in_views.exp().mean(dim=1)
        >>> class MyDetector(DefaultDetector):
        ...     candidates = (*DefaultDetector.candidates, ChangedViews(weight=0.5))
        >>> MyDetector.candidates[-1].name
        'changed_views'
    """

    name: ClassVar[str]
    reason: ClassVar[str] = "unusual"
    altered_reason: ClassVar[str] = "unusual"
    min_spread: ClassVar[float] = 1e-3
    stage: ClassVar[Literal["first", "gated", "always"]] = "always"
    passes, own_share, gate_share = 0, 0.0, 0.0

    def __init__(
        self, *, weight: float = 0.0, altered_sign: int = 0, own_share: float = 0.0, gate_share: float = 0.0
    ) -> None:
        for name, share in {"own_share": own_share, "gate_share": gate_share}.items():
            if not 0 <= share < 1:
                raise ToposentryError(f"{name} is {share}; give a fraction from 0 up, below 1")
        if gate_share and self.stage != "first":
            raise ToposentryError('only evidence whose stage is "first" can have a gate_share')
        self.weight, self.altered_sign = weight, altered_sign
        self.own_share, self.gate_share = own_share, gate_share

    def suits(self, model: Model) -> bool:
        """Say whether this evidence can be taken from a model. If not, the detector goes without it.

        Args:
            model: The model to guard.

        Returns:
            True, unless a subclass says otherwise.
        """
        return True

    def for_model(self, model: Model, protected: tuple[int, ...]) -> Self:
        """Return the evidence to use on a model that it `suits`. To set attributes here, return a copy.

        Args:
            model: The model to guard.
            protected: The indices of the protected classes, if there are any.

        Returns:
            The evidence itself, unless a subclass says otherwise.
        """
        return self

    def measure(
        self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]
    ) -> Tensor | None:
        """Compute whatever `score` needs beyond the images' and the views' logits and embeddings.

        Args:
            model: The model to guard, for any further pass.
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            features: The result of `model(pixels)`.
            seeds: A secret seed for each image.

        Returns:
            A tensor with one row per image, which `score` finds in `observed.measured[self.name]`, or None.
        """
        return None

    def fit(self, reference: Observations) -> Tensor | None:
        """Learn from the clean reference images.

        Args:
            reference: The observations of those images.

        Returns:
            The score that each of them would get as a new image, which means from a fit that left it out.
            Return None if this evidence is useless on these images, and the detector will go without it.
        """
        return self.score(reference)

    @abstractmethod
    def score(self, observed: Observations) -> Tensor:
        """Score images, on a scale where the clean images' scores are not strongly skewed.

        Args:
            observed: The observations of N images.

        Returns:
            A tensor of shape (N,).
        """

    def locate(self, observed: Observations) -> Located | None:
        """Say where the cause lies, for evidence that has an `own_share` and looks at one part of an image.

        Args:
            observed: The observations of N images.

        Returns:
            A box and an answer for each image, which become `ImageResult.region` and `recovered`, or None.
        """
        return None
