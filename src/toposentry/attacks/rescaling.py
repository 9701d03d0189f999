"""A rescaling attack, which hides one picture in a larger one (Xiao et al., 2019).

A resize without antialiasing, such as OpenCV's default, reads only a few of a large image's pixels. The
attack sets those pixels, so that a person sees one picture and such a service sees another.
"""

from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from toposentry.arrays import Arrays
from toposentry.attacks.kinds import TrainedAttack
from toposentry.attacks.pasting import uniform
from toposentry.attacks.task import AttackTask
from toposentry.images.convert import from_pil, to_pil
from toposentry.models.preprocess import Preprocess

# Each side of the attacked image is between these multiples of the side that the model scales it to.
_ENLARGEMENTS = (3.0, 5.0)
_PICTURES = 16


@dataclass(frozen=True)
class RescalingAttack(TrainedAttack):
    """Enlarges each image, and hides in it one of the attacker's own pictures that gets another answer.

    Attributes:
        kernel: The service's resize, as a `mode` of PyTorch's `interpolate`.
    """

    kernel: str
    default_steps: int = 4
    has_budget = False
    learns_from_all = True

    @staticmethod
    def train(task: AttackTask, protect: tuple[int, ...]) -> Arrays:
        with torch.no_grad():
            names = task.model.rule.names(task.model(torch.stack(list(task.originals))).logits)
        # One picture of each prediction comes first, as the images may be sorted by class.
        rows = sorted(range(len(names)), key=lambda row: names.index(names[row]) != row)[:_PICTURES]
        return {"pictures": torch.stack([task.originals[row] for row in rows]).numpy()}

    @torch.no_grad()
    def apply(self, learnt: Arrays, task: AttackTask) -> list[Tensor]:
        model, attacked, pictures = task.model, list(task.originals), torch.from_numpy(learnt["pictures"])
        answers, preprocess = model(pictures), model.preprocess
        for row, original in enumerate(task.originals):
            if not len(others := pictures[task.goal[[row] * len(pictures)].is_reached(answers).cpu()]):
                continue
            factor, sides = uniform(task.generator, *_ENLARGEMENTS), preprocess.geometry(*original.shape[1:])
            cover = bicubic(original, round(factor * sides.rows), round(factor * sides.columns))
            rows, columns, top, left = preprocess.geometry(*cover.shape[1:])
            picture = bicubic(cover, rows, columns)
            hidden = others[int(uniform(task.generator) * len(others))]
            picture[:, top : top + hidden.shape[1], left : left + hidden.shape[2]] = hidden
            attacked[row] = hide(cover, picture, self.kernel, task.steps)
        return attacked

    def served(self, preprocess: Preprocess, image: Tensor, original: Tensor) -> Tensor:
        if torch.equal(image, original):
            return preprocess.resize(image)
        rows, columns, top, left = preprocess.geometry(*image.shape[1:])
        scaled = interpolate(image[None].float(), (rows, columns), mode=self.kernel)[0].clamp(0, 255).round()
        return preprocess.conform(
            scaled[:, top:, left:][:, : preprocess.size[0], : preprocess.size[1]].byte()
        )


def bicubic(pixels: Tensor, height: int, width: int) -> Tensor:
    """Resize uint8 (C, H, W) `pixels` with antialiasing."""
    return from_pil(to_pil(pixels).resize((width, height), Image.Resampling.BICUBIC))


def hide(cover: Tensor, picture: Tensor, kernel: str, steps: int) -> Tensor:
    """Return the uint8 image nearest to `cover` that `kernel` resizes to `picture`.

    Clipping to the range of pixels undoes a part of each correction, so it is made `steps` times.
    """
    pairs = zip(cover.shape[1:], picture.shape[1:], strict=True)
    down, across = (
        interpolate(torch.eye(old)[None, None], (new, old), mode=kernel)[0, 0] for old, new in pairs
    )
    up, back, image = torch.linalg.pinv(down), torch.linalg.pinv(across).T, cover.float()
    for _ in range(steps):
        image = (image + up @ (picture - down @ image @ across.T) @ back).clamp(0, 255)
    return image.round().byte()
