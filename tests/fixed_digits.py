"""The demo's digit classifier, with saved weights.

Training gives other weights on each kind of processor, and a test's margins would vary with them.
`python tests/fixed_digits.py` trains it and saves the weights again.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from toposentry.demo.digits import trained_model, untrained_network

WEIGHTS = Path(__file__).with_suffix(".safetensors")


def network():
    with torch.device("meta"):
        layers = untrained_network()
    layers.load_state_dict(load_file(WEIGHTS), assign=True)
    return layers


if __name__ == "__main__":
    save_file(trained_model().network.state_dict(), WEIGHTS)
