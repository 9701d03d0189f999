"""Running a `torch.export` program, one operator at a time."""

import io
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from toposentry.compute.hardware import without_tf32
from toposentry.errors import ToposentryError, first_line
from toposentry.models.backends.batching import Runner
from toposentry.models.backends.exported.graph import Graph, Step
from toposentry.models.backends.exported.pt2_file import DEVICE, Program, Value, names_in, read_program
from toposentry.models.backends.exported.pt2_operators import find_operator, role
from toposentry.models.backends.protocol import Activations


class ProgramGraph(Graph):
    """The graph of `program`, with its weights on `device`. No Python code is generated from it."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.input, self.outputs, self.digest = program.input, program.outputs, program.digest
        self.device, self.has_gradients = device, program.input.dtype.is_floating_point
        self._calls = calls = program.calls
        self._weights = {name: weight.to(device) for name, weight in program.weights.items()}
        self.steps = [
            Step(role(call.target), (*names_in([*call.arguments.values()]),), (*names_in(call.results),))
            for call in calls
        ]
        # A module's output is the result of the last call that it made.
        self.aliases = {
            module: step.outputs[0]
            for call, step in zip(calls, self.steps, strict=True)
            for module in call.modules
            if module and step.outputs and step.role != "shape"
        }

    def runner(self, names: Collection[str], *, is_trial: bool = False) -> Runner:
        wanted = set(names)
        # A later call may overwrite a value in place. An output is what the program leaves at its end.
        early = wanted - set(self.outputs.values())
        last_use = {
            name: index for index, step in enumerate(self.steps) for name in step.outputs + step.inputs
        }

        def run(inputs: Tensor) -> Activations:
            values = {**self._weights, DEVICE: self.device, self.input.name: self.input.convert(inputs)}
            found = {name: _copy(values[name]) for name in early & values.keys()}
            with without_tf32(self.device):
                for index, (call, step) in enumerate(zip(self._calls, self.steps, strict=True)):
                    arguments = {key: _fill(argument, values) for key, argument in call.arguments.items()}
                    result = find_operator(call.target)(**arguments)
                    _store(call.results[0] if len(call.results) == 1 else call.results, result, values)
                    found |= {name: _copy(values[name]) for name in step.outputs if name in early}
                    for name in step.inputs + step.outputs:
                        if last_use[name] == index and (name in early or name not in wanted):
                            values.pop(name, None)
            found |= {name: values[name] for name in wanted - early}
            return {name: value for name, value in found.items() if isinstance(value, Tensor)}

        return run


def is_program(model: object) -> bool:
    """Return whether `model` is an `ExportedProgram`, or the result of its `module()`."""
    is_unlifted = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
    return is_unlifted or isinstance(model, ExportedProgram)


def program_graph(model: Any, device: torch.device | None = None) -> ProgramGraph:
    """Return the graph of a program in memory, as if read from its file. It keeps its device by default."""
    try:
        if not isinstance(model, ExportedProgram):
            model = _export_again(model)
        torch.export.save(model, file := io.BytesIO())
        program = read_program(file)
    except ToposentryError as error:
        raise ToposentryError(f"cannot use the exported program: {error}") from error
    except Exception as error:
        raise ToposentryError(
            f"PyTorch cannot save the exported program ({first_line(error)}); wrap a function that calls it"
        ) from error
    own = next((weight.device for weight in model.state_dict.values()), torch.device("cpu"))
    return ProgramGraph(program, device or own)


def _export_again(module: torch.fx.GraphModule) -> ExportedProgram:
    """Return the program that `module` was made from, with the same dynamic axes."""
    declared = module.graph.find_nodes(op="placeholder")[0].meta["val"]
    shape = [side if isinstance(side, int) else side.node.hint for side in declared.shape]
    dynamic = {axis: Dim.AUTO for axis, side in enumerate(declared.shape) if not isinstance(side, int)}
    example = torch.zeros(shape, dtype=declared.dtype, device=declared.device)
    return torch.export.export(module, (example,), dynamic_shapes=(dynamic,))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _fill(argument: Any, values: dict[str, Any]) -> Any:
    """Return `argument` with each reference replaced by its value."""
    if isinstance(argument, list):
        return [_fill(member, values) for member in argument]
    return values[argument.name] if isinstance(argument, Value) else argument


def _store(target: Any, result: Any, values: dict[str, Any]) -> None:
    """Put an operator's `result` into `values`, under the names in `target`."""
    if isinstance(target, Value):
        values[target.name] = result
    elif isinstance(target, list) and target:
        for member, part in zip(target, result, strict=True):
            _store(member, part, values)
