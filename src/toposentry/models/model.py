"""The wrapper that every model goes through."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from toposentry.errors import ToposentryError
from toposentry.images.convert import to_unit_range
from toposentry.models.layers import (
    evaluating,
    find_stages,
    first_tensor,
    pool,
    pool_hidden,
    summarise,
    watching,
)
from toposentry.models.preprocess import Preprocess
from toposentry.models.recipe import ModelRecipe

# A pass changes a network's mode and hooks for a moment, so passes on one network take turns.
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@dataclass(frozen=True)
class Features:
    """float32 `logits` (n, classes), unit-norm `embedding` (n, d) and pooled `hidden` features (n, h).

    `taps` has an (n, values) tensor for each further layer that was asked for.
    """

    logits: Tensor
    embedding: Tensor
    hidden: Tensor
    taps: tuple[Tensor, ...] = ()


class Model:
    """A network with its preprocessing. Get one from `load_model` or `wrap`.

    A zero-shot model's network returns an image embedding, and its `class_vectors` (classes, d) are the
    prompts' unit embeddings times the logit scale. A classifier's network returns the logits.
    """

    def __init__(self, network: nn.Module, recipe: ModelRecipe, class_vectors: Tensor | None = None) -> None:
        self.network = network
        self.recipe = recipe
        self.class_vectors = class_vectors
        self._lock = _LOCKS.setdefault(network, threading.RLock())

    def __repr__(self) -> str:
        return f"Model({self.recipe.source.name!r}, {len(self.labels)} classes, {self.recipe.precision})"

    @property
    def labels(self) -> tuple[str, ...]:
        return self.recipe.labels

    @property
    def preprocess(self) -> Preprocess:
        return self.recipe.preprocess

    @property
    def device(self) -> torch.device:
        return first_weight(self.network).device

    @property
    def batch_size(self) -> int:
        """Images a pass: enough to fill the matrix units, and on a processor few enough to stay in cache."""
        convolutions = sum(isinstance(layer, nn.Conv2d) for layer in self.network.modules())
        at_224 = 256 if self.device.type != "cpu" else 8 if convolutions > 4 else 32
        return min(512, max(4, at_224 * 224 * 224 // math.prod(self.preprocess.size)))

    def __call__(
        self, pixels: Tensor, taps: Sequence[str] = (), read: Callable[[Tensor], Tensor] = summarise
    ) -> Features:
        """One differentiable pass over (N, C, H, W) pixels of any size, in [0, 1] or uint8.

        `taps` names further layers, of whose activations `read` makes a vector an image.
        """
        if len(pixels) == 1 and self.recipe.source.kind == "code":
            # Users' modules often call a bare `squeeze`, which takes away a batch axis of one.
            pair = self(pixels.expand(2, -1, -1, -1), taps, read)
            tapped = tuple(values[:1] for values in pair.taps)
            return Features(pair.logits[:1], pair.embedding[:1], pair.hidden[:1], tapped)
        weight, layers, inputs = first_weight(self.network), self.recipe.layers, self.inputs(pixels)
        pooled, found = dict[str, Tensor](), dict[str, Tensor]()
        names, is_half = [layers.embedding, layers.hidden], self.recipe.precision == "bfloat16"

        def keep(name: str, activations: Tensor) -> None:
            pooled[name] = (pool if name == layers.embedding else pool_hidden)(activations)

        with (
            self.borrowed(),
            watching(self.network, names, len(inputs), keep),
            watching(
                self.network, list(taps), len(inputs), lambda name, got: found.update({name: read(got)})
            ),
            torch.autocast(weight.device.type, torch.bfloat16, enabled=is_half),
        ):
            output = self.network(inputs)
        for name in (*(set(names) - pooled.keys()), *(set(taps) - found.keys())):
            raise ToposentryError(f"layer '{name}' gave no tensor with a row an image; name another")
        with torch.autocast(weight.device.type, enabled=False):
            embedding = normalize(pooled[layers.embedding], dim=1)
            if self.class_vectors is None:
                logits = as_logits(output, probabilities=self.recipe.probabilities)
            else:
                logits = embedding @ self.class_vectors.to(weight.device).T + self.recipe.logit_bias
        return Features(logits, embedding, pooled[layers.hidden], tuple(found[name] for name in taps))

    def inputs(self, pixels: Tensor) -> Tensor:
        """What the network receives for `pixels`."""
        weight = first_weight(self.network)
        pixels = to_unit_range(self.preprocess.resize(pixels).to(weight.device))
        # Plain layout, because users' modules call `view` on their activations.
        return self.preprocess.normalise(pixels).to(weight.dtype).contiguous()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The network in evaluation mode, and this thread's alone."""
        with self._lock, evaluating(self.network):
            yield

    def stages(self) -> tuple[str, ...]:
        """A few layers from the network's start to its end, to give as `taps`."""
        with self.borrowed():
            return find_stages(self.network, self.inputs(probe_images(self.preprocess)))

    def weights_digest(self) -> str:
        """SHA-256 of the network's tensors, in order."""
        digest = hashlib.sha256()
        for value in self.network.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ToposentryError(
            f"cannot use a {type(model).__name__} as the model; use load_model(name), "
            "or wrap(module, size=..., mean=..., std=...)"
        )


def first_weight(network: nn.Module) -> Tensor:
    """A tensor with the network's device and dtype."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))


def as_logits(output: Any, *, probabilities: bool = False) -> Tensor:
    """A classifier's output as (n, classes) logits. A single output becomes the second of two classes."""
    scores = first_tensor(output)
    if scores is None or scores.ndim == 0 or scores.shape[2:].numel() != 1:
        found = type(output).__name__ if scores is None else f"shape {tuple(scores.shape)}"
        raise ToposentryError(f"the model returned {found}; give a classifier that returns (n, classes)")
    scores = scores.float().reshape(len(scores), -1)
    if probabilities:
        scores = torch.cat([1 - scores, scores], dim=1) if scores.shape[1] == 1 else scores
        return (scores + 1e-30).log()
    return torch.cat([torch.zeros_like(scores), scores], dim=1) if scores.shape[1] == 1 else scores


def probe_images(preprocess: Preprocess) -> Tensor:
    """Two fixed patterns at the model's size, for checking that a model runs and is the same as before."""
    rows, columns = (torch.linspace(0, 1, side) for side in preprocess.size)
    phases = torch.arange(1, 1 + 2 * preprocess.channels).view(2, -1, 1, 1)
    return 0.5 + 0.5 * torch.sin(3 * phases * rows[:, None] + 11 * columns**2 + phases)
