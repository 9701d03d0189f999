"""Running an ONNX graph in ONNX Runtime, on the CPU."""

import os
from collections.abc import Collection, Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor

from toposentry.errors import ToposentryError, first_line, import_extra
from toposentry.models.backends.batching import Runner
from toposentry.models.backends.exported.graph import Graph, InputFormat, Role, Step
from toposentry.models.backends.exported.onnx_file import read_onnx
from toposentry.models.backends.protocol import Activations

_OPERATORS: dict[Role, str] = {
    "convolution": "Conv FusedConv ConvInteger QLinearConv",
    "product": "Gemm MatMul FusedGemm FusedMatMul MatMulInteger MatMulNBits QGemm QLinearMatMul "
    "DynamicQuantizeMatMul MatMulIntegerToFloat",
    "batch_norm": "BatchNormalization GroupNormalization",
    "layer_norm": "LayerNormalization RMSNormalization",
    "attention": "Attention MultiHeadAttention",
    "activation": "Relu LeakyRelu PRelu Clip Elu Gelu HardSwish Mish Swish",
    "add": "Add QLinearAdd",
    "multiply": "Mul QLinearMul",
    "convert": "Cast Identity QuantizeLinear DequantizeLinear",
    # The layer that reads a dynamically quantised value is linked to the value before quantisation.
    "shape": "Shape Size DynamicQuantizeLinear",
}
_ROLES = {name: role for role, names in _OPERATORS.items() for name in names.split()}
# These take a quantised value, and then its scale and its zero point.
_READ_QUANTISED = {"DequantizeLinear", "QGemm", "QLinearConv", "QLinearMatMul", "QLinearAdd"}
_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.UINT8: torch.uint8,
}


class OnnxGraph(Graph):
    """The graph of the ONNX file at `path`."""

    def __init__(self, path: Path) -> None:
        file = read_onnx(path)
        model = onnx.inliner.inline_local_functions(file.model) if file.model.functions else file.model
        graph, nodes = model.graph, _in_order(model.graph)
        self.input, self.digest = _image_input(graph), file.digest
        names = [output.name for output in graph.output if not output.type.HasField("sequence_type")]
        self.outputs = {name: name for name in names}
        self.aliases = {node.name: node.output[0] for node in nodes if node.name and node.output}
        self.is_float16 = any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in graph.initializer)
        floats = {node.output[0]: node.input[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
        self.steps = [
            Step(
                _ROLES.get(node.op_type, "other"),
                tuple(floats.get(name, name) for name in _reads(node)),
                tuple(filter(None, node.output)),
            )
            for node in nodes
        ]
        self._scales = {node.input[0]: node.input[1:3] for node in nodes if node.op_type in _READ_QUANTISED}
        self._content, self._weights = model.SerializeToString(), file.buffers

    def runner(self, names: Collection[str], *, is_trial: bool = False) -> Runner:
        added, fetched = onnx.ModelProto(), {}
        for name in sorted(set(names)):
            fetched[name] = name
            if name in self._scales:
                fetched[name] = f"{name}:dequantised"
                inputs = [name, *self._scales[name]]
                added.graph.node.append(onnx.helper.make_node("DequantizeLinear", inputs, [fetched[name]]))
            if fetched[name] not in self.outputs:
                added.graph.output.add(name=fetched[name])
        # Joining two protobuf messages appends the lists of the second to those of the first.
        session = _session(self._content + added.SerializeToString(), self._weights, is_trial)

        def run(inputs: Tensor) -> Activations:
            feed = {self.input.name: self.input.convert(inputs.detach()).numpy()}
            arrays = zip(fetched, session.run(list(fetched.values()), feed), strict=True)
            return {name: torch.from_numpy(array) for name, array in arrays if _is_numeric(array)}

        return run


def _session(content: bytes, buffers: dict[str, Any], is_trial: bool) -> Any:
    """Return an ONNX Runtime session for the serialised model `content`, whose weights are in `buffers`."""
    # The official builds report to Microsoft, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Errors are raised as well as logged, and the warnings concern whoever exported the model.
    options.log_severity_level = 4
    if is_trial:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {
        "session.load_model_format": "ONNX",
        # Threads that spin between calls would take the cores from PyTorch and from image decoding.
        "session.force_spinning_stop": "1",
        "session.disable_prepacking": str(int(is_trial)),
        "session.use_external_initializer_file_buffers_directly": "1",
    }
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    if buffers:
        lengths = [len(data) for data in buffers.values()]
        options.add_external_initializers_from_files_in_memory(list(buffers), list(buffers.values()), lengths)
    try:
        return runtime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        raise ToposentryError(
            f"ONNX Runtime cannot load the model ({first_line(error)}); export it with standard operators, "
            "or wrap a function that calls your own session"
        ) from error


def _image_input(graph: onnx.GraphProto) -> InputFormat:
    """Return the graph's only input. Older files also list their weights as inputs."""
    weights = {weight.name for weight in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ToposentryError(
            f"it has the inputs {[value.name for value in inputs]}; export it with the image as its only "
            "input, or wrap a function that supplies the others"
        )
    declared = inputs[0].type.tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    dtype = _DTYPES.get(declared.elem_type)
    return InputFormat.read(inputs[0].name, dtype, shape if declared.HasField("shape") else [None] * 4)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the values that `node` reads, also from inside its branches."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes with each after those that it reads from. Some converters do not sort them."""
    writers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    before = {
        index: [writers[name] for name in _reads(node) if name in writers]
        for index, node in enumerate(graph.node)
    }
    if all(other < index for index, others in before.items() for other in others):
        return list(graph.node)
    return [graph.node[index] for index in TopologicalSorter(before).static_order()]


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
