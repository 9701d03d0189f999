"""Running a model that accepts only some batch sizes, or whose images affect one another in a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from toposentry.errors import ToposentryError, first_line
from toposentry.models.backends.protocol import Activations, concatenate

# A runner takes one batch of normalised images, and returns tensors by name.
Runner = Callable[[Tensor], Activations]


@dataclass(frozen=True)
class Batching:
    """How to divide images between the calls of a model.

    Attributes:
        smallest: The fewest images that one call accepts. A smaller batch is filled with copies of an image.
        largest: The most images to give to one call, or None for any number.
    """

    smallest: int = 1
    largest: int | None = None

    @classmethod
    @torch.no_grad()
    def find(cls, runner: Runner, probe: Tensor, fixed: int | None = None) -> Self:
        """Try `runner` on the two `probe` images. `fixed` is the batch size that the model declares, if any.

        Many exports declare a free batch size and yet work only for one image. In others, such as a graph
        with dynamic quantisation, an image's output depends on the rest of its batch. Both get one image per
        call.
        """
        if fixed == 1 or (fixed is None and not _takes_batches(runner, probe)):
            try:
                cls(1, 1).run(runner, probe)
            except Exception as error:
                raise probe_failure(probe, error) from error
            return cls(1, 1)
        size = fixed or 2
        try:
            together = cls(size, size).run(runner, probe)
            # Each image keeps its row, so that rounding is the same as in `together`.
            apart = [cls(size, size).run(runner, image.expand_as(probe)) for image in probe]
        except Exception as error:
            raise probe_failure(probe, error) from error
        is_independent = all(
            torch.allclose(values[row], alone[name][row], rtol=1e-5, atol=0, equal_nan=True)
            for row, alone in enumerate(apart)
            for name, values in together.items()
        )
        smallest = fixed or (1 if _takes_one(runner, probe, together) else 2)
        return cls(smallest, fixed if is_independent else 1)

    def run(self, runner: Runner, inputs: Tensor) -> Activations:
        """Run any number of `inputs`, and return those tensors of the result that have a row per image."""
        parts = []
        for batch in inputs.split(self.largest or len(inputs)):
            size = max(self.smallest, len(batch))
            # The batch is a copy, because a model may write to its input.
            filled = torch.cat([batch, batch[-1:].expand(size - len(batch), -1, -1, -1)])
            parts.append(
                {name: rows[: len(batch)] for name, rows in _with_rows(runner(filled), size).items()}
            )
        return concatenate(parts)


def probe_failure(probe: Tensor, error: Exception) -> ToposentryError:
    """Return the error for a model that raised `error` on the `probe` images."""
    if isinstance(error, ToposentryError):
        return ToposentryError(str(error))
    return ToposentryError(
        f"the model failed on images of shape {tuple(probe.shape[1:])} ({first_line(error)}); "
        "check size, and give mean and std one value per channel"
    )


def _with_rows(found: Activations, size: int) -> Activations:
    """Return copies of the tensors that have `size` rows. A batch of one may have lost its first axis."""
    if size == 1:
        found = {name: values if values.shape[:1] == (1,) else values[None] for name, values in found.items()}
    # An inference engine often reuses its buffers in the next call.
    return {name: values.clone() for name, values in found.items() if values.shape[:1] == (size,)}


def _takes_batches(runner: Runner, probe: Tensor) -> bool:
    """Return whether `runner` gives a row per image for both two and three images."""
    try:
        return all(Batching(size).run(runner, probe) for size in (2, 3))
    except Exception:
        return False


def _takes_one(runner: Runner, probe: Tensor, together: Activations) -> bool:
    """Return whether one image gives tensors of the shapes in `together`. A bare `squeeze` changes them."""
    try:
        alone = runner(probe[:1].clone())
        return all(alone[name].shape == values[:1].shape for name, values in together.items())
    except Exception:
        return False
