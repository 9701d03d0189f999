"""A pretrained CLIP model, with random crops of the photographs that scikit-image ships."""

from importlib.resources import files

import numpy as np
from PIL import Image

from toposentry.arrays import Array
from toposentry.demo.setup import DemoSetup
from toposentry.models import load_model

MODEL = "timm/vit_base_patch32_clip_224.openai"
_SIDE = 224
_PHOTOGRAPHS = {
    "astronaut.png": "astronaut",
    "brick.png": "brick wall",
    "camera.png": "photographer",
    "chelsea.png": "cat",
    "coffee.png": "cup of coffee",
    "coins.png": "coin",
    "grass.png": "lawn",
    "gravel.png": "pile of gravel",
    "hubble_deep_field.jpg": "galaxy",
    "ihc.png": "tissue sample",
    "moon.png": "moon crater",
    "motorcycle_left.png": "motorcycle",
    "retina.jpg": "retina",
    "rocket.jpg": "rocket",
}


def photograph_setup(count: int) -> DemoSetup:
    """Return CLIP as a zero-shot classifier of the photographs' subjects, with `count` crops."""
    return DemoSetup(load_model(MODEL, labels=_PHOTOGRAPHS.values()), *random_crops(count), eps="4/255")


def random_crops(count: int, seed: int = 0) -> tuple[Array, Array]:
    """Return `count` independent square crops, and the index of the photograph that each is from."""
    generator = np.random.default_rng(seed)
    folder = files("skimage") / "data"
    photographs = [Image.open(str(folder / name)).convert("RGB") for name in _PHOTOGRAPHS]
    labels = generator.integers(len(photographs), size=count)
    crops = []
    for photograph in (photographs[label] for label in labels):
        side = min(photograph.size) * generator.uniform(0.55, 0.95)
        left, top = (generator.uniform(0, length - side) for length in photograph.size)
        crops.append(photograph.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side)))
    return np.stack([np.asarray(crop) for crop in crops]), labels
