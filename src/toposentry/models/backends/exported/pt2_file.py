"""Reading a `.pt2` file as plain data.

`torch.export.load` runs code from the file: it unpickles objects, evaluates expressions and loads compiled
libraries. This reader uses none of it. It takes only the graph's JSON and the raw bytes of the weights from
the archive, and never opens the other members.
"""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models.backends.exported.graph import InputFormat
from toposentry.models.backends.exported.pt2_operators import find_operator, is_assertion, is_training

# The format numbers its dtypes and memory formats.
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_STRIDED, _SCHEMA_VERSION = 7, 8
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_bool": bool,
    "as_int": int,
    "as_float": float,
    "as_string": str,
    "as_scalar_type": _DTYPES.__getitem__,
    "as_memory_format": _MEMORY_FORMATS.__getitem__,
    "as_layout": {_STRIDED: torch.strided}.__getitem__,
    # The program runs on the device that the user chooses, whichever it was exported on.
    "as_device": lambda _: Value(DEVICE),
}
# PyTorch does not compress the archive. This leaves room for one that was zipped again, but not for a bomb.
_MAX_EXPANSION = 8
_TRUSTED = "if you trust the file, load it yourself and wrap a function that calls it"
DEVICE = ":device"


@dataclass(frozen=True)
class Value:
    """A reference to the value with this `name`: the input, a weight, or the result of an earlier call."""

    name: str


@dataclass(frozen=True)
class Call:
    """One call of an operator.

    Attributes:
        target: The operator's name, such as `torch.ops.aten.linear.default`.
        arguments: Its arguments by name. Each is a constant, a `Value` or a list of them.
        results: A `Value` for each thing that it returns, a list for a list, and None for an unused one.
        modules: The names of the modules that made the call, from the outermost in.
    """

    target: str
    arguments: dict[str, Any]
    results: list[Any]
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    """The content of a `.pt2` file. `input`, `outputs` and `digest` are as in `Graph`."""

    input: InputFormat
    outputs: dict[str, str]
    calls: list[Call]
    weights: dict[str, Tensor]
    digest: str


def names_in(argument: Any) -> Iterator[str]:
    """Yield the name of each `Value` in an argument or a result."""
    if isinstance(argument, Value):
        yield argument.name
    elif isinstance(argument, list):
        for member in argument:
            yield from names_in(member)


def read_program(file: IO[bytes]) -> Program:
    """Read the program that `torch.export.save` wrote to `file`, and refuse any that could run code."""
    size = file.seek(0, 2)
    if not zipfile.is_zipfile(file):
        raise ToposentryError(
            "it is truncated or not a .pt2 file; copy it, or save it with torch.export.save"
        )
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_EXPANSION * size + (16 << 20):
            raise ToposentryError("it expands to many times its size; save it again with torch.export.save")
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if not {"models/model.json", "data/weights/model_weights_config.json"} <= members.keys():
            raise ToposentryError(
                "it holds no graph with plain weights, but perhaps compiled code or the pickles of an older "
                "PyTorch; save the program again with torch.export.save"
            )
        return _Reader(lambda name: archive.read(members[name])).program()


