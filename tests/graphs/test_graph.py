from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.prune import remove

from helpers import gudhi_graph_diagram, in_order, tiny_network
from toposentry import ToposentryError, induced_graph, prune, wrap
from toposentry.graphs.induced import EDGE_BUDGET
from toposentry.papers.goibert import networks
from toposentry.topology import graph_diagram


def wrapped(network, size, channels=3):
    return wrap(
        network, size=size, mean=[0] * channels, std=[1] * channels, outputs="logits", precision="float32"
    )


def with_ties(layer, seed):
    """Small whole weights, many of them zero."""
    layer.weight.data = torch.randint(
        -2, 3, layer.weight.shape, generator=torch.Generator().manual_seed(seed)
    ).float()
    assume(layer.weight.any())
    return layer


def check_against_jacobian(before, layer, size, seed):
    """All of the edges of `layer`, which follows `before`."""
    model = wrapped(nn.Sequential(before, layer, nn.Flatten()), size)
    pixels = torch.randint(3, (1, 3, *size), generator=torch.Generator().manual_seed(seed)) / 2
    inputs = before(pixels).detach()
    jacobian = torch.autograd.functional.jacobian(layer, inputs, vectorize=True).reshape(-1, inputs.numel())
    assume(jacobian.any())
    graph = induced_graph(model, layers=["1"], share=1)
    weights = graph(model, pixels)[0]
    outputs, units = jacobian.nonzero().T
    edges = torch.stack([units, outputs + inputs.numel()], dim=1)
    expected = (jacobian[outputs, units] * inputs.flatten()[units]).abs()
    assert sorted(zip(graph.edges.tolist(), weights.tolist(), strict=True)) == sorted(
        zip(edges.tolist(), expected.tolist(), strict=True)
    )
    np.testing.assert_array_equal(
        in_order(graph_diagram(graph.edges, weights)), gudhi_graph_diagram(edges, expected)
    )


class Repeat(nn.Module):
    def forward(self, pixels):
        return torch.cat([pixels, 1 - 2 * pixels], dim=1)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    pairs(1, 3),
    pairs(1, 3),
    pairs(0, 3) | st.sampled_from(["same", "valid"]),
    pairs(1, 2),
    st.sampled_from([1, 2, 3, 6]),
    pairs(5, 7),
    st.integers(0, 99),
)
def test_a_convolutions_edges_are_its_jacobians(kernel, stride, padding, dilation, groups, size, seed):
    layer = nn.Conv2d(6, 2 * groups, kernel, 1 if padding == "same" else stride, padding, dilation, groups)
    check_against_jacobian(Repeat(), with_ties(layer, seed), size, seed)


@settings(max_examples=30)
@given(st.sampled_from([(1, 60), (2, 20), (3, 5)]), st.integers(1, 5), st.integers(0, 99))
def test_a_linear_layers_edges_are_its_jacobians_also_per_token(form, outputs, seed):
    axis, inputs = form
    check_against_jacobian(nn.Flatten(axis), with_ties(nn.Linear(inputs, outputs), seed), (4, 5), seed)


def shared_vertices(model, layers):
    """The pairs of layers' sides, `in` and `out`, that have vertices in common."""
    graph = induced_graph(model, layers=layers, share=1)
    sides = {
        f"{layer.name} {side}": set(graph.edges[part, column].tolist())
        for layer, part in zip(graph.layers, graph.parts(), strict=True)
        for column, side in enumerate(["in", "out"])
    }
    names = list(sides)
    return {
        (one, other)
        for place, one in enumerate(names)
        for other in names[place + 1 :]
        if sides[one] & sides[other]
    }


def test_lenet_has_the_authors_edges_and_shares_only_its_hidden_units():
    model = wrapped(networks.lenet(10), 28, 1)
    assert len(induced_graph(model).edges) == 12_445
    assert shared_vertices(model, ["fc2", "fc1", "conv2", "conv1"]) == {("fc1 out", "fc2 in")}


def test_a_residual_block_joins_its_branches():
    network = networks.resnet(10)
    model = wrapped(nn.Sequential(network.conv1, network.layer2, nn.Flatten()), 4)
    assert shared_vertices(model, ["1.0.conv1", "1.0.conv2", "1.0.downsample.0", "1.1.conv1"]) == {
        ("1.0.conv1 in", "1.0.downsample.0 in"),
        ("1.0.conv1 out", "1.0.conv2 in"),
        ("1.0.conv2 out", "1.0.downsample.0 out"),
        ("1.0.conv2 out", "1.1.conv1 in"),
        ("1.0.downsample.0 out", "1.1.conv1 in"),
    }


