import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import clouds, gudhi_diagrams
from toposentry import ToposentryError
from toposentry.topology import Loss, TopologicalFeatures, multiscale_kernel_loss, total_persistence_loss

DEGREES = st.integers(0, 1)


def random_cloud(count, columns=3, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=(count, columns)))


def loss_of(loss, x, y):
    if loss.kind == "tp":
        return total_persistence_loss(x, y, order=loss.order, max_dim=loss.max_dim)
    return multiscale_kernel_loss(x, y, sigma=loss.sigma, max_dim=loss.max_dim)


@given(clouds(3), clouds(2), st.sampled_from([1.0, 1.5, 2.0]), DEGREES)
def test_total_persistence_loss_is_the_formula_on_gudhis_diagrams(x, y, order, max_dim):
    totals = [[np.sum(np.diff(bars) ** order) for bars in gudhi_diagrams(each, max_dim)] for each in (x, y)]
    found = total_persistence_loss(x, y, order=order, max_dim=max_dim)
    assert float(found) == pytest.approx(np.abs(np.subtract(*totals)).sum(), abs=1e-7 * (1 + np.max(totals)))


@given(clouds(3), clouds(2), st.sampled_from([0.1, 2.0, 1e4]), DEGREES)
def test_multiscale_kernel_loss_is_the_formula_on_gudhis_diagrams(x, y, sigma, max_dim):
    expected = sum(
        np.exp(-np.sum((p - q) ** 2) / (8 * sigma)) - np.exp(-np.sum((p - q[::-1]) ** 2) / (8 * sigma))
        for first, second in zip(gudhi_diagrams(x, max_dim), gudhi_diagrams(y, max_dim), strict=True)
        for p in first
        for q in second
    )
    found = multiscale_kernel_loss(x, y, sigma=sigma, max_dim=max_dim) * 8 * np.pi * sigma
    assert float(found) == pytest.approx(expected, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("max_dim", [0, 1])
@pytest.mark.parametrize(
    "options", [{"kind": "tp"}, {"kind": "tp", "order": 0.5}, {"kind": "mk", "sigma": 0.05}]
)
def test_gradients_in_both_clouds_match_finite_differences(options, max_dim):
    x, y = random_cloud(18).requires_grad_(), random_cloud(15, seed=2).requires_grad_()
    assert all(len(gudhi_diagrams(cloud.detach(), 1)[1]) for cloud in (x, y))
    assert torch.autograd.gradcheck(lambda *pair: loss_of(Loss(max_dim=max_dim, **options), *pair), (x, y))


@pytest.mark.parametrize("loss", [Loss("tp", order=0.5, max_dim=1), Loss("mk", sigma=1.0, max_dim=1)])
@pytest.mark.parametrize("count", [1, 10])
def test_repeated_and_single_points_have_finite_gradients(loss, count):
    for x in (random_cloud(count), random_cloud(count).repeat(2, 1)):
        loss_of(loss, x.requires_grad_(), random_cloud(5, seed=1)).backward()
        assert x.grad.isfinite().all()


def test_the_loss_trains_a_network_under_autocast():
    torch.manual_seed(0)
    layer, inputs, target = (
        torch.nn.Linear(3, 3),
        random_cloud(30).float(),
        3 * random_cloud(30, seed=1).float(),
    )
    optimiser, values = torch.optim.Adam(layer.parameters(), lr=0.05), []
    for _ in range(60):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = total_persistence_loss(layer(inputs), target, max_dim=1)
        loss.backward()
        optimiser.step()
        values.append(loss.item())
    assert min(values) < values[0] / 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("loss", [Loss("tp", max_dim=1), Loss("mk", sigma=0.1, max_dim=1)])
def test_cuda_agrees_with_the_processor(loss):
    found = []
    for x in (random_cloud(80).cuda().requires_grad_(), random_cloud(80).requires_grad_()):
        value = loss_of(loss, x, random_cloud(20, seed=1))
        assert value.device == x.device
        found.append((value.cpu(), torch.autograd.grad(value, x)[0].cpu()))
    torch.testing.assert_close(*found)


def gradient_at(loss, queries, holdout, texts):
    queries = queries.clone().requires_grad_()
    return torch.autograd.grad(loss_of(loss, torch.cat([queries, holdout]), texts), queries)[0]


@settings(max_examples=30)
@given(st.integers(0, 1_000), st.sampled_from([Loss("tp"), Loss("tp", order=2.0), Loss("mk", sigma=0.2)]))
def test_exact_features_are_the_gradient_of_one_filtration_each(seed, loss):
    # With as many texts as points, the sign of the TP loss falls both ways.
    queries, holdout, texts = random_cloud(6 + 12 + 13, seed=seed).split([6, 12, 13])
    expected = torch.cat([gradient_at(loss, query[None], holdout, texts) for query in queries])
    torch.testing.assert_close(TopologicalFeatures(holdout, texts, loss).exact(queries), expected)


@pytest.mark.parametrize("loss", [Loss("tp", max_dim=1), Loss("mk", sigma=0.2, max_dim=1)])
def test_pooled_features_are_blind_to_the_order_of_the_queries(loss):
    queries, holdout, texts = random_cloud(70).split([10, 30, 30])
    with torch.inference_mode():
        found = TopologicalFeatures(holdout, texts, loss).together(queries.flip(0)).flip(0)
    torch.testing.assert_close(found, gradient_at(loss, queries, holdout, texts))


def test_the_default_sigma_is_an_eighth_of_the_median_squared_death():
    line = np.cumsum([0.0, 1, 2, 7, 0])[:, None]
    assert TopologicalFeatures(line, line, Loss("mk")).sigma == 4 / 8


@pytest.mark.parametrize(
    "options", [{"order": 0}, {"kind": "mk", "sigma": -1}, {"kind": "mk", "sigma": np.nan}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ToposentryError, match="positive"):
        Loss(**options)
