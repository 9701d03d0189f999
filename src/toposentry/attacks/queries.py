"""Attacks that need only the model's scores, and ask for them on many versions of one image.

Each step is one query. A level is 1/255 of the pixel range.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import idctn
from torch import Tensor
from torch.nn.functional import interpolate

from toposentry.attacks.kinds import DirectAttack
from toposentry.attacks.task import MARGIN, AttackTask

# A search yields (N, C, H, W) changes to one image, in levels. It is sent the lead of the image's own answer
# under each of them.
Search = Generator[Tensor, Tensor]
_NES_PAIRS, _NES_NOISE = 10, 2.0
# SimBA's waves have frequencies up to this fraction of the highest, and this fraction of the budget as
# height.
_SIMBA_BAND, _SIMBA_STEP = 0.25, 0.25


@dataclass(frozen=True)
class QueryAttack(DirectAttack):
    """Runs a search on each image until a query fools the model. A failure gives the original back.

    Attributes:
        search: Starts a search from an image's shape, the budget in levels and a random generator.
    """

    search: Callable[[torch.Size, int, torch.Generator], Search]
    default_steps: int = 5_000
    can_spare_black: bool = True

    @torch.no_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        return [self._attacked(task, row) for row in range(len(task.originals))]

    def _attacked(self, task: AttackTask, row: int) -> Tensor:
        original, asked = task.originals[row], 0
        low, high = (bound.cpu() for bound in task.bounds(original))
        preprocess, size = task.model.preprocess, original.shape[1:]
        # The search need not be finer than the model's input, which also bounds its memory on a large image.
        shape = torch.Size([len(original), *map(min, size, preprocess.geometry(*size)[:2], strict=True)])

        def query(change: Tensor) -> Tensor:
            return (original + interpolate(change[None], size)[0]).clamp(low, high).round().byte()

        changes = next(search := self.search(shape, task.levels, task.generator))
        while (asked := asked + len(changes)) <= task.steps:
            features = task.model(torch.stack([preprocess.resize(query(change)) for change in changes]))
            if (leads := task.goal[[row] * len(changes)].lead(features).cpu()).min() < -MARGIN:
                return query(changes[leads.argmin()])
            changes = search.send(leads)
        return original


def nes(shape: torch.Size, levels: int, generator: torch.Generator) -> Search:
    """Take signed steps along a gradient estimated from opposite pairs of noise (Ilyas et al., 2018)."""
    change, velocity = torch.zeros(2, *shape)
    while True:
        noises = max(_NES_NOISE, levels / 8) * torch.randn(_NES_PAIRS, *shape, generator=generator)
        leads = yield change + torch.stack([noises, -noises], dim=1).flatten(0, 1)
        velocity = 0.5 * velocity + torch.tensordot(leads[::2] - leads[1::2], noises, 1)
        change = (change - max(1, levels / 8) * velocity.sign()).clamp(-levels, levels)


def simba(shape: torch.Size, levels: int, generator: torch.Generator) -> Search:
    """Try one cosine wave after another, and keep those that help (Guo et al., 2019)."""
    change = torch.zeros(1, *shape)
    lowest = yield change
    while True:
        weights, limits = np.zeros(shape, np.float32), (shape[0], *(_SIMBA_BAND * side for side in shape[1:]))
        weights[tuple((torch.rand(3, generator=generator) * torch.tensor(limits)).long().tolist())] = 1
        wave = torch.from_numpy(idctn(weights, axes=(1, 2), norm="ortho"))
        step = max(1, _SIMBA_STEP * levels) * wave / wave.abs().max()
        for tried in (change + step, change - step):
            if (lead := (yield tried)) < lowest:
                change, lowest = tried.clamp(-levels, levels), lead
                break