@pytest.mark.parametrize(
    ("between", "is_shared"),
    [
        (nn.Sequential(nn.GroupNorm(1, 4), nn.GELU()), True),
        (nn.ReLU(inplace=True), True),
        (nn.AvgPool2d(3, 1, 1), False),
        (nn.MaxPool2d(3, 1, 1), False),
        (nn.ChannelShuffle(2), False),
        (nn.Conv2d(4, 4, 1, groups=4), False),
    ],
)
def test_layers_share_vertices_only_unit_for_unit(between, is_shared):
    torch.manual_seed(0)
    model = wrapped(nn.Sequential(nn.Conv2d(3, 4, 1), between, nn.Conv2d(4, 2, 1), nn.Flatten()), 6)
    assert shared_vertices(model, ["0", "2"]) == ({("0 out", "2 in")} if is_shared else set())


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.mirror = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
        self.twice, self.idle, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.norm = nn.LayerNorm(4)

    def forward(self, pixels):
        return self.head(self.norm(self.twice(self.twice(self.mirror(pixels).mean((2, 3))))))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mirror", "pads"),
        ("twice", "more than once"),
        ("idle", "never called"),
        ("norm", "LayerNorm"),
        ("hed", "head"),
    ],
)
def test_a_layer_that_cannot_be_handled_is_named(name, cause):
    model = wrapped(Awkward(), 8)
    with pytest.raises(ToposentryError, match=f"'{name}'.*{cause}"):
        induced_graph(model, layers=[name])
    assert [layer.name for layer in induced_graph(model).layers] == ["head"]


def test_real_models_keep_within_the_budget(resnet, clip):
    for model in (resnet, clip):
        graph = induced_graph(model)
        assert EDGE_BUDGET / 2 < len(graph.edges) <= EDGE_BUDGET
        assert graph(model, torch.rand(1, 3, 224, 224)).any()
    with pytest.raises(ToposentryError, match="keep 2,3"):
        induced_graph(resnet, layers=["layer4.1.conv2"])


@pytest.fixture
def moved():
    """Each rule scores another weight lowest."""
    network = nn.Sequential(nn.Linear(4, 1))
    network[0].weight.data = torch.tensor([[5.0, -2.0, 1.0, 0.0]])
    return network, {"0.weight": torch.tensor([[5.1, 9.0, 2.0, 9.0]])}


@pytest.mark.parametrize(
    ("select", "has_initial", "place"),
    [(None, True, 0), ("change", True, 0), ("growth", True, 1), ("magnitude", True, 2), (None, False, 2)],
)
def test_each_rule_takes_its_lowest_weight_that_is_not_zero(moved, select, has_initial, place):
    network, initial = moved
    prune(network, 0.3, select=select, initial=initial if has_initial else None)
    assert (network[0].weight_mask[0] == 0).nonzero().tolist() == [[place]]


def test_initial_weights_come_from_files_and_never_run_code(moved, tmp_path):
    network, initial = moved
    save_file(initial, tmp_path / "plain.safetensors")
    torch.save({"epoch": 0, "state_dict": {"module.0.weight": initial["0.weight"]}}, tmp_path / "nested.pt")
    for name in ("plain.safetensors", "nested.pt"):
        assert prune(deepcopy(network), 0.3, initial=tmp_path / name)[0].weight.tolist() == [[0, -2, 1, 0]]

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"0.weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(ToposentryError, match="as weights alone"):
        prune(network, 0.3, initial=tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_wrong_initial_weights_leave_the_module_unpruned():
    network, other = tiny_network(), tiny_network(1).state_dict()
    mistakes = {
        "equals its initial": network.state_dict(),
        "no '8.weight'": {name: values for name, values in other.items() if name != "8.weight"},
        "has shape": {**other, "8.weight": torch.ones(2)},
        "needs the initial": None,
    }
    for message, initial in mistakes.items():
        with pytest.raises(ToposentryError, match=message):
            prune(network, 0.5, select="growth", initial=initial)
    assert not hasattr(network[0], "weight_mask")


def test_masks_hold_through_training_and_pruned_weights_give_no_edges():
    network = prune(tiny_network(), 0.5, select="random")
    gone = network[8].weight == 0
    assert gone.sum() == 24
    assert not torch.equal(gone, prune(tiny_network(), 0.5, select="random", seed=1)[8].weight == 0)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.1)
    for _ in range(2):
        network(torch.rand(4, 3, 8, 8)).square().sum().backward()
        optimiser.step()
    assert len(induced_graph(wrapped(network, 8), layers=["8"], share=1).edges) == 24
    assert torch.equal(remove(network[8], "weight").weight == 0, gone)
