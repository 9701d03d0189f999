"""`torch.export` programs. The hostile files try only to make a marker in the test's own folder."""

import io
import json
import os
import pickle
import zipfile
from contextlib import suppress

import pytest
import timm
import torch
import transformers as hf
from torch import nn

from exports import Around, assert_same_features, export_program, export_pt2
from helpers import noise_images, tiny_network
from toposentry import Sentry, ToposentryError, load_model, wrap

SCALE = {"mean": 0.5, "std": 0.25}
SHAPE = (2, 3, 16, 16)
PIXELS = torch.from_numpy(noise_images(5)).permute(0, 3, 1, 2) / 255
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


def original(network, **options):
    return wrap(network, size=16, precision="float32", **SCALE, **options)


class Awkward(nn.Module):
    """A network with constants, blocks, several results of one call, infinities and writes through a view."""

    def __init__(self):
        super().__init__()
        self.body, self.scale = tiny_network(), torch.tensor(2.0)
        self.register_buffer("shift", torch.rand(3, 1, 1), persistent=False)

    def forward(self, images):
        with torch.no_grad():
            shift = self.shift * self.scale
        with torch.autocast("cpu", enabled=False):
            images = images.masked_fill(images > 1.9, -torch.inf).clamp(min=-2) + shift
        left, right = images.chunk(2, dim=3)
        images = torch.cat([right, left], dim=3).reshape(images.shape[0] * 3, -1).view_as(images)
        images[:, 0] = images.max(dim=1)[0] + torch.arange(16, device=images.device)[[0, 1] * 8]
        return {"nothing": None, "heads": (images.mean((1, 2, 3)), self.body(images))}


def test_an_awkward_program_gives_its_modules_features():
    network = Awkward().eval()
    model = wrap(export_program(network, SHAPE), output="heads.1", **SCALE)
    assert_same_features(model, original(network, output="heads.1"), PIXELS)


