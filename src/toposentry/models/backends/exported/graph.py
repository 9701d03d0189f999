"""What ONNX graphs and `torch.export` programs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal, Self

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models.backends.batching import Runner
from toposentry.models.preprocess import Preprocess

# A role says what an operator does, as far as that matters for finding layers. `product` is a matrix product,
# `convert` changes only the number format, and `shape` gives a result that holds nothing of the picture.
Role = Literal[
    "convolution",
    "product",
    "batch_norm",
    "layer_norm",
    "attention",
    "activation",
    "add",
    "multiply",
    "convert",
    "shape",
    "other",
]


@dataclass(frozen=True)
class Step:
    """One operator of a graph, with the names of the values that it reads and writes."""

    role: Role
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class InputFormat:
    """The image input that a graph declares. None stands for an axis of any length.

    Attributes:
        name: The input's name.
        dtype: Its dtype. With uint8 the graph takes pixels from 0 to 255.
        batch_size: The number of images in one call.
        channels: The number of channels.
        size: The height and the width.
        is_channels_last: Whether the axes are (N, H, W, C), and not (N, C, H, W).
    """

    name: str
    dtype: torch.dtype
    batch_size: int | None
    channels: int | None
    size: tuple[int | None, int | None]
    is_channels_last: bool

    @classmethod
    def read(cls, name: str, dtype: torch.dtype | None, shape: list[int | None]) -> Self:
        """Work out the order of the axes from the declared `shape`, and refuse an input that is no image."""
        if dtype is None or not (dtype.is_floating_point or dtype == torch.uint8):
            raise ToposentryError(
                f"the model's input {name!r} is neither float nor uint8; export it with such an input"
            )
        if len(shape) != 4 or not (shape[1] in (1, 3, None) or shape[3] in (1, 3)):
            raise ToposentryError(
                f"the model's input {name!r} has the shape {tuple(shape)}; export it for (N, C, H, W) or "
                "(N, H, W, C) with 1 or 3 channels, or wrap a function that reshapes the images"
            )
        if shape[1] not in (1, 3) and shape[3] in (1, 3):
            return cls(name, dtype, shape[0], shape[3], (shape[1], shape[2]), is_channels_last=True)
        return cls(name, dtype, shape[0], shape[1], (shape[2], shape[3]), is_channels_last=False)

    def check(self, preprocess: Preprocess) -> None:
        """Raise an error unless `preprocess` gives images that the graph takes."""
        if any(own not in (None, side) for own, side in zip(self.size, preprocess.size, strict=True)):
            raise ToposentryError(
                f"the model takes images of size {self.size}, not {preprocess.size}; give that size"
            )
        if self.channels not in (None, preprocess.channels):
            raise ToposentryError(
                f"the model takes {self.channels} channel(s); give mean and std one value per channel"
            )
        if self.dtype == torch.uint8 and (set(preprocess.mean), set(preprocess.std)) != ({0}, {1}):
            raise ToposentryError(
                "the model takes uint8 pixels, which it must normalise itself; leave mean and std out"
            )

    def convert(self, inputs: Tensor) -> Tensor:
        """Return normalised (N, C, H, W) `inputs` in the graph's dtype and order of axes."""
        if self.dtype == torch.uint8:
            inputs = (inputs * 255).round().clamp(0, 255)
        return (inputs.permute(0, 2, 3, 1) if self.is_channels_last else inputs).to(self.dtype).contiguous()


class Graph(ABC):
    """An exported model, as a list of operators on named values.

    Attributes:
        input: The image input.
        outputs: The names of the output values, by the key under which the model returns each.
        steps: The operators, in the order that they run.
        aliases: Other names under which a user may know a value, such as that of its node or its module.
        digest: The SHA-256 of the weights.
        device: The device that the graph runs on.
        has_gradients: Whether gradients flow through the graph.
        is_float16: Whether it computes in float16, even if it returns float32.
    """

    input: InputFormat
    outputs: dict[str, str]
    steps: list[Step]
    aliases: dict[str, str]
    digest: str
    device = torch.device("cpu")
    has_gradients = False
    is_float16 = False

    @abstractmethod
    def runner(self, names: Collection[str], *, is_trial: bool = False) -> Runner:
        """Return a function from normalised (N, C, H, W) images to the values with the given `names`.

        A trial runs only a few times, so it should be quick to set up.
        """

    def find_value(self, name: str) -> str:
        """Return the value that the user means by `name`, or raise an error that suggests similar names."""
        known = self.aliases | {value: value for step in self.steps for value in step.outputs}
        if (value := (known | {self.input.name: self.input.name} | self.outputs).get(name)) is None:
            close = ", ".join(get_close_matches(name, known, n=5, cutoff=0))
            raise ToposentryError(f"the model has no layer '{name}'; the closest names are {close}")
        return value
