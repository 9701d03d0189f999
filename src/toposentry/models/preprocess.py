"""Resizing, cropping and normalising an image of any size into a model's input."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from toposentry.errors import ToposentryError
from toposentry.images.aliasing import Geometry
from toposentry.images.convert import from_pil, to_pil

Interpolation = Literal["bilinear", "bicubic"]
ResizeMode = Literal["crop", "squash"]
_MAX_SIDE = 4096
# These are the weights of red, green and blue in a grey level.
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """The steps that turn an image into a model's input.

    An image is scaled to `size / crop_fraction`, its centre is cropped to `size`, and it is normalised.

    Attributes:
        size: The input's height and width.
        mean: The mean of each channel, for pixels in [0, 1].
        std: The standard deviation of each channel, for pixels in [0, 1].
        interpolation: The filter that scales the image.
        resize_mode: `crop` keeps the aspect ratio while scaling, and `squash` does not.
        crop_fraction: The fraction of each scaled side that the centre crop keeps.
        library: Whose rounding the scaling and the crop follow. `torchvision` means its transforms on Pillow
            images, which timm and open_clip use. `transformers` means that library's image processors.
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
        """The number of channels in the model's input, 1 or 3."""
        return len(self.mean)

    def resize(self, pixels: Tensor) -> Tensor:
        """Scale and crop (C, H, W) or (N, C, H, W) `pixels` as the model's own library does.

        The dtype is kept. uint8 pixels get exactly the library's values. Floats are not rounded, and the
        result is differentiable.
        """
        if pixels.ndim == 3:
            return self.resize(pixels[None])[0]
        rows, columns, top, left = self.geometry(*pixels.shape[2:])
        if pixels.shape[2:] != (rows, columns):
            pixels = self._scale(pixels, rows, columns)
        return self.conform(pixels[:, :, top : top + self.size[0], left : left + self.size[1]])

    def conform(self, pixels: Tensor) -> Tensor:
        """Give `pixels` the model's input size and number of channels.

        Unlike `resize`, this does not scale or crop pixels that already have the input size.
        """
        if pixels.shape[-2:] != self.size:
            return self.resize(pixels)
        if pixels.shape[-3] > self.channels:
            grey = (pixels * torch.tensor(_LUMA, device=pixels.device)[:, None, None]).sum(-3, keepdim=True)
            pixels = grey if pixels.is_floating_point() else grey.round().to(torch.uint8)
        return pixels.expand(*pixels.shape[:-3], self.channels, -1, -1)

    def with_margin(self, pixels: Tensor) -> Tensor:
        """Pad input-sized `pixels` with a black margin, so that `resize` crops off only that margin."""
        rows, columns, top, left = self.geometry(*self._scaled_size)
        return pad(pixels, (left, columns - self.size[1] - left, top, rows - self.size[0] - top))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Return a normalised float copy of `pixels`, which are uint8 or floats in [0, 1].

        The steps work in place on one copy, because allocating memory costs more than the arithmetic.
        """
        floats = pixels.clone() if pixels.is_floating_point() else pixels.float().div_(255)
        mean, std = (floats.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return floats.sub_(mean).div_(std)

    def shrink(self, image: Image.Image) -> Image.Image:
        """Scale and crop a Pillow image as `resize` does, and keep its mode.

        This avoids copying a large image into a tensor, unless the library is transformers.
        """
        if self.library == "transformers" and image.mode in ("L", "RGB"):
            return to_pil(self.resize(from_pil(image)))
        rows, columns, top, left = self.geometry(image.height, image.width)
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

    def geometry(self, height: int, width: int) -> Geometry:
        """Return how an image of this size is scaled and cropped."""
        rows, columns = self._scaled_size
        if self.resize_mode == "crop" and rows == columns:
            return self._centred(max(rows, columns * height // width), max(columns, rows * width // height))
        # If the model's input is not square, timm and open_clip round the scaled sides.
        return self._rounded(height, width) if self.resize_mode == "crop" else self._centred(rows, columns)

    def window(self, height: int, width: int) -> tuple[float, float, float, float]:
        """Return the left, top, width and height of the part of an image that the model sees, in pixels."""
        rows, columns, top, left = self.geometry(height, width)
        down, across = height / rows, width / columns
        return left * across, top * down, self.size[1] * across, self.size[0] * down

    def geometries(self, height: int, width: int) -> list[Geometry]:
        """Return `geometry`, and then those of a service that rounds the sides, or that squashes them."""
        squashed = self._centred(*self._scaled_size), self._centred(*self.size)
        rounded = [self._rounded(height, width)] * (self.resize_mode == "crop")
        return list(dict.fromkeys([self.geometry(height, width), *rounded, *squashed]))

    def _rounded(self, height: int, width: int) -> Geometry:
        rows, columns = self._scaled_size
        ratio = min(height / rows, width / columns)
        return self._centred(round(height / ratio), round(width / ratio))

    def _centred(self, rows: int, columns: int) -> Geometry:
        to_int = math.floor if self.library == "transformers" else round
        return Geometry(
            rows, columns, to_int((rows - self.size[0]) / 2), to_int((columns - self.size[1]) / 2)
        )

    def _scale(self, pixels: Tensor, rows: int, columns: int) -> Tensor:
        """Scale a batch to `rows` by `columns` pixels.

        An attack can depend on the exact value of every pixel, so uint8 goes through the library's own
        resampling.
        """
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
