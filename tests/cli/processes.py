"""For the tests that run the command in a process of its own."""

import os
from pathlib import Path


def child_environment():
    """The environment in which that process can import the tests' models."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