def test_a_transformers_classifier_keeps_its_named_outputs():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    network = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **sizes)).eval()
    model = wrap(export_program(network, SHAPE, is_dynamic=False), **SCALE)
    assert model.recipe.output == "logits"
    assert_same_features(model, original(network), PIXELS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_decomposed_program_gives_the_same_features():
    program = export_program(network := tiny_network().eval(), SHAPE, is_dynamic=False).run_decompositions()
    assert_same_features(wrap(program, **SCALE), original(network), PIXELS)


def test_a_modules_name_names_a_layer_even_before_an_activation_in_place():
    network = tiny_network(activation=lambda: nn.ReLU(inplace=True)).eval()
    layers = {"embedding": "4", "hidden": "1"}
    assert_same_features(
        wrap(export_program(network, SHAPE), **SCALE, **layers), original(network, **layers), PIXELS
    )


def test_uint8_channels_last_input_has_no_gradient():
    network = tiny_network().eval()
    inside = Around(network, lambda images: (images.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    model = wrap(export_program(inside, (1, 16, 16, 3), is_dynamic=False, dtype=torch.uint8))
    assert_same_features(model, original(network), PIXELS)
    assert not model.backend.has_gradients


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(), timm.layers.DropPath(0.1)], ids=type)
def test_training_mode_is_refused(layer):
    program = export_program(nn.Sequential(layer, tiny_network().eval()), SHAPE, is_dynamic=False)
    with pytest.raises(ToposentryError, match=r"training mode.*model\.eval\(\)"):
        wrap(program, **SCALE)


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    with zipfile.ZipFile(
        export_pt2(tiny_network(), tmp_path_factory.mktemp("pt2") / "a.pt2", SHAPE)
    ) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def save(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"net/{name}", content if isinstance(content, bytes) else json.dumps(content))
    return path


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

    @property
    def saved(self):
        torch.save(self, file := io.BytesIO())
        return file.getvalue()

    @property
    def expression(self):
        return f"__import__('os').mkdir({self.path!r})"


def pickled_weight(members, marker):
    config = json.loads(members[WEIGHTS])
    (entry := config["config"]["0.weight"])["use_pickle"] = True
    return {WEIGHTS: config, f"data/weights/{entry['path_name']}": marker.saved}


def pickled_constant(members, marker):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    config = {"config": {"extra": entry}}
    return {
        "data/constants/model_constants_config.json": config,
        "data/constants/opaque_obj_0": pickle.dumps(marker),
    }


def evaluated_shape(members, marker):
    graph = members[GRAPH].decode().replace('"expr_str": "', f'"expr_str": "{marker.expression} or ')
    return {GRAPH: graph.encode()}


def guard_code(members, marker):
    return {GRAPH: json.loads(members[GRAPH]) | {"guards_code": [f"not {marker.expression}"]}}


def calling(target, **arguments):
    def change(members, marker):
        content = json.loads(members[GRAPH])
        inputs = [
            {"name": name, "arg": value or {"as_string": marker.path}, "kind": 1}
            for name, value in arguments.items()
        ]
        node = {
            "target": target,
            "inputs": inputs,
            "outputs": [{"as_tensor": {"name": "extra"}}],
            "metadata": {},
        }
        content["graph_module"]["graph"]["nodes"].insert(0, node)
        return {GRAPH: content}

    return change


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (pickled_weight, "pickled weight"),
        (pickled_constant, None),
        (lambda _, marker: {"data/sample_inputs/model.pt": marker.saved}, None),
        (lambda _, marker: {"data/weights/model.pt": marker.saved}, None),
        (lambda *_: {"data/aotinductor/model/model.wrapper.so": b"no library"}, None),
        (evaluated_shape, None),
        (guard_code, None),
        (calling("torch.os.mkdir", path=None), "known to be safe"),
        (
            calling("torch.ops.aten.from_file.default", filename=None, shared={"as_bool": True}),
            "known to be safe",
        ),
        (calling("torch.ops.aten.save.default", item={"as_int": 1}, filename=None), "known to be safe"),
        (calling("torch.ops.aten.__class__.mro"), "known to be safe"),
        (calling("torch.ops.higher_order.cond"), "known to be safe"),
        (calling("_operator.call", function={"as_operator": "torch.os.mkdir"}, path=None), "not plain data"),
        (calling("_operator.mul", a={"as_string": "a"}, b={"as_int": 1 << 40}), "no size"),
    ],
)
def test_a_file_runs_no_code_whether_it_loads_or_not(change, refusal, members, tmp_path):
    marker, path = Marker(tmp_path / "ran"), save(tmp_path / "net.pt2", members)
    Sentry(load_model(path, **SCALE), "low-confidence").fit(noise_images(100)).save(tmp_path / "a.sentry")
    save(path, members | change(members, marker))
    for load in (lambda: load_model(path, **SCALE), lambda: Sentry.load(tmp_path / "a.sentry").model):
        if refusal is None:
            assert_same_features(load(), original(tiny_network()), PIXELS)
            continue
        with pytest.raises(ToposentryError, match=refusal):
            load()
    assert not os.path.lexists(marker.path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [pickled_weight, pickled_constant])
def test_the_markers_do_run_in_pytorchs_own_loader(change, members, tmp_path):
    with suppress(Exception):
        torch.export.load(save(tmp_path / "net.pt2", members | change(members, Marker(tmp_path / "ran"))))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members: {name: members[name] for name in members if name != GRAPH}, "no graph"),
        (lambda members: members | {GRAPH: members[GRAPH][:500]}, "damaged"),
        (lambda members: members | {"data/weights/weight_0": b"1234"}, "damaged"),
        (lambda members: members | {"data/weights/weight_0": bytes(20 << 20)}, "many times its size"),
    ],
)
def test_a_damaged_file_is_named(change, message, members, tmp_path):
    with pytest.raises(ToposentryError, match=message):
        load_model(save(tmp_path / "net.pt2", change(members), zipfile.ZIP_DEFLATED), **SCALE)


def test_a_truncated_file_is_named(members, tmp_path):
    (path := tmp_path / "net.pt2").write_bytes(save(path, members).read_bytes()[:2000])
    with pytest.raises(ToposentryError, match="truncated"):
        load_model(path, **SCALE)
