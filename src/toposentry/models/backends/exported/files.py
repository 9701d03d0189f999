"""Opening an exported model's file, whichever its format."""

from pathlib import Path

import torch

from toposentry.errors import ToposentryError, first_line, import_extra
from toposentry.models.backends.exported.graph import Graph
from toposentry.models.backends.exported.pt2_file import read_program
from toposentry.models.backends.exported.pt2_graph import ProgramGraph

SUFFIXES = (".onnx", ".pt2")


def open_graph(path: Path, device: torch.device) -> Graph:
    """Read an `.onnx` or `.pt2` file. A program goes to `device`, and an ONNX graph stays on the CPU."""
    if not path.is_file():
        raise ToposentryError(f"there is no model file at {path}; give its place with --model")
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx:
        import_extra("onnx", "onnx")
        from toposentry.models.backends.exported.onnx_graph import OnnxGraph
    try:
        if is_onnx:
            return OnnxGraph(path)
        with path.open("rb") as file:
            return ProgramGraph(read_program(file), device)
    except ToposentryError as error:
        raise ToposentryError(f"cannot use {path}: {error}") from error
    except OSError as error:
        raise ToposentryError(f"cannot read {path}: {first_line(error)}; check its permissions") from error
    except Exception as error:  # A graph whose parts do not fit one another fails in many ways.
        raise ToposentryError(
            f"cannot use {path}: it is damaged ({type(error).__name__}: {first_line(error)}); export it again"
        ) from error
