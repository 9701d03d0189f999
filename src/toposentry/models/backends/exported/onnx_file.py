"""Reading an ONNX file with its external data, which must lie in the file's own folder.

All the data is read here and given to ONNX Runtime in memory. The runtime opens no file, and so it runs
exactly the bytes that were checked and hashed.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from toposentry.errors import ToposentryError

# This is the size limit of a protobuf message.
_MAX_MESSAGE_BYTES = 2 << 30
# Smaller tensors stay in the graph, because they may be shapes that the runtime reads while it loads.
_MIN_BUFFER_BYTES = 1 << 16
# Tied weights read the same bytes twice. A graph that reads them again and again would fill the memory.
_MAX_READS_PER_BYTE = 4


@dataclass(frozen=True)
class OnnxFile:
    """The content of an ONNX file.

    Attributes:
        model: The graph. Its large weights are external tensors whose location is a key of `buffers`.
        buffers: The bytes of those weights.
        digest: The SHA-256 of the file and of the external data that it uses.
    """

    model: onnx.ModelProto
    buffers: dict[str, NDArray[np.uint8]]
    digest: str


def read_onnx(path: Path) -> OnnxFile:
    """Read the ONNX file at `path`, and all the external data that it names."""
    if path.stat().st_size > _MAX_MESSAGE_BYTES:
        raise ToposentryError("it is over ONNX's limit of 2 GiB; export it with external data")
    content = path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise ToposentryError("it is truncated or not an ONNX file; copy or export it again")
    digest, external = hashlib.sha256(content), _ExternalData(path)
    buffers: dict[str, NDArray[np.uint8]] = {}
    inlined = len(content)
    del content
    # Metadata can hold settings for the runtime, such as a path for it to write to.
    model.ClearField("metadata_props")
    weights = list(model.graph.initializer)
    movable = set(map(id, weights))
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            digest.update((data := external.read(tensor)).data)
        else:
            data = np.frombuffer(tensor.raw_data, np.uint8)
        tensor.ClearField("external_data")
        if id(tensor) in movable and len(data) >= _MIN_BUFFER_BYTES:
            buffers[location := f"buffer{len(buffers)}"] = data
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=location)
            tensor.external_data.add(key="length", value=str(len(data)))
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            if (inlined := inlined + len(data)) > _MAX_MESSAGE_BYTES:
                raise ToposentryError("it has over 2 GiB of constants; export its weights as initializers")
            tensor.raw_data, tensor.data_location = data.tobytes(), onnx.TensorProto.DEFAULT
    return OnnxFile(model, buffers, digest.hexdigest())


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in a protobuf `message`, also in subgraphs, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from _tensors(member)


class _ExternalData:
    """The data files beside the model at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sizes: dict[Path, int] = {}
        self._bytes_read = 0

    def read(self, tensor: onnx.TensorProto) -> NDArray[np.uint8]:
        """Return the bytes of an external `tensor`."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._find(entries.get("location", ""))
        size = self._sizes.setdefault(file, file.stat().st_size)
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ToposentryError(f"its data file {entries['location']!r} is too short; copy it again")
        self._bytes_read += length
        if self._bytes_read > _MAX_READS_PER_BYTE * sum(self._sizes.values()):
            raise ToposentryError("its tensors use the same external data many times over; export it again")
        return np.fromfile(file, np.uint8, length, offset=offset)

    def _find(self, location: str) -> Path:
        """Return the real path of the data file at `location`, unless that leaves the model's folder."""
        outside = ToposentryError(
            f"its external data {location!r} lies outside the model's folder; keep the data beside the "
            "model, as a file and not as a link"
        )
        # A Windows path has either kind of slash, so this check holds on every system.
        if (written := PureWindowsPath(location)).anchor or ".." in written.parts:
            raise outside
        # If the model's path is a link, the data may lie beside the link or beside the real file.
        for folder in (self._path.parent.resolve(), self._path.resolve().parent):
            file = (folder / location).resolve()
            if not any(file.is_relative_to(allowed) for allowed in (folder, *_hub_stores(folder))):
                raise outside
            if file.is_file():
                return file
        raise ToposentryError(f"its data file {location!r} is missing; put it in the model's folder")


def _hub_stores(folder: Path) -> list[Path]:
    """Return the folders that hold the real files, if `folder` is in a snapshot of the Hugging Face cache.

    Each file of a snapshot is a link into its repository's `blobs`, or into those that the whole cache
    shares.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
