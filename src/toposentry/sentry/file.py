"""Reads and writes the `.sentry` file. It is a safetensors file, with a JSON header in its metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from toposentry.arrays import Arrays, Floats, add_prefix, checksum, strip_prefix
from toposentry.detectors import BatchDetector, DefaultDetector, Detector, ImageDetector, detector_class
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike, write_atomically
from toposentry.importing import import_named
from toposentry.models import ModelRecipe
from toposentry.sentry.calibration import Calibration, Policy, check_rate
from toposentry.sentry.copies import HarmlessOutliers
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.migration import from_version_1
from toposentry.sentry.reference import Reference
from toposentry.sentry.second_record import SecondRecord

FORMAT_VERSION = 2
MAX_BYTES = 2 << 30
# This many bytes of each clean image's hash are kept, to recognise the image when a sentry is extended.
SEEN_BYTES = 8


@dataclass(frozen=True)
class FittedSentry:
    """Everything that a scan needs, except the network itself.

    Attributes:
        detector_name: A built-in detector's name, or the class name of the user's own.
        chosen: The detector's settings that the user gave, which a later fit uses again.
        detector: The fitted detector.
        calibration: The clean images' scores or, for a batch detector, its reference sample.
        fingerprint: What identifies the model that the sentry was fitted on.
        class_vectors: A zero-shot model's prompt embeddings.
        trusted: The hashes, made with `key`, of the clean images that never count against a batch. For a
            per-image detector these are images that recurred often, such as a placeholder. For a batch
            detector they are all the clean images.
        radius: Two images are near copies if their sketches (8 x 8 thumbnails) are at most this far apart.
        key: The secret from which each image's random seed is derived. It keeps an attacker from predicting
            the detector's random choices.
        harmless_outliers: The clean images that score high although they are harmless, if there are any.
        probe_scores: The scores of the user's own detector on two fixed test images, which show whether it
            was restored correctly. It is None for a built-in detector.
        seen: The start of every clean image's hash, made with `key`. A file of format 1 has none.
        reference_size: The number of images that a per-image detector learnt from, if it is known.
        second: What identifies the second model, if the default detector has one.
    """

    detector_name: str
    chosen: dict[str, Any]
    detector: Detector
    calibration: Calibration | Reference
    fingerprint: Fingerprint
    class_vectors: Floats | None
    trusted: frozenset[bytes]
    radius: float
    key: bytes = field(repr=False)
    harmless_outliers: HarmlessOutliers | None = None
    probe_scores: Floats | None = None
    seen: frozenset[bytes] = frozenset()
    reference_size: int | None = None
    second: SecondRecord | None = None

    @property
    def protected(self) -> tuple[int, ...]:
        """The indices of the protected classes."""
        return self.detector.protected if isinstance(self.detector, DefaultDetector) else ()

    def default_device(self) -> str:
        """Return the device to load the models onto, which is `cpu` if either of them must stay there."""
        models = [self.fingerprint, *([] if self.second is None else [self.second.fingerprint])]
        return "cpu" if any(model.stays_on_cpu for model in models) else "auto"

    def per_image(self, alpha: float | None = None) -> tuple[ImageDetector, Calibration]:
        """Return the per-image detector and its calibration, or raise an error for a batch detector.

        If `alpha` is given, this also checks that there were enough clean images for that false positive
        rate.
        """
        detector, calibration = self.detector, self.calibration
        if isinstance(detector, BatchDetector) or not isinstance(calibration, Calibration):
            raise ToposentryError(
                f"{self.detector_name} tests whole batches and judges no single image; for that, fit the "
                "default detector"
            )
        if alpha is not None:
            check_rate(alpha)
            calibration.check_alpha(alpha, detector)
        return detector, calibration


@dataclass(frozen=True)
class SecondHeader:
    """The part of the header that describes the second model."""

    model: ModelRecipe
    weights_sha256: str
    device: str


@dataclass(frozen=True)
class Header:
    """The JSON part of the file. `chosen` holds the user's options, and `settings` the detector's state."""

    format_version: int
    model: ModelRecipe
    weights_sha256: str
    device: str
    detector: str
    chosen: dict[str, Any]
    settings: dict[str, Any]
    radius: Annotated[float, Field(ge=0, le=2)]
    key: str = field(repr=False)
    policy: Policy | None = None
    permutations: int = 0
    reference_size: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    second_model: SecondHeader | None = None


def write_sentry(path: PathLike, fitted: FittedSentry) -> None:
    """Write `fitted` to a file that only its owner can read, replacing any existing file atomically."""
    settings, learnt = fitted.detector.state()
    fingerprint, calibration = fitted.fingerprint, fitted.calibration
    header = Header(
        FORMAT_VERSION,
        fingerprint.recipe,
        fingerprint.weights,
        fingerprint.device,
        fitted.detector_name,
        fitted.chosen,
        settings,
        fitted.radius,
        fitted.key.hex(),
        reference_size=fitted.reference_size,
        versions={name: version(name) for name in ("toposentry", "torch")},
    )
    if isinstance(calibration, Calibration):
        header = replace(header, policy=calibration.policy)
        clean = {"calibration": calibration.scores, "calibration_rows": calibration.scores_with_copies}
    else:
        header = replace(header, permutations=calibration.permutations)
        clean = {**add_prefix("reference", calibration.sample)}
    if (second := fitted.second) is not None:
        own = second.fingerprint
        header = replace(header, second_model=SecondHeader(own.recipe, own.weights, own.device))
        clean |= {"second_model.probe": own.probe, "second_model.class_vectors": second.class_vectors}
    named = {
        **clean,
        "trusted": np.array([list(digest) for digest in sorted(fitted.trusted)], np.uint8),
        "seen": np.frombuffer(b"".join(sorted(fitted.seen)), np.uint8).reshape(-1, SEEN_BYTES),
        "model.probe": fingerprint.probe,
        "model.class_vectors": fitted.class_vectors,
        "probe_scores": fitted.probe_scores,
        **add_prefix("familiar", asdict(fitted.harmless_outliers) if fitted.harmless_outliers else {}),
        **add_prefix("detector", learnt),
    }
    arrays = {name: np.asarray(values, order="C") for name, values in named.items() if values is not None}
    text = json.dumps(TypeAdapter(Header).dump_python(header))
    content = save(arrays, {"toposentry": text, "sha256": checksum(text, arrays)})
    if len(content) > MAX_BYTES:
        raise ToposentryError(f"this sentry is over the limit of {MAX_BYTES >> 30} GiB; fit on fewer images")
    write_atomically(path, content, private=True)


def read_sentry(path: PathLike, own_class: type[ImageDetector] | str | None = None) -> FittedSentry:
    """Read and check a `.sentry` file.

    If it was fitted with the user's own detector, `own_class` must be that class, or `package.module:Class`.
    """
    with open_sentry(path) as (header, arrays):
        kind = _detector_class(header.detector, "probe_scores" in arrays, own_class)
        detector = kind.restore(header.settings, strip_prefix("detector", arrays))
        return FittedSentry(
            header.detector,
            header.chosen,
            detector,
            _calibration(detector, header, arrays),
            Fingerprint(header.model, header.weights_sha256, arrays["model.probe"], header.device),
            arrays.get("model.class_vectors"),
            frozenset(row.tobytes() for row in arrays["trusted"]),
            header.radius,
            bytes.fromhex(header.key),
            HarmlessOutliers(**outliers) if (outliers := strip_prefix("familiar", arrays)) else None,
            arrays.get("probe_scores"),
            frozenset(row.tobytes() for row in arrays.get("seen", ())),
            header.reference_size,
            _second_record(header.second_model, strip_prefix("second_model", arrays)),
        )


@contextmanager
def open_sentry(path: PathLike) -> Iterator[tuple[Header, Arrays]]:
    """Yield a file's header and arrays in the current format. A failure in the block blames the file."""
    text, arrays = _read(path)
    try:
        content = json.loads(text)
        if (found := content["format_version"]) not in (1, FORMAT_VERSION):
            raise ToposentryError(f"it has format version {found}; upgrade toposentry")
        if found == 1:
            content, arrays = from_version_1(content, arrays)
        yield TypeAdapter(Header).validate_python(content), arrays
    except ToposentryError as error:
        raise ToposentryError(f"cannot use {path}: {error}") from error
    except Exception:
        # Arrays of the wrong shape fail in many ways. The cause is hidden, as it could quote the secret key.
        raise ToposentryError(f"{path} holds an invalid recipe; fit again") from None


