"""Takes evidence from fine coloured noise that covers the whole image.

A photograph's colour is smooth in at least some places. A large perturbation leaves it smooth nowhere,
however little the guarded model's own features show of it. Harmless noise does the same, so this evidence can
make an image `altered`, and never `attacked`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.images.convert import to_unit_range
from toposentry.models import Features, Model

# These two directions in RGB are orthogonal to grey and to each other, and have the length 1.
_OPPONENTS = torch.tensor([[1, 0, -1], [-1, 2, -1]]) / torch.tensor([[2], [6]]).sqrt()
# The image is cut into this many blocks along each side, and this fraction of the smoothest blocks counts.
_BLOCKS, _SMOOTH_SHARE = 7, 0.1
# Larger variances count no more than this one, in squared levels. A palette's dithering is far above it.
_MAX_VARIANCE = 40.0
_MIN_SIDE = 16


class ColourNoise(Evidence):
    """Measures the variance of the finest colour detail in the image's smoothest parts, on a log scale."""

    name = "colour_noise"
    stage = "first"
    altered_reason = "noisy"
    # JPEG files have almost no fine colour detail, and a sharper original must not stand out among them.
    min_spread = 0.4

    def suits(self, model: Model) -> bool:
        return model.preprocess.channels == 3 and min(model.preprocess.size) >= _MIN_SIDE

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        colours = torch.einsum("oc,nchw->nohw", 255 * _OPPONENTS, to_unit_range(pixels).cpu())
        fine, coarse = (_diagonal_variances(one).log1p() for one in (colours, 2 * avg_pool2d(colours, 2)))
        return ((fine + coarse) / 2).quantile(_SMOOTH_SHARE, dim=1)

    def score(self, observed: Observations) -> Tensor:
        values = observed.measured[self.name]
        # The gradient passes the limit, so that an attacker can find the way down.
        return values - (values.detach() - math.log1p(_MAX_VARIANCE)).clamp(min=0)


def _diagonal_variances(colours: Tensor) -> Tensor:
    """Return each block's mean squared diagonal Haar coefficient. For white noise, that is its variance."""
    rows, columns = (side // 2 * 2 for side in colours.shape[2:])
    across = colours[:, :, :rows, 0:columns:2] - colours[:, :, :rows, 1:columns:2]
    diagonal = (across[:, :, ::2] - across[:, :, 1::2]) / 2
    return adaptive_avg_pool2d(diagonal.square().mean(dim=1), _BLOCKS).flatten(1)
