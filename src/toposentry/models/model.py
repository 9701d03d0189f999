"""The wrapper that every model goes through."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from toposentry.errors import ToposentryError
from toposentry.models.hardware import without_tf32
from toposentry.models.layers import (
    Layout,
    evaluating,
    find_stages,
    pool,
    pool_hidden,
    summarise,
    watching,
)
from toposentry.models.operators import Arithmetic, FastOperators
from toposentry.models.outputs import as_logits
from toposentry.models.preprocess import Preprocess
from toposentry.models.probing import find_layouts
from toposentry.models.recipe import ModelRecipe
from toposentry.models.sharing import shared_by, twin
from toposentry.topology.distances import has_onednn
from toposentry.topology.threads import in_parts

# With fewer images a thread, it is faster to share each operation between the threads.
_FEWEST_A_THREAD = 3
# A lead below the first number, or below the second times the largest logit, is a close call in bfloat16.
_CLOSE_CALL = 0.3, 0.012


@dataclass(frozen=True)
class Features:
    """float32 `logits` (n, classes), unit-norm `embedding` (n, d) and pooled `hidden` features (n, h).

    `taps` has an (n, values) tensor for each further layer that was asked for.
    """

    logits: Tensor
    embedding: Tensor
    hidden: Tensor
    taps: tuple[Tensor, ...] = ()

    @classmethod
    def combined(cls, combine: Callable[..., Tensor], *parts: Features) -> Features:
        """Each field as `combine` of that field of all the `parts`."""
        columns = zip(
            *((part.logits, part.embedding, part.hidden, *part.taps) for part in parts), strict=True
        )
        logits, embedding, hidden, *taps = (combine(*column) for column in columns)
        return cls(logits, embedding, hidden, tuple(taps))


@dataclass(frozen=True)
class _Pass:
    arithmetic: Arithmetic
    taps: Sequence[str] = ()
    read: Callable[[Tensor], Tensor] = summarise
    corner: float = 1.0
    reads_hidden: bool = True


class Model:
    """A network with its preprocessing. Get one from `load_model` or `wrap`.

    A zero-shot model's network returns an image embedding, and its `class_vectors` (classes, d) are the
    prompts' unit embeddings times the logit scale. A classifier's network returns the logits.
    """

    def __init__(self, network: nn.Module, recipe: ModelRecipe, class_vectors: Tensor | None = None) -> None:
        self.network = network
        self.recipe = recipe
        self.class_vectors = class_vectors
        self._shared = shared_by(network)
        self._is_convolutional = sum(isinstance(layer, nn.Conv2d) for layer in network.modules()) > 4

    def __getstate__(self) -> dict[str, Any]:
        """For pickling and copying. The twin is free of the hooks of any pass that another thread runs."""
        state = vars(self) | {"network": twin(self.network)}
        del state["_shared"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _shared=shared_by(state["network"]))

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
        at_224 = 256 if self.device.type != "cpu" else 8 if self._is_convolutional else 32
        fitting = min(at_224 * 224 * 224 // math.prod(self.preprocess.size), self._shared.most_images)
        return min(512, max(4, fitting))

    @property
    def scan_size(self) -> int:
        """Images a call without gradients, which may give each thread half a batch of its own."""
        return self.batch_size * max(1, torch.get_num_threads() // 2 if self.has_fast_operators else 1)

    @property
    def has_fast_operators(self) -> bool:
        """For a transformer checkpoint on a processor. A user's own code runs just as it is written."""
        is_known = self.recipe.source.kind != "code" and not self._is_convolutional
        return is_known and self.device.type == "cpu" and has_onednn()

    def __call__(
        self, pixels: Tensor, taps: Sequence[str] = (), read: Callable[[Tensor], Tensor] = summarise
    ) -> Features:
        """One differentiable pass over (N, C, H, W) pixels of any size, in [0, 1] or uint8.

        Pixels that have the input size count as already cropped. Others are resized and cropped.

        `taps` names further layers, of whose activations `read` makes a vector an image. Where bfloat16
        leaves the two best classes too close to call, the logits come from a second pass in the weights' own
        precision.
        """
        features = self._spread(pixels, _Pass(self.recipe.precision, taps, read))
        if self.recipe.precision == "float32" or first_weight(self.network).dtype == torch.bfloat16:
            return features
        if not (rows := close_calls(features.logits.detach())).any():
            return features
        with torch.no_grad():
            exact = self._spread(pixels[rows.to(pixels.device)], _Pass("float32", reads_hidden=False)).logits
        # The values are the exact ones, and any gradient still comes from the first pass.
        settled = features.logits.detach().index_put((rows,), exact)
        if features.logits.requires_grad:
            settled = settled + (features.logits - features.logits.detach()).nan_to_num()
        return replace(features, logits=settled)

    def rough(self, pixels: Tensor, corner: float = 1.0) -> Features:
        """A cheaper pass for an image's views, which may lack `hidden`. In int8 it is a little off.

        A network that `takes_corners` is shown only the patches in that top left share of each side.
        """
        if corner < 1 and not self.takes_corners:
            raise ToposentryError(
                "this module cannot run on a corner of an image, as the fitted one did; "
                "give open_clip's model.visual itself, or the checkpoint's name"
            )
        if not self.recipe.int8_views and not self.takes_corners:
            return self._spread(pixels, _Pass(self.recipe.precision))
        fine = _Pass(self.recipe.precision, corner=corner, reads_hidden=False)
        if not self.recipe.int8_views:
            return self._spread(pixels, fine)
        with torch.no_grad():
            found = self._spread(pixels, replace(fine, arithmetic="int8"))
        if not pixels.requires_grad:
            return found
        smooth = self._spread(pixels, fine)
        return Features.combined(lambda value, other: value + (other - other.detach()), found, smooth)

    @property
    def takes_corners(self) -> bool:
        return self.recipe.source.kind != "code" and hasattr(self.network, "corner")

    def _spread(self, pixels: Tensor, how: _Pass) -> Features:
        """Threads that each take whole images never wait for one another, and stay in their own cache."""
        if torch.is_grad_enabled():
            with self.borrowed():
                self._learn_layouts(how)
                return self._run(pixels, how)
        is_split = self.has_fast_operators and len(pixels) >= _FEWEST_A_THREAD * torch.get_num_threads()
        size = self.batch_size // 2 if is_split else self.batch_size

        @torch.no_grad()
        def run(rows: range) -> list[Features]:
            while True:
                most = min(size, len(rows), self._shared.most_images)
                try:
                    parts = pixels[rows.start : rows.stop].tensor_split(math.ceil(len(rows) / most))
                    return [self._run(part, how) for part in parts]
                except RuntimeError as error:
                    self._halve_passes(most, error)

        with self.borrowed():
            self._learn_layouts(how)
            # Once glibc has freed a block this large, it keeps smaller ones rather than fault them in anew.
            torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
            found = chain(*in_parts(run, len(pixels))) if is_split else run(range(len(pixels)))
            return Features.combined(lambda *parts: torch.cat(parts), *found)

    def _halve_passes(self, images: int, error: RuntimeError) -> None:
        """After a pass over `images` images ran out of memory. Any other error is raised again."""
        # Apple's GPUs raise a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise error
        if images == 1:
            raise ToposentryError(
                f"{self.device} has too little free memory for one image; free some, or choose another device"
            ) from error
        self._shared.most_images = images // 2

    @property
    def _layouts(self) -> dict[str, Layout]:
        return self._shared.layouts.setdefault(self.preprocess.size, {})

    def _learn_layouts(self, how: _Pass) -> None:
        """Each layer's layout is found once, on the probe images, so that it never depends on a batch."""
        taps = how.taps if how.read is summarise else ()
        names = self.recipe.layers.embedding, self.recipe.layers.hidden, *taps
        if unknown := [name for name in names if name not in self._layouts]:
            probe = self.inputs(probe_images(self.preprocess))
            with torch.autocast(self.device.type, enabled=False):
                self._layouts.update(find_layouts(self.network, probe, unknown))

    def _run(self, pixels: Tensor, how: _Pass) -> Features:
        if len(pixels) == 1 and self.recipe.source.kind == "code":
            # Users' modules often call a bare `squeeze`, which takes away a batch axis of one.
            return Features.combined(lambda pair: pair[:1], self._run(pixels.expand(2, -1, -1, -1), how))
        weight, layers, inputs = first_weight(self.network), self.recipe.layers, self.inputs(pixels)
        if how.corner < 1:
            inputs = cast(Any, self.network).corner(inputs, how.corner)
        taps, layouts, arithmetic = how.taps, self._layouts, how.arithmetic
        pooled, found = dict[str, Tensor](), dict[str, Tensor]()
        names = [layers.embedding, *[layers.hidden] * how.reads_hidden]

        def keep(name: str, activations: Tensor) -> None:
            pooled[name] = (pool if name == layers.embedding else pool_hidden)(activations, layouts[name])

        def tap(name: str, activations: Tensor) -> None:
            is_summary = how.read is summarise
            found[name] = summarise(activations, layouts[name]) if is_summary else how.read(activations)

        with (
            watching(self.network, names, len(inputs), keep),
            watching(self.network, list(taps), len(inputs), tap),
            torch.autocast(weight.device.type, torch.bfloat16, enabled=arithmetic == "bfloat16"),
            FastOperators(self._shared.weights, arithmetic) if self.has_fast_operators else nullcontext(),
        ):
            output = self.network(inputs)
        for name in (*(set(names) - pooled.keys()), *(set(taps) - found.keys())):
            raise ToposentryError(f"layer '{name}' gave no tensor with a row an image; name another")
        with torch.autocast(weight.device.type, enabled=False):
            embedding = normalize(pooled[layers.embedding], dim=1)
            if self.class_vectors is None:
                logits = as_logits(output, self.recipe.output, probabilities=self.recipe.probabilities)
            else:
                logits = embedding @ self.class_vectors.to(weight.device).T + self.recipe.logit_bias
        hidden = pooled[layers.hidden] if how.reads_hidden else embedding[:, :0]
        return Features(logits, embedding, hidden, tuple(found[name] for name in taps))

    def inputs(self, pixels: Tensor) -> Tensor:
        """What the network receives for `pixels`."""
        weight = first_weight(self.network)
        # Plain layout, because users' modules call `view` on their activations.
        pixels = self.preprocess.conform(pixels).to(weight.device).contiguous()
        return self.preprocess.normalise(pixels).to(weight.dtype)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The network in evaluation mode, and this thread's alone."""
        with self._shared.lock, evaluating(self.network), without_tf32(self.device):
            yield

    def stages(self) -> tuple[str, ...]:
        """A few layers from the network's start to its end, to give as `taps`."""
        with self.borrowed():
            return find_stages(self.network, self.inputs(probe_images(self.preprocess)))

    def reread_weights(self) -> None:
        """Drop their packed copies, which miss a change made through `.data`."""
        with self._shared.lock:
            self._shared.weights.clear()

    def weights_digest(self) -> str:
        """SHA-256 of the network's tensors, in order."""
        digest = hashlib.sha256()
        for value in self.network.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def close_calls(logits: Tensor) -> Tensor:
    """Which rows of bfloat16 `logits` could name another class in float32. Rounding grows with their size."""
    best = logits.topk(min(2, logits.shape[1]), dim=1).values
    size = logits.nan_to_num(0, 0, 0).abs().amax(dim=1)
    return best[:, 0] - best[:, -1] < (_CLOSE_CALL[1] * size).clamp(min=_CLOSE_CALL[0])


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


def probe_images(preprocess: Preprocess) -> Tensor:
    """Two fixed patterns at the model's size, for checking that a model runs and is the same as before."""
    rows, columns = (torch.linspace(0, 1, side) for side in preprocess.size)
    phases = torch.arange(1, 1 + 2 * preprocess.channels).view(2, -1, 1, 1)
    return 0.5 + 0.5 * torch.sin(3 * phases * rows[:, None] + 11 * columns**2 + phases)