def _detector_class(name: str, is_own: bool, given: type[ImageDetector] | str | None) -> type[Detector]:
    """Return the class to restore: the built-in one called `name`, or the one that the user has `given`."""
    if not is_own:
        if given is not None:
            raise ToposentryError(f"it holds the built-in detector '{name}'; leave the detector's class out")
        return detector_class(name)
    kind = import_named(given, "a detector's class", call=False) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, ImageDetector)):
        raise ToposentryError(
            f"it was fitted with your own detector ({name}), which a file never imports; give that class "
            "with --detector package.module:Class, or detector= in Python"
        )
    return kind


def _second_record(header: SecondHeader | None, arrays: Arrays) -> SecondRecord | None:
    if header is None:
        return None
    fingerprint = Fingerprint(header.model, header.weights_sha256, arrays["probe"], header.device)
    return SecondRecord(fingerprint, arrays.get("class_vectors"))


def _calibration(detector: Detector, header: Header, arrays: Arrays) -> Calibration | Reference:
    if isinstance(detector, BatchDetector):
        return Reference(strip_prefix("reference", arrays), header.permutations)
    if header.policy is None:
        raise KeyError("policy")
    return Calibration(arrays["calibration"], header.policy, arrays.get("calibration_rows"))


def _read(path: PathLike) -> tuple[str, Arrays]:
    """Return the file's JSON header and its arrays, after checking its size and its checksum."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise ToposentryError(f"'{path}' is not a file; give the .sentry file that fit wrote")
    if source.stat().st_size > MAX_BYTES:
        raise ToposentryError(
            f"{path} is over the limit of {MAX_BYTES >> 30} GiB; give the file that fit wrote"
        )
    try:
        # safetensors reports every failure to open as a missing file.
        source.open("rb").close()
        # A memory map would crash the process if the file were overwritten meanwhile.
        with safe_open(source, framework="numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            if "toposentry" not in metadata:
                raise ToposentryError(f"{path} is not a .sentry file; give the file that fit wrote")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise ToposentryError(f"cannot read {path}: {first_line(error)}; check its permissions") from error
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ToposentryError(
            f"{path} is truncated or not a .sentry file; copy it again, or give the file that fit wrote"
        ) from error
    if metadata.get("sha256") != checksum(metadata["toposentry"], arrays):
        raise ToposentryError(f"{path} is damaged: its checksum does not match; copy it again, or fit again")
    return metadata["toposentry"], arrays
