import json

import gudhi
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from safetensors.torch import save_file
from torch import nn

RESNET = "timm/resnet18.a1_in1k"
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def gudhi_deaths(points):
    """Degree-0 deaths by gudhi, with the zero-length bars."""
    tree = gudhi.RipsComplex(points=np.asarray(points, dtype=float)).create_simplex_tree(max_dimension=1)
    tree.compute_persistence(min_persistence=-1, persistence_dim_max=True)
    deaths = tree.persistence_intervals_in_dimension(0)[:, 1]
    return np.sort(deaths[np.isfinite(deaths)])


def gudhi_diagrams(points, max_dim):
    """The finite bars of positive length in each degree, from the whole complex and not from Ripser."""
    tree = gudhi.RipsComplex(points=np.asarray(points, dtype=float)).create_simplex_tree(max_dim + 1)
    tree.compute_persistence(homology_coeff_field=2, min_persistence=1e-9)
    diagrams = (
        tree.persistence_intervals_in_dimension(degree).reshape(-1, 2) for degree in range(max_dim + 1)
    )
    return [bars[np.isfinite(bars[:, 1])] for bars in diagrams]


def in_order(bars):
    return np.reshape(sorted(np.asarray(bars).tolist()), (-1, 2))


def gudhi_graph_diagram(edges, weights):
    tree = gudhi.SimplexTree()
    for (first, second), weight in zip(np.asarray(edges).tolist(), np.asarray(weights).tolist(), strict=True):
        if weight:
            tree.insert(list({first, second}), -abs(weight))
    tree.compute_persistence(persistence_dim_max=True)
    return in_order(tree.persistence_intervals_in_dimension(0))


def clouds(columns, most=25):
    """Clouds of one point or more. Those on the small grid are full of duplicates and ties."""
    shape = st.tuples(st.integers(1, most), st.just(columns))
    grid, anywhere = st.integers(-2, 2).map(float), st.integers(-(10**6), 10**6).map(lambda n: n / 997)
    return st.one_of(*(arrays(float, shape, elements=kind, fill=st.nothing()) for kind in (grid, anywhere)))


def noise_images(count, height=16, width=16, channels=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, height, width, channels), dtype=np.uint8)


def bursts(images, length):
    """Each image several times in a row, under faint noise."""
    repeated = np.repeat(images, length, axis=0).astype(int)
    return (repeated + np.random.default_rng(0).integers(-1, 2, repeated.shape)).clip(0, 255).astype(np.uint8)


def save_images(folder, images, prefix=""):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{prefix}{row:03}.png" for row in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image.squeeze()).save(path)
    return paths


def tiny_network(seed=0, activation=nn.ReLU):
    """An untrained colour classifier with four classes, left in training mode."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            activation(),
            nn.Conv2d(8, 12, 3),
            activation(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(12, 4),
        )


def save_small_clip(folder):
    """A random CLIP for inputs of 70 pixels. A folder with a Hub name replaces that model."""
    import open_clip

    config = {
        "embed_dim": 32,
        "vision_cfg": {"image_size": 70, "layers": 3, "width": 64, "patch_size": 10},
        "text_cfg": {"width": 32, "heads": 2, "layers": 1},
    }
    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")


def outputs_of(model, images):
    return torch.cat([model(torch.from_numpy(image).permute(2, 0, 1)[None]).outputs for image in images])


def assert_outputs_survive_saving(checkpoint, task, images, expected, folder):
    """The checkpoint gives the `expected` outputs when it is loaded, and when a saved sentry loads it."""
    from toposentry import Sentry, load_model

    model = load_model(checkpoint, device="cpu", precision="float32")
    Sentry(model, "nearest-neighbour").fit(noise_images(100)).save(folder / "a.sentry")
    for one in (model, Sentry.load(folder / "a.sentry", device="cpu").model):
        assert one.recipe.task == task
        torch.testing.assert_close(outputs_of(one, images), expected, atol=1e-3, rtol=1e-4)


def other_network():
    return tiny_network(seed=1)
