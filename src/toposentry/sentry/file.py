"""The `.sentry` file: safetensors, with the recipe as JSON in its metadata."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from toposentry.arrays import Arrays, Floats, checksum, prefixed, under
from toposentry.detectors import BatchDetector, Detector, ImageDetector, detector_class
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike, write_atomically
from toposentry.models import ModelRecipe
from toposentry.sentry.calibration import Calibration, Policy, check_rate
from toposentry.sentry.copies import Familiar
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.migration import from_version_1
from toposentry.sentry.reference import Reference

FORMAT_VERSION = 2
MAX_BYTES = 2 << 30


@dataclass(frozen=True)
class Fitted:
    """Everything that a scan needs but the network itself.

    `chosen` holds the settings that the user gave, for a later fit to use again.

    `trusted` holds the keyed digests of the clean images that a scan never holds against a batch: those that
    made up much of the source or, for a batch detector, all. Images within the `radius` are near copies.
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
    familiar: Familiar | None = None

    def per_image(self, alpha: float | None = None) -> tuple[ImageDetector, Calibration]:
        """For work that needs a verdict on each image, if given at `alpha`."""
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
class _Header:
    format_version: int
    model: ModelRecipe
    weights_sha256: str
    device: str
    detector: str
    chosen: dict[str, Any]
    settings: dict[str, Any]
    radius: Annotated[float, Field(ge=0, le=2)]
    key: str
    policy: Policy | None = None
    permutations: int = 0


def write_sentry(path: PathLike, fitted: Fitted) -> None:
    settings, learnt = fitted.detector.state()
    fingerprint, calibration = fitted.fingerprint, fitted.calibration
    header = _Header(
        FORMAT_VERSION,
        fingerprint.recipe,
        fingerprint.weights,
        fingerprint.device,
        fitted.detector_name,
        fitted.chosen,
        settings,
        fitted.radius,
        fitted.key.hex(),
    )
    if isinstance(calibration, Calibration):
        header = replace(header, policy=calibration.policy)
        clean = {"calibration": calibration.scores}
        clean |= {} if calibration.rows is None else {"calibration_rows": calibration.rows}
    else:
        header = replace(header, permutations=calibration.permutations)
        clean = prefixed("reference", calibration.sample)
    arrays = {
        **clean,
        "trusted": np.array([list(digest) for digest in sorted(fitted.trusted)], np.uint8),
        "model.probe": fingerprint.probe,
        **({} if fitted.class_vectors is None else {"model.class_vectors": fitted.class_vectors}),
        **prefixed("familiar", asdict(fitted.familiar) if fitted.familiar else {}),
        **prefixed("detector", learnt),
    }
    arrays = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    text = json.dumps(TypeAdapter(_Header).dump_python(header))
    content = save(arrays, {"toposentry": text, "sha256": checksum(text, arrays)})
    if len(content) > MAX_BYTES:
        raise ToposentryError(f"this sentry is over the limit of {MAX_BYTES >> 30} GiB; fit on fewer images")
    write_atomically(path, content, private=True)


def read_sentry(path: PathLike) -> Fitted:
    text, arrays = _read(path)
    try:
        content = json.loads(text)
        if (version := content["format_version"]) not in (1, FORMAT_VERSION):
            raise ToposentryError(f"it has format version {version}; upgrade toposentry")
        if version == 1:
            content, arrays = from_version_1(content, arrays)
        header = TypeAdapter(_Header).validate_python(content)
        detector = detector_class(header.detector).restore(header.settings, under("detector", arrays))
        return Fitted(
            header.detector,
            header.chosen,
            detector,
            _calibration(detector, header, arrays),
            Fingerprint(header.model, header.weights_sha256, arrays["model.probe"], header.device),
            arrays.get("model.class_vectors"),
            frozenset(row.tobytes() for row in arrays["trusted"]),
            header.radius,
            bytes.fromhex(header.key),
            Familiar(**familiar) if (familiar := under("familiar", arrays)) else None,
        )
    except ToposentryError as error:
        raise ToposentryError(f"cannot use {path}: {error}") from error
    except Exception:
        # Arrays of the wrong shape fail in many ways. Not chained, since a validation error quotes the key.
        raise ToposentryError(f"{path} holds an invalid recipe; fit again") from None


def _calibration(detector: Detector, header: _Header, arrays: Arrays) -> Calibration | Reference:
    if isinstance(detector, BatchDetector):
        return Reference(under("reference", arrays), header.permutations)
    if header.policy is None:
        raise KeyError("policy")
    return Calibration(arrays["calibration"], header.policy, arrays.get("calibration_rows"))


def _read(path: PathLike) -> tuple[str, Arrays]:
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
        with safe_open(source, framework="numpy") as file:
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
