"""A model that says which processes loaded it, and lets a test catch one of them at work."""

import os
import threading
from pathlib import Path

from helpers import tiny_network


def build():
    with Path("loads").open("a") as loads:
        print(os.getpid(), file=loads)
    passes = []

    def pause(_, inputs):
        passes.append(len(inputs[0]))
        if sum(passes) > 600 and not Path("victim").exists():
            Path("victim").write_text(str(os.getpid()))
            threading.Event().wait(180)  # The test kills this process.

    network = tiny_network()
    network.register_forward_pre_hook(pause)
    return network
