"""Describes a `.sentry` file without loading its model, and without its secret key."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from toposentry.arrays import strip_prefix
from toposentry.detectors.default.disagreement import Disagreement
from toposentry.files import PathLike
from toposentry.models import ModelRecipe
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.file import open_sentry
from toposentry.sentry.reference import Reference


@dataclass(frozen=True)
class SentryInfo:
    """What a `.sentry` file holds, without its key. Keep the name of a private second model to yourself.

    Attributes:
        format_version: The version of the file's format.
        versions: The versions of toposentry and torch that wrote the file. Format 1 did not record them.
        model: The model's source, task, labels, thresholds, preprocessing and precision.
        weights_sha256: The digest of the model's weights.
        device: The kind of device that the fit ran on.
        second_model: The second model's source and preprocessing, or None without one.
        detector: The detector's name.
        evidence: The kinds of evidence that the default detector uses.
        protect: The protected classes. Without any, every change of the prediction counts.
        reference: The number of clean images that the detector learnt from, or that a batch is compared with.
            It is None if the file did not record that.
        calibration: The number of independent clean images whose scores set the p-values.
        smallest_alpha: The lowest false positive rate that a scan accepts.
    """

    format_version: int
    versions: dict[str, str]
    model: ModelRecipe
    weights_sha256: str
    device: str
    second_model: ModelRecipe | None
    detector: str
    evidence: tuple[str, ...]
    protect: tuple[str, ...]
    reference: int | None
    calibration: int
    smallest_alpha: float

    def to_json(self) -> str:
        """Return every attribute as JSON text."""
        return json.dumps(asdict(self), indent=2) + "\n"


def inspect(path: PathLike) -> SentryInfo:
    """Describe a `.sentry` file. This loads no model, and needs none of your own code.

    Args:
        path: The file that `Sentry.save` or `toposentry fit` wrote.

    Returns:
        The file's model, labels, counts, evidence, smallest alpha and versions.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from toposentry import Sentry
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(120)
        >>> with TemporaryDirectory() as folder:
        ...     Sentry(digits.model).fit(digits.images).save(f"{folder}/digits.sentry")
        ...     info = inspect(f"{folder}/digits.sentry")
        >>> info.detector, len(info.model.labels)
        ('default', 10)
    """
    with open_sentry(path) as (header, arrays):
        clean: Calibration | Reference
        reference: int | None
        if header.policy is None:
            clean = Reference(strip_prefix("reference", arrays), header.permutations)
            reference, calibration = clean.size, 0
        else:
            clean = Calibration(arrays["calibration"], header.policy)
            reference, calibration = header.reference_size, clean.size
        # The settings of the user's own detector may use these names for anything.
        is_default = "detector.view_weights" in arrays
        settings: dict[str, Any] = header.settings if is_default else {}
        return SentryInfo(
            format_version=header.format_version,
            versions=header.versions,
            model=header.model,
            weights_sha256=header.weights_sha256,
            device=header.device,
            second_model=header.second_model.model if header.second_model else None,
            detector=header.detector,
            evidence=(*settings.get("evidence", ()), *[Disagreement.name] * bool(header.second_model)),
            protect=tuple(
                dict.fromkeys(header.model.labels[index] for index in settings.get("protected", ()))
            ),
            reference=reference,
            calibration=calibration,
            smallest_alpha=clean.smallest_alpha,
        )
