import multiprocessing
import os
from copy import deepcopy
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn
from torch.nn.functional import normalize

import fixed_digits
from exports import Around, assert_same_features, export_onnx
from toposentry import Sentry, ToposentryError, load_model, wrap

SCALE = {"mean": 0.3, "std": 0.3}
SHAPE = (2, 1, 32, 32)


@pytest.fixture(scope="module")
def pixels(digits):
    return torch.from_numpy(digits.images[500:511]).permute(0, 3, 1, 2) / 255


@pytest.fixture
def network():
    return fixed_digits.network()[:].eval()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "net.onnx"


@pytest.mark.parametrize(
    ("shape", "before", "options"),
    [
        ((1, 1, 32, 32), None, {"is_dynamic": False}),
        ((4, 1, 32, 32), None, {"is_dynamic": False}),
        (SHAPE, None, {"dynamo": True}),
        (SHAPE, None, {"opset_version": 11, "keep_initializers_as_inputs": True}),
        ((1, 1, 32, 32), lambda images: images.reshape(1, 1, 32, 32), {}),
        ((2, 32, 32, 1), lambda images: images.permute(0, 3, 1, 2), {}),
    ],
    ids=["batch of 1", "batch of 4", "new exporter", "old file", "dynamic in name only", "channels last"],
)
def test_each_form_of_input_gives_the_originals_features(
    shape, before, options, network, path, digits, pixels
):
    export_onnx(Around(network, before), path, shape, **options)
    assert_same_features(load_model(path, **SCALE), digits.model, pixels)


def test_uint8_input_needs_no_mean(network, path, digits, pixels):
    inside = Around(network, lambda images: (images.permute(0, 3, 1, 2) / 255 - 0.3) / 0.3)
    export_onnx(inside, path, (2, 32, 32, 1), dtype=torch.uint8)
    assert_same_features(load_model(path), digits.model, pixels)
    with pytest.raises(ToposentryError, match="leave mean and std out"):
        load_model(path, **SCALE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_float16_softmax_is_recognised(dtype, path, digits, pixels):
    half = deepcopy(fixed_digits.network()).half()
    export_onnx(
        Around(half, torch.Tensor.half, lambda out: out.softmax(1).to(dtype)), path, SHAPE, dtype=dtype
    )
    model = load_model(path, **SCALE)
    assert model.recipe.probabilities
    assert_same_features(model, digits.model, pixels, 0.01, ("embedding", "hidden"))


def test_a_free_size_must_be_given_and_a_fixed_one_is_kept(path):
    small = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    export_onnx(small, path, (1, 3, 8, 12), is_dynamic=False)
    assert load_model(path, **SCALE).preprocess.size == (8, 12)
    with pytest.raises(ToposentryError, match=r"size \(8, 12\), not \(16, 16\)"):
        load_model(path, size=16, **SCALE)
    export_onnx(small, path, (1, 3, 8, 8), is_dynamic=False, dynamic_axes={"images": [0, 2, 3]})
    with pytest.raises(ToposentryError, match="give --size, or size="):
        load_model(path, **SCALE)
    original = wrap(small, size=20, precision="float32", **SCALE)
    assert_same_features(load_model(path, size=20, **SCALE), original, torch.rand(3, 3, 20, 20))


@pytest.mark.parametrize(
    ("after", "task", "are_probabilities"),
    [
        (lambda logits: logits.softmax(1), "single-label", True),
        (lambda logits: logits.log_softmax(1), "single-label", False),
        (lambda logits: logits / 2, "single-label", False),
        (lambda logits: logits[..., None, None], "single-label", False),
        (lambda logits: (logits.argmax(1), logits, logits.softmax(1)), "single-label", False),
        (torch.sigmoid, "multi-label", True),
        (normalize, "embedding", False),
    ],
)
def test_the_last_operations_say_what_the_output_means(after, task, are_probabilities, network, path):
    recipe = load_model(export_onnx(Around(network, after=after), path, SHAPE), **SCALE).recipe
    assert (recipe.task, recipe.probabilities) == (task, are_probabilities)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_single_squeezed_sigmoid_is_two_classes(batch, network, path, pixels):
    single = Around(nn.Sequential(*network, nn.Linear(10, 1)), after=lambda logit: logit.sigmoid().squeeze())
    model = load_model(export_onnx(single, path, (batch, 1, 32, 32), is_dynamic=batch > 1), **SCALE)
    expected = single((pixels - 0.3) / 0.3).detach()
    for count in (1, 3):
        torch.testing.assert_close(model(pixels[:count]).logits.softmax(1)[:, 1], expected[:count])


def test_an_output_in_doubt_is_refused_until_it_is_named(network, path, digits, pixels):
    export_onnx(network[:12], path, SHAPE)
    with pytest.raises(ToposentryError, match="--outputs"):
        load_model(path, **SCALE)
    heads = Around(network[:12], after=lambda features: (other(features), network[12](features)))
    heads.heads = nn.ModuleList([other := nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 3)), network[12]])
    export_onnx(heads, path, SHAPE, output_names=["age", "digit"])
    with pytest.raises(ToposentryError, match=r"age of shape .* digit of shape .* --output"):
        load_model(path, **SCALE)
    for output in ("digit", 1, "1"):
        assert_same_features(load_model(path, output=output, **SCALE), digits.model, pixels)


