"""From an image of any size to the pixels that a model sees."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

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
    is cut out. `library` decides the rounding of both steps: that of torchvision's transforms on Pillow
    images, which timm and open_clip use, or that of the image processors of transformers.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: Interpolation = "bilinear"
    resize_mode: ResizeMode = "crop"
    crop_fraction: float = 1.0
    library: Literal["torchvision", "transformers"] = "torchvision"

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
        """A (C, H, W) or (N, C, H, W) image as the model's own library prepares it, in the same dtype.

        uint8 gives that library's very levels. Floats are not rounded, and are differentiable.
        """
        if pixels.ndim == 3:
            return self.resize(pixels[None])[0]
        rows, columns, top, left = self._geometry(*pixels.shape[2:])
        if pixels.shape[2:] != (rows, columns):
            pixels = self._scale(pixels, rows, columns)
        return self.conform(pixels[:, :, top : top + self.size[0], left : left + self.size[1]])

    def conform(self, pixels: Tensor) -> Tensor:
        """As `resize`, but pixels that have the input size count as already prepared, and are not cropped."""
        if pixels.shape[-2:] != self.size:
            return self.resize(pixels)
        if pixels.shape[-3] > self.channels:
            grey = (pixels * torch.tensor(_LUMA, device=pixels.device)[:, None, None]).sum(-3, keepdim=True)
            pixels = grey if pixels.is_floating_point() else grey.round().to(torch.uint8)
        return pixels.expand(*pixels.shape[:-3], self.channels, -1, -1)

    def with_margin(self, pixels: Tensor) -> Tensor:
        """Prepared `pixels`, with a black margin that `resize` cuts off again."""
        rows, columns, top, left = self._geometry(*self._scaled_size)
        return pad(pixels, (left, columns - self.size[1] - left, top, rows - self.size[0] - top))

    def normalise(self, pixels: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1]. In place on one copy, as fresh memory costs more than the sums."""
        floats = pixels.clone() if pixels.is_floating_point() else pixels.float().div_(255)
        mean, std = (floats.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return floats.sub_(mean).div_(std)

    def shrink(self, image: Image.Image) -> Image.Image:
        """`resize` for a Pillow image, which keeps its mode. A large image is then never copied."""
        if self.library == "transformers" and image.mode in ("L", "RGB"):
            return to_pil(self.resize(from_pil(image)))
        rows, columns, top, left = self._geometry(image.height, image.width)
        scaled = image.resize((columns, rows), Image.Resampling[self.interpolation.upper()])
        return scaled.crop((left, top, left + self.size[1], top + self.size[0]))

    def probe_images(self) -> Tensor:
        """Return two fixed patterns at the input size, to check that a model runs and has not changed."""
        rows, columns = (torch.linspace(0, 1, side) for side in self.size)
        phases = torch.arange(1, 1 + 2 * self.channels).view(2, -1, 1, 1)
        return 0.5 + 0.5 * torch.sin(3 * phases * rows[:, None] + 11 * columns**2 + phases)

    @property
    def _scaled_size(self) -> tuple[int, int]:
        rows, columns = (math.floor(side / self.crop_fraction) for side in self.size)
        return rows, columns

    def _geometry(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The scaled image's rows and columns, and the top and left of the cut."""
        rows, columns = self._scaled_size
        if self.resize_mode == "crop" and rows == columns:
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        elif self.resize_mode == "crop":
            # For an input that is not square, timm and open_clip round the sides.
            ratio = min(height / rows, width / columns)
            rows, columns = round(height / ratio), round(width / ratio)
        whole = math.floor if self.library == "transformers" else round
        return rows, columns, whole((rows - self.size[0]) / 2), whole((columns - self.size[1]) / 2)

    def _scale(self, pixels: Tensor, rows: int, columns: int) -> Tensor:
        """An attack can depend on every level, so uint8 goes through the library's own resampling."""
        if pixels.is_floating_point():
            scaled = interpolate(pixels, (rows, columns), mode=self.interpolation, antialias=True)
            # Bicubic overshoots. A plain clamp would pass no gradient to black or white pixels.
            return scaled.detach().clamp(0, 1) + (scaled - scaled.detach())
        if self.library == "transformers":
            from torchvision.transforms.v2.functional import InterpolationMode, resize

            levels: Tensor = resize(pixels.cpu(), [rows, columns], InterpolationMode(self.interpolation))
            return levels
        method = Image.Resampling[self.interpolation.upper()]
        return torch.stack([from_pil(to_pil(image).resize((columns, rows), method)) for image in pixels])
