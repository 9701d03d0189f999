"""Trains the demo's patch and universal perturbation, and saves them in the package.

    python benchmarks/demo_attacks.py

It takes a few minutes. The crops that it trains on are not those that the demo uses.
"""

from importlib.resources import files

import numpy as np
from safetensors.numpy import save_file

from toposentry.arrays import add_prefix
from toposentry.attacks.preparing import train
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings
from toposentry.demo.examples import EPS, TRAINED, TRAINED_FILE
from toposentry.demo.photographs import photograph_setup, random_crops
from toposentry.images.convert import channels_first

STEPS = 150

if __name__ == "__main__":
    model, images, saved = photograph_setup(1).model, channels_first(random_crops(100, seed=1)[0]), {}
    for name in TRAINED:
        settings = AttackSettings.parse(name, EPS, STEPS, at_input_size=False, seed=0)
        learnt = train(find_attack(name), model, settings, images)
        # A pattern is in levels, and so loses little as whole numbers.
        saved |= add_prefix(
            name,
            {
                key: values.round().astype(np.int8) if key == "pattern" else values
                for key, values in learnt.items()
            },
        )
    save_file(saved, str(files("toposentry.demo") / TRAINED_FILE))
