"""PyTorch's private interfaces exist, do what their wrappers say, and are used in one file only."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, linear

import toposentry
from toposentry.compute import private_torch
from toposentry.compute.hardware import has_onednn

WRAPPERS = Path(private_torch.__file__)
needs_onednn = pytest.mark.skipif(not has_onednn(), reason="needs an x86 processor")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def dotted(node, imports):
    """Return the full path of an attribute. An object that was not imported is called `value`."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value, imports)}.{node.attr}"
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
        return f"{dotted(node.args[0], imports)}.{getattr(node.args[1], 'value', '')}"
    return imports.get(getattr(node, "id", None), "value")


def private_paths(tree):
    """Return the path of every private name that the code imports or reads as an attribute."""
    imports, paths = {}, set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound = alias.asname or alias.name.partition(".")[0]
            imports[bound] = path if alias.asname or isinstance(node, ast.ImportFrom) else bound
            paths.add(path)
    paths |= {dotted(node, imports) for node in ast.walk(tree)}
    return {path for path in paths if any(map(is_private, path.split(".")))}


def missing_from_torch(source):
    """Return the private paths in `source` that this PyTorch lacks. Every `value` is taken to be a tensor."""
    missing = []
    for path in sorted(private_paths(ast.parse(source))):
        root, *names = path.split(".")
        found = {"torch": torch, "value": torch.zeros(1)}[root]
        try:
            for name in names:
                found = getattr(found, name)
        except AttributeError:
            missing.append(path.replace("value.", "torch.Tensor.", 1))
    return missing


def private_torch_uses(source):
    """Return the private names of torch's modules, of tensors and of `nn.Module` that `source` uses."""
    tree = ast.parse(source)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    members = set(filter(is_private, dir(torch.zeros(1)) + dir(nn.Module())))
    # A class may have its own attribute with the name of a tensor's, but never with that of a module's.
    own |= {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", "") == "self" and not hasattr(nn.Module(), node.attr)
    }
    paths = private_paths(tree)
    return sorted(path for path in paths if path.startswith("torch.") or path.split(".")[-1] in members - own)


def test_torch_has_every_private_name_that_the_wrappers_use():
    source = WRAPPERS.read_text()
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    # Each wrapper exists for a private name, so one in which none is found shows a gap in the search.
    # oneDNN's int8 operators have no underscore, and their own tests below call them.
    assert [
        one.name for one in functions if not private_paths(one) and "ops.onednn" not in ast.unparse(one)
    ] == []
    missing = missing_from_torch(source)
    if not torch.backends.mkldnn.is_available():
        missing = [path for path in missing if not path.startswith("torch.ops.mkldnn.")]
    assert not missing, f"PyTorch {torch.__version__} has no {', '.join(missing)}"


def test_each_lost_name_is_reported():
    source = "import torch\ntorch._gone(x._lost, torch.ops.mkldnn._removed, x._version, torch.zeros)"
    assert missing_from_torch(source) == ["torch._gone", "torch.ops.mkldnn._removed", "torch.Tensor._lost"]


def test_no_other_file_uses_a_private_name_of_torch():
    files = set(Path(toposentry.__file__).parent.rglob("*.py"))
    uses = {file: private_torch_uses(file.read_text(encoding="utf-8")) for file in files}
    assert uses.pop(WRAPPERS)
    assert {str(file): names for file, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\ntorch._int_mm(a, b)", ["torch._int_mm"]),
        ("import torch as t\nt.ops.mkldnn._linear_pointwise", ["torch.ops.mkldnn._linear_pointwise"]),
        ("import torch._dynamo", ["torch._dynamo"]),
        ("from torch._utils import x", ["torch._utils.x"]),
        ("from torch.nn import functional\nfunctional._threshold", ["torch.nn.functional._threshold"]),
        ("weights[0]._version", ["value._version"]),
        ("getattr(tensor, '_base')", ["value._base"]),
        ("network._forward_hooks.clear()", ["value._forward_hooks"]),
        ("self._modules = {}", ["value._modules"]),
        ("import torch\nself._values = torch.__version__, row._replace(a=1)", []),
    ],
)
def test_the_search_finds_each_form_of_private_use(source, expected):
    assert private_torch_uses(source) == expected


@needs_onednn
def test_int8_linear_equals_the_product_of_wide_integers():
    torch.manual_seed(0)
    inputs, weight = torch.randint(256, (19, 64)), torch.randint(-64, 65, (40, 64))
    packed, scales = private_torch.pack_int8_weight(weight.char()), torch.rand(40)
    found = private_torch.int8_linear(inputs.byte(), 128, packed, scales)
    torch.testing.assert_close(found, (inputs - 128) @ weight.T * scales)


@needs_onednn
def test_int8_conv2d_equals_the_convolution_of_floats():
    torch.manual_seed(0)
    inputs, weight = torch.randint(128, (2, 32, 9, 7)), torch.randint(-127, 128, (5, 32, 3, 2))
    scales, window = torch.rand(5), ((2, 1), (1, 0), (1, 2))
    packed = private_torch.pack_int8_kernel(weight.char(), scales, window)
    expected = conv2d(inputs.float(), weight.float(), None, *window) * scales[:, None, None]
    torch.testing.assert_close(private_torch.int8_conv2d(inputs.byte(), packed, scales, window), expected)


@needs_onednn
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("packed_for", [None, 5, 800])
def test_onednn_linear_equals_linear_with_a_plain_or_packed_weight(packed_for, has_bias):
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 48, 5).mT, torch.randn(24, 48)
    bias = torch.randn(24) if has_bias else None
    given = weight if packed_for is None else private_torch.pack_weight(weight, packed_for)
    found = private_torch.onednn_linear(inputs, given, bias)
    torch.testing.assert_close(found, linear(inputs, weight, bias), rtol=1e-4, atol=1e-4)


@needs_onednn
def test_a_packed_weight_keeps_its_values():
    weight = torch.arange(24 * 48.0).view(24, 48)
    packed = private_torch.pack_weight(weight, 800)
    assert packed.is_mkldnn
    assert torch.equal(packed.to_dense(), weight)


def test_change_count_grows_only_when_the_values_are_written():
    tensor = torch.zeros(4)
    before = private_torch.change_count(tensor)
    tensor.add(1)
    assert private_torch.change_count(tensor) == before
    tensor[1:].add_(1)
    after_write = private_torch.change_count(tensor)
    assert after_write > before
    torch.autograd.graph.increment_version(tensor)
    assert private_torch.change_count(tensor) == after_write + 1


def test_change_count_is_zero_for_an_inference_tensor():
    with torch.inference_mode():
        assert private_torch.change_count(torch.zeros(4).add_(1)) == 0


def test_view_base_is_the_tensor_that_owns_the_memory():
    weight = nn.Parameter(torch.zeros(6, 4))
    copy = weight.clone()
    assert private_torch.view_base(weight.chunk(3)[1].T) is weight
    assert private_torch.view_base(weight) is weight
    assert private_torch.view_base(copy) is copy


def test_float32_settings_are_restored_after_an_error():
    cudnn = torch.backends.cudnn

    def settings():
        return torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.conv.fp32_precision

    def change_and_fail():
        with private_torch.restoring_float32_settings():
            torch.set_float32_matmul_precision("medium")
            cudnn.allow_tf32 = not cudnn.allow_tf32
            changed.extend(settings())
            raise InterruptedError

    before, changed = settings(), []
    with pytest.raises(InterruptedError):
        change_and_fail()
    assert all(old != new for old, new in zip(before, changed, strict=True))
    assert settings() == before