class _Reader:
    """A reader builds a `Program` from the archive's members, whose bytes `read` returns by name."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read, self._digest = read, hashlib.sha256()
        self._storages: dict[str, Tensor] = {}
        self._calls: list[Call] = []
        self._taken: set[str] = set()

    def program(self) -> Program:
        content = json.loads(self._read("models/model.json"))
        if content["schema_version"]["major"] != _SCHEMA_VERSION:
            raise ToposentryError(
                "it has the format of another PyTorch; export it again, or upgrade toposentry"
            )
        module = content["graph_module"]
        graph, signature = module["graph"], module["signature"]
        scope = {
            name: self._define(name) for one in graph["inputs"] for name in names_in(_decode(one, Value))
        }
        returned = self._inline(graph, scope)
        kinds = [next(iter(spec)) for spec in signature["output_specs"]]
        if {"buffer_mutation", "parameter_mutation", "loss_output"} & set(kinds) or any(
            is_training(call.target, call.arguments) for call in self._calls
        ):
            raise ToposentryError(
                "it was exported in training mode, or draws random numbers; export it after model.eval()"
            )
        for call in self._calls:
            find_operator(call.target)
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        keys = _leaf_keys(tree, module.get("treespec_namedtuple_fields", {}))
        values = [value for value, kind in zip(returned, kinds, strict=True) if kind == "user_output"]
        outputs = {
            key: value.name for key, value in zip(keys, values, strict=True) if isinstance(value, Value)
        }
        image, weights = self._inputs(signature["input_specs"], graph["tensor_values"])
        return Program(image, outputs, self._calls, weights, self._digest.hexdigest())

    def _inputs(self, specs: list[Any], shapes: dict[str, Any]) -> tuple[InputFormat, dict[str, Tensor]]:
        """Return the image input, and the weights by the names of their values."""
        stored = {
            name: (folder, entry)
            for folder in ("constants", "weights")
            for name, entry in json.loads(self._read(f"data/{folder}/model_{folder}_config.json"))[
                "config"
            ].items()
        }
        images: list[str] = []
        weights = {}
        for ((kind, spec),) in (one.items() for one in specs):
            if kind in ("parameter", "buffer", "tensor_constant"):
                weights[spec["arg"]["name"]] = self._weight(*stored[spec[f"{kind}_name"]])
            elif kind == "user_input":
                images += names_in(_decode(spec["arg"], Value))
            elif kind != "constant_input":
                raise ToposentryError(f"it holds a pickled object, which could run code; {_TRUSTED}")
        if len(images) != 1:
            raise ToposentryError(
                f"it has the inputs {images}; export it with the image as its only input, or wrap a function "
                "that supplies the others"
            )
        declared = shapes[images[0]]
        shape = [int(side["as_int"]) if "as_int" in side else None for side in declared["sizes"]]
        return InputFormat.read(images[0], _DTYPES.get(declared["dtype"]), shape), weights

    def _weight(self, folder: str, entry: dict[str, Any]) -> Tensor:
        """Return the tensor that an `entry` of the archive's list of weights describes."""
        if entry["use_pickle"] or (meta := entry["tensor_meta"]) is None:
            raise ToposentryError(f"it holds a pickled weight, which could run code; {_TRUSTED}")
        if (name := f"data/{folder}/{entry['path_name']}") not in self._storages:
            self._digest.update(data := bytearray(self._read(name)))
            # PyTorch's own memory is aligned, on which the rounding of some operators depends.
            storage = torch.frombuffer(data, dtype=torch.uint8).clone() if data else torch.empty(0).byte()
            self._storages[name] = storage
        sizes, strides = ([int(one["as_int"]) for one in meta[key]] for key in ("sizes", "strides"))
        values = self._storages[name].view(_DTYPES[meta["dtype"]])
        return values.as_strided(sizes, strides, int(meta["storage_offset"]["as_int"]))

    def _define(self, name: str) -> Value:
        """Return a new value. A subgraph's names may repeat those outside it, and then get a number."""
        unique = f"{name}:{len(self._taken)}" if name in self._taken or name == DEVICE else name
        self._taken.add(unique)
        return Value(unique)

    def _inline(self, graph: dict[str, Any], scope: dict[str, Any]) -> list[Any]:
        """Append the calls of `graph`, and return its outputs. `scope` holds the values of its inputs."""

        def define(name: str) -> Value:
            scope[name] = value = self._define(name)
            return value

        for node in (node for node in graph["nodes"] if not is_assertion(node["target"])):
            target, given = node["target"], [one["arg"] for one in node["inputs"]]
            if (position := _subgraph_position(target, given)) is not None:
                inner, operands = given[position]["as_graph"]["graph"], given[position + 1 :]
                names = (_decode(one, Value).name for one in inner["inputs"])
                values = (_decode(one, scope.__getitem__) for one in operands)
                returned = self._inline(inner, dict(zip(names, values, strict=True)))
                results = names_in([_decode(one, Value) for one in node["outputs"]])
                scope.update(zip(results, (one for one in returned if one is not None), strict=True))
                continue
            if target.startswith("torch.ops.higher_order."):
                find_operator(target)
            arguments = {one["name"]: _decode(one["arg"], scope.__getitem__) for one in node["inputs"]}
            stack = node["metadata"].get("nn_module_stack", "").split(";")
            modules = tuple(entry.split(",")[1] for entry in stack if entry.count(",") > 1)
            self._calls.append(
                Call(target, arguments, [_decode(one, define) for one in node["outputs"]], modules)
            )
        return [_decode(one, scope.__getitem__) for one in graph["outputs"]]


def _subgraph_position(target: str, arguments: list[Any]) -> int | None:
    """Return which argument is the body, if this call is a `no_grad` block or a disabled `autocast`."""
    if target == "torch.ops.higher_order.wrap_with_set_grad_enabled":
        return 1
    if target == "torch.ops.higher_order.wrap_with_autocast" and arguments[2] == {"as_bool": False}:
        return 4
    return None


def _decode(argument: dict[str, Any], lookup: Callable[[str], Any]) -> Any:
    """Return a serialised `argument` as constants and values. `lookup` gives the value that a name means."""
    ((kind, content),) = argument.items()
    if kind in _PLAIN:
        return _PLAIN[kind](content)
    if kind in ("as_tensor", "as_name"):
        return lookup(content if kind == "as_name" else content["name"])
    if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
        return _decode(content, lookup)
    if kind.endswith("s"):
        return [_decode({kind.removesuffix("s"): member}, lookup) for member in content]
    raise ToposentryError(f"it has an argument of the kind {kind!r}, which is not plain data; {_TRUSTED}")


def _leaf_keys(tree: dict[str, Any], named_tuples: dict[str, Any]) -> list[str]:
    """Return the key of each output, as `named_tensors` gives it. No class that `tree` names is imported."""
    if tree["type"] is None:
        return [""]
    children, keys = tree["children_spec"], tree["context"]
    if tree["type"] == "collections.namedtuple":
        keys = named_tuples.get(keys, {}).get("field_names")
    elif isinstance(keys, str):
        keys = json.loads(keys)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        # A dataclass lists the fields that hold values, and then those that are None.
        keys = keys[0]
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    return [
        f"{key}.{inner}" if inner else str(key)
        for key, child in zip(keys, children, strict=True)
        for inner in _leaf_keys(child, named_tuples)
    ]