def test_layers_may_be_named_by_node_or_by_value(network, path, pixels):
    export_onnx(network, path, SHAPE)
    model = load_model(path, embedding="/9/Flatten", hidden="/8/MaxPool_output_0", **SCALE)
    original = wrap(network, size=32, embedding="9", hidden="8", precision="float32", **SCALE)
    assert_same_features(model, original, pixels)
    with pytest.raises(ToposentryError, match=r"no layer '/8/Max'.*/8/MaxPool"):
        load_model(path, hidden="/8/Max", **SCALE)


@pytest.mark.parametrize("form", [None, quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_quantised_graph_gives_each_image_its_own_output(form, network, path, digits, pixels):
    floats, inputs = export_onnx(network, path.with_stem("floats"), SHAPE), ((pixels - 0.3) / 0.3).numpy()
    # Seven bits keep the products from overflowing on processors without VNNI.
    if form is None:
        quantization.quantize_dynamic(
            floats, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True
        )
    else:
        reader = Mock(get_next=Mock(side_effect=[{"images": inputs}, None]), spec=["get_next"])
        quantization.quantize_static(floats, path, reader, form, reduce_range=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    alone = np.concatenate([session.run(None, {"images": image[None]})[0] for image in inputs])
    assert np.allclose(session.run(None, {"images": inputs})[0], alone) == (form is not None)
    model = load_model(path, **SCALE)
    np.testing.assert_allclose(model(pixels).outputs, alone, atol=1e-5)
    assert_same_features(model, digits.model, pixels, 0.1, ["embedding"])
    assert model(pixels).hidden.shape == (11, 32)


def test_unsorted_nodes_and_local_functions_are_followed(network, path, digits, pixels):
    model = onnx.load(export_onnx(network, path, SHAPE))
    nodes, weights = list(model.graph.node), [weight.name for weight in model.graph.initializer]
    ends = ["images", *weights], [model.graph.output[0].name]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes[::-1])
    onnx.save(model, path)
    assert_same_features(load_model(path, **SCALE), digits.model, pixels)
    model.functions.append(helper.make_function("mine", "Digits", *ends, nodes, list(model.opset_import)))
    model.opset_import.add(domain="mine", version=1)
    model.graph.ClearField("node")
    model.graph.node.append(helper.make_node("Digits", *ends, domain="mine"))
    onnx.save(model, path)
    assert_same_features(load_model(path, **SCALE), digits.model, pixels)


BIAS = np.array([1, 2, 3], np.float32)
PLACES = ["initializer", "attribute", "subgraph", "function", "sparse"]


def save_with_bias(path, place, location, **entries):
    """Save a model that adds a bias to the channels' means. The bias is external data, in the given place."""
    bias = onnx.TensorProto(name="bias", data_type=1, dims=[3], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": str(location), **entries}.items():
        bias.external_data.add(key=key, value=str(value))
    opsets, value_info = [helper.make_opsetid("", 17)], helper.make_tensor_value_info
    constant = helper.make_node("Constant", [], ["inner"], value=bias)
    branch = helper.make_graph([constant], "branch", [], [value_info("inner", 1, [3])])
    nodes = {
        "attribute": [helper.make_node("Constant", [], ["bias"], value=bias)],
        "subgraph": [
            helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True))),
            helper.make_node("If", ["yes"], ["bias"], then_branch=branch, else_branch=branch),
        ],
        "function": [helper.make_node("Bias", [], ["bias"], domain="mine")],
    }.get(place, [])
    nodes.append(helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0))
    nodes.append(helper.make_node("Add", ["means", "bias"], ["logits"]))
    ends = [value_info("images", 1, [None, 3, 8, 8])], [value_info("logits", 1, [None, 3])]
    graph = helper.make_graph(nodes, "net", *ends, [bias] if place == "initializer" else [])
    if place == "sparse":
        graph.sparse_initializer.append(
            helper.make_sparse_tensor(bias, numpy_helper.from_array(np.arange(3)), [3])
        )
    functions = [helper.make_function("mine", "Bias", [], ["inner"], [constant], opsets)] * (
        place == "function"
    )
    opsets = [*opsets, helper.make_opsetid("mine", 1)]
    model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)
    path.write_bytes(model.SerializeToString())


