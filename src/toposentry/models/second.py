"""Shows a second model the same part of an image that the guarded model sees, at its own resolution.

If each model cropped in its own way, a picture could hold one subject for the guarded model and another for
the second. The second model's own resize mode and crop are therefore not used.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from toposentry.errors import ToposentryError, first_line
from toposentry.images.convert import stack_images
from toposentry.models.model import Features, Model
from toposentry.models.preprocess import Preprocess


class SecondModelError(ToposentryError):
    """The second model failed on an image. The message may reveal that model, so no sender may see it."""


def detail_preprocess(guarded: Preprocess, second: Preprocess) -> Preprocess | None:
    """Return the guarded model's crop at the second model's resolution, or None if that adds no detail."""
    scale = max(1, min(own / other for own, other in zip(second.size, guarded.size, strict=True)))
    if scale == 1 and second.channels <= guarded.channels:
        return None
    height, width = (round(side * scale) for side in guarded.size)
    geometry = replace(second, resize_mode=guarded.resize_mode, crop_fraction=guarded.crop_fraction)
    return replace(geometry, size=(height, width))


def second_features(second: Model, crops: Sequence[Tensor]) -> Features:
    """Run the second model on (C, H, W) images that are already cropped. They are stretched to its size."""
    stretch = replace(second.preprocess, resize_mode="squash", crop_fraction=1.0)
    try:
        return second.embed_views(stack_images([stretch.resize(crop) for crop in crops]))
    except Exception as error:  # The user's model may raise anything.
        raise SecondModelError(f"the second model failed ({first_line(error)})") from error
