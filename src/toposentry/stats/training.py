"""Gradient ascent on the few parameters of a two-sample test."""

from collections.abc import Callable

import torch
from torch import Tensor

Parameters = dict[str, Tensor]
STEPS = 100


@torch.enable_grad()
def maximise(objective: Callable[[Parameters], Tensor], start: Parameters, *, rate: float) -> Parameters:
    """Maximise `objective` with Adam at the learning `rate`, from `start`, and return the last parameters."""
    parameters = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimiser = torch.optim.Adam(parameters.values(), lr=rate, maximize=True, fused=True)
    for _ in range(STEPS):
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=False):
            value = objective(parameters)
        value.backward()
        optimiser.step()
    return {name: value.detach() for name, value in parameters.items()}
