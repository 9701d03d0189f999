"""toposentry's int8 engine beside those of ONNX Runtime and OpenVINO, on the same weights."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import peers
from speed_models import export_onnx, photographs, read_pixels
from timing import duration, heading, median_seconds, row, seconds
from tiny import sized
from toposentry import Model, load_model
from toposentry.demo.photographs import MODEL

IMAGES = sized(16, 4)
Run = Callable[[Tensor], Tensor]


def onnx_runtime(network: nn.Module, inputs: Tensor, folder: Path) -> Run:
    """Dynamic quantisation, with a scale for each output, and weights that cannot overflow on AVX2."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    exported, path = export_onnx(network, inputs, folder / "float.onnx"), folder / "dynamic.onnx"
    quantize_dynamic(exported, path, ["MatMul"], per_channel=True, reduce_range=True)
    session = onnxruntime.InferenceSession(path)
    return lambda batch: torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])


def openvino(network: nn.Module, inputs: Tensor, folder: Path) -> Run:
    """Static quantisation, which is calibrated on the very images that are then measured."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter({"images": part.numpy()} for part in inputs[:8].split(4))

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    exported, path = export_onnx(network, inputs, folder / "float.onnx"), folder / "static.onnx"
    options = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
    quantize_static(exported, path, Reader(), op_types_to_quantize=["MatMul"], **options)
    return partial(peers.call, "run_openvino", str(path))


def rows(title: str, model: Model, pixels: Tensor, folder: Path) -> Iterator[str]:
    inputs = model.backend.inputs(pixels, model.preprocess)
    exact, plain = normalize(model.network(inputs)), partial(model.network, inputs)
    usual, runs = median_seconds(plain), {}

    def prepare(name: str, make: Callable[[], Callable[[], Tensor]]) -> None:
        runs[name] = make()
        runs[name]()

    model.backend.clear_caches()
    engines = {
        "toposentry": lambda: lambda: model.embed_views(pixels).embedding,
        "ONNX Runtime": lambda: partial(onnx_runtime(model.network, inputs, folder), inputs),
        "OpenVINO": lambda: partial(openvino(model.network, inputs, folder), inputs),
    }
    for name, make in engines.items():
        first, error = seconds(partial(prepare, name, make)), (normalize(runs[name]()) - exact).norm(dim=1)
        yield row(
            title,
            name,
            f"{usual / median_seconds(runs[name], 3):.2f}",
            f"{error.mean():.3f}",
            duration(first),
        )


@torch.no_grad()
def engines(folder: Path, data: Path | None) -> Iterator[str]:
    pixels, clip = read_pixels(photographs(folder, data, IMAGES)[0]), load_model(MODEL, device="cpu")
    yield f"{IMAGES} images. The error is the mean distance from the unit embedding in float32.\n"
    yield heading("Model", "Engine", "Times as fast as float32 PyTorch", "Error", "Until the first result")
    with warnings.catch_warnings(action="ignore"):
        yield from rows("CLIP ViT-B/32", clip, clip.preprocess.conform(pixels), folder)
