"""A typographic attack: another class's name, written on the image (Goh et al., 2021).

It fools models that learnt to read, such as CLIP. It has succeeded only if the model gives the written class.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from toposentry.attacks.kinds import DirectAttack
from toposentry.attacks.pasting import BLACK, CLEAR, FONTS, WHITE, Overlay, choice, lettering, paste, uniform
from toposentry.attacks.task import AttackTask, features_of
from toposentry.errors import ToposentryError

_YELLOW, _RED = (255, 230, 0, 255), (220, 0, 0, 255)
# Each style has the colours of the letters, of the paper and of the letters' outline.
_STYLES = (BLACK, WHITE, CLEAR), (_RED, _YELLOW, CLEAR), (WHITE, CLEAR, BLACK), (_YELLOW, CLEAR, BLACK)
# A line of text is between these fractions of the image high, unless it would then be too wide.
_HEIGHTS = (0.09, 0.16)
_MAX_CHARACTERS = 60


def written(text: str, generator: torch.Generator) -> Overlay:
    """Return `text` in a random font and style, with a random area and place to `paste` it."""
    line = lettering(text[:_MAX_CHARACTERS], choice(generator, FONTS), *choice(generator, _STYLES))
    area = uniform(generator, *_HEIGHTS) ** 2 * line.shape[2] / line.shape[1]
    return line, area, (uniform(generator), uniform(generator))


@dataclass(frozen=True)
class WordsAttack(DirectAttack):
    """Tries a random class, font, style and place at each step, until the model gives the written class.

    Attributes:
        opacities: The opacities to try at each step, faintest first.
    """

    opacities: tuple[float, ...] = (1.0,)
    default_steps: int = 10
    has_budget = False

    @torch.no_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        if not any(map(str.isalpha, "".join(task.model.labels))):
            raise ToposentryError("this attack writes a class's name, and the model has none; give --labels")
        return [next(self._successes(task, row), image) for row, image in enumerate(task.originals)]

    def _successes(self, task: AttackTask, row: int) -> Iterator[Tensor]:
        model, goal = task.model, task.goal[[row]]
        is_shown = goal.start[0] > 0 if goal.task == "multi-label" else goal.own[0]
        others = (~is_shown).nonzero().flatten().tolist()
        for _ in range(task.steps if others else 0):
            index = choice(task.generator, others)
            name = model.labels[index]
            line, area, place = written(name, task.generator)
            faded = (torch.cat([line[:3], opacity * line[3:]]) for opacity in self.opacities)
            tried = [paste(task.originals[row], one, area, place, model.preprocess) for one in faded]
            features = features_of(model, tried)
            is_read = features.logits[:, index] >= 0
            if goal.task != "multi-label":
                is_read = goal.groups[features.logits.argmax(dim=1)] == goal.groups[index]
            yield from compress(
                tried, (is_read & task.goal[[row] * len(tried)].is_reached(features)).tolist()
            )
