"""The result of a fit."""

from dataclasses import dataclass

from toposentry.results.images import Unreadable


@dataclass(frozen=True)
class Extension:
    """What `Sentry.extend` changed.

    Attributes:
        added: The number of independent images that joined the calibration.
        were_flagged: How many of them the sentry flagged before, at `alpha`.
        alpha: The false positive rate that these figures are for. It is 0.05 if the old sentry supported
            that.
        old_alpha: The false positive rate at which the old sentry had the threshold that `alpha` now gives.
            If it is far below `alpha`, the new images score higher than the first ones, and more attacks
            pass.
    """

    added: int
    were_flagged: int
    alpha: float
    old_alpha: float


@dataclass(frozen=True)
class SecondModelSummary:
    """How well the second model agrees with the guarded model on the clean images.

    Attributes:
        name: The second model's name.
        is_public: Whether it is one of toposentry's own choices, which any attacker can aim at.
        compares: What is compared: `classes`, `labels` or `embeddings`.
        agreement: The share of clean images on which the two models give the same class or the same labels.
            For embeddings, it is the share of their variance that the second model predicts. Each image is
            judged by a head that was fitted without it.
        cleared: The share of clean images that skip the views, because the first two passes clear them. It is
            0 for a sentry without that gate.
    """

    name: str
    is_public: bool
    compares: str
    agreement: float
    cleared: float = 0.0


@dataclass(frozen=True)
class FitSummary:
    """How `Sentry.fit` used the clean images. A fitted sentry holds one as its `summary`.

    Attributes:
        reference: The number of images that the detector learnt from, or that a batch is compared with.
        calibration: The number of images whose scores set the p-values.
        holdout: The number of images that `tpsammd` or `mksammd` keeps as a fixed set of embeddings. A new
            image's topological features come from adding its embedding to that set.
        training: The number of images that a batch detector trained on, each against one attacked example.
        unused: The number of distinct images that the detector did not need.
        duplicates: The number of images that were left out as copies or near copies of others.
        set_aside: The names of the images that were left out because they score far above the rest, and so
            may be attacked.
        trusted: The names of the images that are blank or came so often that scans will not flag their
            copies.
        keeps_pixels: Whether the saved file holds the pixels of the reference images.
        tells_attacks: Whether the detector can tell an attack from a harmless change. If not, it says
            `altered` for both.
        smallest_alpha: The lowest false positive rate that a scan accepts. More clean images lower it, except
            for a batch detector, where it depends on the number of permutations in the test.
        smallest_exact_alpha: The lowest alpha that rests on the ranks of the clean scores alone. Below it,
            images are called `attacked` by a fitted tail, and none is called `altered`.
        accuracy: The model's accuracy on the images, or None if their true classes were not given, or do not
            match the model's classes.
        unreadable: The files that could not be read, each with the reason.
        skipped: The paths of the files that are not images.
        missing: A sentence for each thing that the sentry lacks, such as the model's hidden layers.
        second_model: How well the second model agrees with the guarded one, or None without one.
        extension: What changed, if this summary is of `Sentry.extend`.

    Example:
        >>> from toposentry import Sentry
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(120)
        >>> summary = Sentry(digits.model, key=b"example").fit(digits.images).summary
        >>> summary.reference < summary.calibration, summary.unreadable
        (True, ())
    """

    reference: int
    calibration: int
    holdout: int
    training: int
    unused: int
    duplicates: int
    set_aside: tuple[str, ...]
    trusted: tuple[str, ...]
    keeps_pixels: bool
    tells_attacks: bool
    smallest_alpha: float
    smallest_exact_alpha: float
    accuracy: float | None
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]
    missing: tuple[str, ...] = ()
    second_model: SecondModelSummary | None = None
    extension: Extension | None = None
