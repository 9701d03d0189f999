"""Makes one image of each kind of attack for the demo.

A patch and a universal perturbation take minutes to train, so the package holds one of each, which
`benchmarks/demo_attacks.py` trained on other crops of the demo's photographs.
"""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files

import numpy as np
from safetensors.numpy import load

from toposentry.arrays import Array, strip_prefix
from toposentry.attacks.kinds import AttackRun, TrainedAttack
from toposentry.attacks.preparing import prepare
from toposentry.attacks.registry import find_attack
from toposentry.attacks.run import AttackedImage, attack_stream, own_inputs
from toposentry.attacks.settings import AttackSettings
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.models.loaders.second_models import IMAGENET_DEFAULT

EPS = "16/255"
TRAINED, TRAINED_FILE = ("patch", "universal"), "trained.safetensors"
# Each kind of attack has its number of steps, and the number of images that it may try.
_KINDS = {"words": (10, 4), "patch": (1, 10), "universal": (1, 20), "transfer": (20, 3), "rescaling": (4, 1)}


def one_of_each(model: Model, images: Array) -> Iterator[tuple[str, AttackedImage | None]]:
    """Yield each kind's name with its first success on `images`, or with None if every try failed."""
    trained = load(files("toposentry.demo").joinpath(TRAINED_FILE).read_bytes())
    for number, (name, (steps, tries)) in enumerate(_KINDS.items()):
        settings = AttackSettings.parse(name, EPS, steps, at_input_size=False, seed=0)
        if name in TRAINED and isinstance(attack := find_attack(name), TrainedAttack):
            learnt = {key: values.astype(np.float32) for key, values in strip_prefix(name, trained).items()}
            run: AttackRun = partial(attack.apply, learnt)
        else:
            run = prepare(model, settings, own_inputs(model, images), [IMAGENET_DEFAULT])
        streams = (ImageStream(image) for image in images[3 * number :][:tries])
        results = (
            one for stream in streams for one in attack_stream(model, stream, settings, run, progress=False)
        )
        yield name, next((result for result in results if result.success), None)
