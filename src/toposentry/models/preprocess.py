"""From an image of any size to the pixels that a model sees."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from toposentry.errors import ToposentryError
from toposentry.images.convert import from_pil, to_pil

Interpolation = Literal["bilinear", "bicubic"]
ResizeMode = Literal["crop", "squash"]
_MAX_SIDE = 4096
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """`size` is (height, width). `mean` and `std` have one entry a channel, for pixels in [0, 1].

    An image is scaled to `size / crop_fraction`, keeping its shape (`crop`) or not (`squash`), and its centre
    is cut out. An image that already has the model's size is taken as it is. A cut that cannot be
    centred exactly is placed as torchvision does, or with `floors_offset` as transformers does.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: Interpolation = "bilinear"
    resize_mode: ResizeMode = "crop"
    crop_fraction: float = 1.0
    floors_offset: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 2 or not all(4 <= side <= _MAX_SIDE for side in self.size):
            raise ToposentryError(f"size is {self.size}; give one side or two, from 4 to {_MAX_SIDE}")
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ToposentryError("mean and std need one value a channel; give 1 or 3 of each")
        if not all(0 <= mean <= 1 for mean in self.mean) or not all(0 < std <= 1 for std in self.std):
            raise ToposentryError(
                f"mean {self.mean} and std {self.std} do not suit pixels in [0, 1]; "
                "divide values on the 0-255 scale by 255, and keep std above 0"
            )
        if self.interpolation not in ("bilinear", "bicubic") or self.resize_mode not in ("crop", "squash"):
            raise ToposentryError(
                f"cannot resize by {self.interpolation!r} and {self.resize_mode!r}; "
                "use 'bilinear' or 'bicubic', and 'crop' or 'squash'"
            )
        if not 0.25 <= self.crop_fraction <= 1:
            raise ToposentryError(f"crop_fraction is {self.crop_fraction}; give a number from 0.25 to 1")

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resize(self, pixels: Tensor) -> Tensor:
        """(C, H, W) or (N, C, H, W) at the model's size and channels, in the same dtype.

        uint8 goes through Pillow. Floats are not rounded, and are differentiable.
        """
        if pixels.ndim == 3:
            return self.resize(pixels[None])[0]
        if pixels.shape[2:] != self.size:
            pixels = self._scale_and_crop(pixels)
        if pixels.shape[1] > self.channels:
            grey = (pixels * torch.tensor(_LUMA, device=pixels.device)[:, None, None]).sum(1, keepdim=True)
            pixels = grey if pixels.is_floating_point() else grey.round().to(torch.uint8)
        return pixels.expand(-1, self.channels, -1, -1)

    def normalise(self, pixels: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1]. In place on one copy, as fresh memory costs more than the sums."""
        floats = pixels.clone() if pixels.is_floating_point() else pixels.float().div_(255)
        mean, std = (floats.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return floats.sub_(mean).div_(std)

    def shrink(self, image: Image.Image) -> Image.Image:
        """An L or RGB image at the model's size.

        Deployed models nearly always resize with Pillow, and an attack can depend on every level.
        """
        if (image.height, image.width) == self.size:
            return image
        rows, columns, top, left = self._geometry(image.height, image.width)
        scaled = image.resize((columns, rows), Image.Resampling[self.interpolation.upper()])
        return scaled.crop((left, top, left + self.size[1], top + self.size[0]))

    def _geometry(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The scaled image's rows and columns, and the top and left of the cut."""
        rows, columns = (math.floor(side / self.crop_fraction) for side in self.size)
        if self.resize_mode == "crop":
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        whole = math.floor if self.floors_offset else round
        return rows, columns, whole((rows - self.size[0]) / 2), whole((columns - self.size[1]) / 2)

    def _scale_and_crop(self, pixels: Tensor) -> Tensor:
        if not pixels.is_floating_point():
            return torch.stack([from_pil(self.shrink(to_pil(image))) for image in pixels])
        rows, columns, top, left = self._geometry(*pixels.shape[2:])
        scaled = interpolate(pixels, (rows, columns), mode=self.interpolation, antialias=True)
        cut = scaled[:, :, top : top + self.size[0], left : left + self.size[1]]
        # Bicubic overshoots. A plain clamp would pass no gradient to black or white pixels.
        return cut.detach().clamp(0, 1) + (cut - cut.detach())