def bias_of(path):
    return load_model(path, mean=0, std=1)(torch.zeros(1, 3, 8, 8)).logits[0].tolist()


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_only_from_the_models_folder(place, path, tmp_path):
    (path.parent / "data").mkdir()
    for file in (path.parent / "data" / "bias", outside := tmp_path / "bias"):
        BIAS.tofile(file)
    (path.parent / "link").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    save_with_bias(path, place, "data/bias")
    assert bias_of(path) == [1, 2, 3]
    for location in ("../bias", "data/../../bias", "..\\bias", outside, "link", "up/bias"):
        save_with_bias(path, place, location)
        with pytest.raises(ToposentryError, match="outside the model's folder"):
            bias_of(path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent", {}, "is missing"),
        ("pipe", {}, "is missing"),
        ("bias", {"length": 1 << 40}, "too short"),
        ("bias", {"offset": -4}, "too short"),
        ("bias", {"offset": "four"}, "damaged"),
        ("bias", {"length": 8}, "cannot load"),
    ],
)
def test_bad_external_data_is_named(location, entries, message, path):
    BIAS.tofile(path.parent / "bias")
    os.mkfifo(path.parent / "pipe")
    save_with_bias(path, "initializer", location, **entries)
    with pytest.raises(ToposentryError, match=message):
        bias_of(path)


def test_the_hugging_face_cache_and_a_link_to_the_model_are_followed(path, tmp_path):
    repository = tmp_path / "hub" / "models--me--net"
    for folder in (
        snapshot := repository / "snapshots/abc/onnx",
        repository / "blobs",
        tmp_path / "hub/blobs/ab",
    ):
        folder.mkdir(parents=True)
    save_with_bias(repository / "blobs/1", "initializer", "bias")
    (snapshot / "model.onnx").symlink_to("../../../blobs/1")
    (snapshot / "bias").symlink_to("../../../blobs/2")
    (repository / "blobs/2").symlink_to("../../blobs/ab/abcd")
    for file in (tmp_path / "hub/blobs/ab/abcd", tmp_path / "hub/token", path.parent / "bias"):
        BIAS.tofile(file)
    assert bias_of(snapshot / "model.onnx") == [1, 2, 3]
    (snapshot / "bias").unlink()
    (snapshot / "bias").symlink_to(tmp_path / "hub/token")
    with pytest.raises(ToposentryError, match="outside"):
        bias_of(snapshot / "model.onnx")
    save_with_bias(path, "initializer", "bias")
    (tmp_path / "current.onnx").symlink_to(path)
    assert bias_of(tmp_path / "current.onnx") == [1, 2, 3]


def test_the_fingerprint_covers_external_data(network, path, digits, pixels, tmp_path):
    onnx.save(
        onnx.load(export_onnx(network, path, SHAPE)), path, save_as_external_data=True, location="weights"
    )
    assert_same_features(model := load_model(path, **SCALE), digits.model, pixels)
    Sentry(model, "low-confidence").fit(digits.images[:100]).save(tmp_path / "a.sentry")
    weights = np.fromfile(path.parent / "weights", np.uint8)
    weights[-4] ^= 1
    weights.tofile(path.parent / "weights")
    with pytest.raises(ToposentryError, match="weights differ"):
        Sentry.load(tmp_path / "a.sentry")
    assert_same_features(model, digits.model, pixels)


def test_what_cannot_run_is_refused_by_name(network, path):
    model = onnx.load(export_onnx(network, path, SHAPE))
    for options, message in (({"precision": "bfloat16"}, "own dtypes"), ({"std": None}, "give --std")):
        with pytest.raises(ToposentryError, match=message):
            load_model(path, **SCALE | options)
    model.graph.node[1].domain = model.opset_import.add(domain="mine", version=1).domain
    custom = model.SerializeToString()
    model.graph.input.add(name="mask")
    cases = {custom: "standard operators", model.SerializeToString(): "only input"}
    for content, message in (cases | dict.fromkeys((b"", b"text", custom[:999]), "not an ONNX file")).items():
        path.write_bytes(content)
        with pytest.raises(ToposentryError, match=message):
            load_model(path, **SCALE)
    with pytest.raises(ToposentryError, match="no model file"):
        load_model(path.with_stem("absent"), **SCALE)


def test_the_runtime_has_torchs_threads_and_no_telemetry(network, path, monkeypatch):
    export_onnx(network, path, SHAPE)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(onnxruntime, "InferenceSession", started := Mock(wraps=onnxruntime.InferenceSession))
    load_model(path, **SCALE)
    _, options, providers = started.call_args.args
    assert (options.intra_op_num_threads, providers) == (3, ["CPUExecutionProvider"])
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_process_runs_the_model(network, path, digits, pixels, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    arguments = load_model(export_onnx(network, path, SHAPE), **SCALE), digits.model, pixels
    child = multiprocessing.get_context("fork").Process(
        target=assert_same_features, args=arguments, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
