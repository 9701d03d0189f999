"""One model on one data set: disjoint splits, attacked images and their features, all cached."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, Floats, join, take
from toposentry.attacks.run import AttackSettings, attackable, batches, perturb, predict
from toposentry.detectors.views import recompress
from toposentry.errors import ToposentryError
from toposentry.evaluation import controls
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.cached_model import CachedModel
from toposentry.evaluation.datasets import Dataset
from toposentry.evaluation.identity import attack_code, identify
from toposentry.evaluation.plan import MIN_SET_SIZE, Plan
from toposentry.images.convert import channels_first
from toposentry.models import Model
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.progress import progress_bar

# An attack that seldom succeeds is given up after this many tries for each image wanted.
_MAX_TRIES = 10
# Up to this many input pixels, a pass costs about as little as looking it up.
_CHEAP_PASS = 64 * 64


class TooFewSuccessesError(ToposentryError):
    """An attack fooled the model too seldom to be measured."""


@dataclass(frozen=True)
class Splits:
    """How many clean images go to the holdout, which detectors fit on, and to the pool of clean samples."""

    holdout: int = 1_000
    pool: int = 500
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.holdout, self.pool) < MIN_SET_SIZE:
            raise ToposentryError(f"the holdout and the pool need at least {MIN_SET_SIZE} images each")
        if self.seed < 0:
            raise ToposentryError(f"seed is {self.seed}; give a whole number from 0 up")


@dataclass(frozen=True, eq=False)
class ImageSet:
    """`originals` and their `changed` versions, row for row. Of an attack, the successes among `tried`.

    An attack's `changed` also holds `moves`: for each image, how many of its values moved by 0 to 255 levels.
    """

    title: str
    is_harmless: bool
    tried: int
    originals: Arrays
    changed: Arrays

    @property
    def size(self) -> int:
        return len(self.changed["numbers"])


class Study:
    """The shuffled data set is cut into holdout, pool, and the originals that attacks and controls change.

    A group of images is `pixels` (uint8 N x H x W x C, at the model's size), `embeddings`, `logits`, and the
    `numbers` of their originals in the shuffled data set. `is_barred` keeps images out of it.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        cache: Cache,
        splits: Splits,
        *,
        is_barred: Callable[[Array], bool] | None = None,
        progress: bool = False,
    ) -> None:
        self.model, self.cache, self.splits = model, cache, splits
        self.progress = partial(progress_bar, shown=progress)
        self.title = f"{model.recipe.source.name} on {dataset.name}"
        self._step = max(16, model.batch_size // 2)
        self._dataset, shuffled = dataset, dataset.shuffled(model.preprocess.resize, splits.seed)
        self._unread = (item for item in shuffled if not (is_barred and is_barred(item[1])))
        self._read: list[tuple[int, Array]] = []
        self._clean = splits.holdout + splits.pool
        if len(self._images(self._clean, MIN_SET_SIZE)) < MIN_SET_SIZE:
            raise ToposentryError(
                f"{dataset.name} has {len(self._read):,} distinct images, and the holdout and pool alone "
                f"take {self._clean:,}; give more images, or a smaller --holdout and --pool"
            )

    @cached_property
    def identity(self) -> tuple[object, ...]:
        return identify(self.model, self.cache)

    @cached_property
    def cached_model(self) -> Model:
        """The model, with each pass kept in the cache."""
        if np.prod(self.model.preprocess.size) <= _CHEAP_PASS:
            return self.model
        return CachedModel(self.model, self.identity, self.cache.folder / "passes.sqlite")

    @cached_property
    def holdout(self) -> Arrays:
        return self.group("Holdout", self._images(0, self.splits.holdout), 0)

    @cached_property
    def pool(self) -> Arrays:
        return self.group("Pool", self._images(self.splits.holdout, self.splits.pool), self.splits.holdout)

    @property
    def texts(self) -> Floats:
        """The prompts' unit embeddings."""
        if self.model.class_vectors is None:
            raise ToposentryError("this result needs text embeddings; give a zero-shot model such as CLIP")
        return torch.nn.functional.normalize(self.model.class_vectors).cpu().numpy()

    def image_sets(self, plan: Plan) -> Iterator[ImageSet]:
        """The plan's attacks, then the harmless controls. The noise is as large as the largest budget."""
        for settings in plan.attacks:
            yield self.image_set(settings, plan.images)
        levels = max(settings.levels for settings in plan.attacks)
        yield from islice(self.controls([levels], 1.0, plan.images, plan.attacks[0].at_input_size), 3)

    def controls(
        self, budgets: Iterable[int], blur: float, count: int, at_input_size: bool
    ) -> Iterator[ImageSet]:
        random = np.random.default_rng(self.splits.seed)
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            **{
                f"Noise {levels}/255": partial(controls.noisy, levels=levels, random=random)
                for levels in budgets
            },
            "JPEG 75": partial(recompress, quality=75),
            f"Blur {blur:g} px": partial(controls.blurred, radius=blur),
            "Brightness +20%": partial(controls.brightened, factor=1.2),
        }
        originals = self.originals(count)
        for title, change in changes.items():
            changed = self.changed(title, change, originals, at_input_size)
            yield ImageSet(title, True, len(changed["numbers"]), originals, changed)

    def mixed(self, at_input_size: bool) -> Arrays:
        """The holdout, with every fourth image under noise of 4/255 and as many recompressed."""
        noisy = partial(controls.noisy, levels=4, random=np.random.default_rng(self.splits.seed))
        changes: Iterator[Callable[[Tensor], Tensor]] = cycle(
            (noisy, torch.clone, partial(recompress, quality=75), torch.clone)
        )
        return self.changed("Mixing", lambda image: next(changes)(image), self.holdout, at_input_size)

    def originals(self, count: int) -> Arrays:
        return self.group("Originals", self._images(self._clean, count), self._clean)

    def noise_like(self, image_set: ImageSet, at_input_size: bool) -> Arrays:
        """The pool under noise as large as an attack. The attack's own originals would be the hard images."""
        random, moves = np.random.default_rng(self.splits.seed), cycle(image_set.changed["moves"])
        return self.changed(
            "Noise", lambda image: controls.noise_like(image, next(moves), random), self.pool, at_input_size
        )

    def changed(
        self, title: str, change: Callable[[Tensor], Tensor], group: Arrays, at_input_size: bool
    ) -> Arrays:
        if at_input_size:
            # Without the margin of `sources`, which a blur would spread into the image.
            images = np.stack([change(image).permute(1, 2, 0) for image in channels_first(group["pixels"])])
        else:
            images = self.resized(map(change, self.sources(group, at_input_size)))
        return self.group(title, images, group["numbers"][0])

    def image_set(self, settings: AttackSettings, count: int, stand_in: Model | None = None) -> ImageSet:
        """Attack the originals in order, until `count` saved images change the prediction or none is left.

        An attacker with a `stand_in` works on that model, and hopes that the images transfer.
        """
        title = settings.title if stand_in is None else f"{settings.title} on {stand_in.recipe.source.name}"
        target = (
            (self.model, self.identity) if stand_in is None else (stand_in, identify(stand_in, self.cache))
        )
        originals, attacked, outcomes = [], [], list[bool]()
        with self.progress(title, count) as show:
            for before in self._originals(count * _MAX_TRIES):
                after = self._attack(replace(settings, seed=settings.seed + len(outcomes)), before, *target)
                success = self.predictions(before) != self.predictions(after)
                outcomes += success.tolist()
                originals.append(take(before, success))
                attacked.append(take(after, success))
                show(min(count, sum(outcomes)))
                if sum(outcomes) >= count:
                    break
        if sum(outcomes) < MIN_SET_SIZE:
            raise TooFewSuccessesError(
                f"{title} fooled only {sum(outcomes)} of {len(outcomes):,} images; "
                "give a larger eps, or a stronger attack"
            )
        tried = len(outcomes) if sum(outcomes) < count else int(np.flatnonzero(outcomes)[count - 1]) + 1
        groups = (take(join(parts), slice(count)) for parts in (originals, attacked))
        return ImageSet(title, False, tried, *groups)

    def predictions(self, group: Arrays) -> Array:
        """The class names."""
        names: Array = np.array(self.model.labels)[group["logits"].argmax(axis=1)]
        return names

    def labels(self, group: Arrays) -> Array:
        """The data set's own classes."""
        return self._dataset.require_labels()[[self._read[number][0] for number in group["numbers"]]]

    def group(self, title: str, images: Array, first: int) -> Arrays:
        """uint8 N x H x W x C `images` of the model's size, numbered from `first`."""
        parts = []
        with self.progress(title, len(images)) as show:
            for start in range(0, len(images), 2 * self._step):
                parts.append(self._measure(images[start : start + 2 * self._step], first + start))
                show(start + len(parts[-1]["pixels"]))
        return join(parts)

    def _originals(self, most: int) -> Iterator[Arrays]:
        for start in range(self._clean, self._clean + most, self._step):
            if len(images := self._images(start, self._step)) == 0:
                return
            yield self._measure(images, start)

    def _images(self, start: int, count: int) -> Array:
        self._read += islice(self._unread, max(0, start + count - len(self._read)))
        return np.array([pixels for _, pixels in self._read[start : start + count]])

    def sources(self, originals: Arrays, at_input_size: bool) -> Iterator[Tensor]:
        """The images to change. At their own size they are read again, as they may be too large to keep."""
        if at_input_size:
            return map(self.model.preprocess.with_margin, channels_first(originals["pixels"]).unbind())
        rows = [self._read[number][0] for number in originals["numbers"]]
        prepare = partial(attackable, self.model, at_input_size=False)
        return (pixels for _, pixels in self._dataset.read(rows, prepare))

    def resized(self, images: Iterator[Tensor]) -> Array:
        return np.stack([self.model.preprocess.resize(image).permute(1, 2, 0).numpy() for image in images])

    def _attack(self, settings: AttackSettings, originals: Arrays, model: Model, identity: object) -> Arrays:
        sources = list(self.sources(originals, settings.at_input_size))

        def run() -> Arrays:
            generator, made = torch.Generator().manual_seed(settings.seed), list[Tensor]()
            for batch in batches(model, sources, lambda image: image):
                made += perturb(model, batch, predict(model, batch), settings, generator)
            return {"values": _flat(made)}

        shapes = [tuple(image.shape) for image in sources]
        recipe = identity, model.preprocess, settings, shapes
        saved = self.cache.get(recipe, _flat(sources), run, code=attack_code(settings))
        values = torch.from_numpy(saved["values"])
        made = [
            part.view(shape)
            for part, shape in zip(values.split([x.numel() for x in sources]), shapes, strict=True)
        ]
        moves = [
            (new.int() - old).abs().flatten().bincount(minlength=256)
            for new, old in zip(made, sources, strict=True)
        ]
        measured = self._measure(self.resized(iter(made)), originals["numbers"][0])
        return {**measured, "moves": torch.stack(moves).numpy()}

    @cached_property
    def _stages(self) -> tuple[str, ...]:
        """Layers that some detectors will ask for, which a remembered pass had better read at once."""
        has_layers = isinstance(self.model.backend, TorchBackend)
        return self.model.stages() if has_layers and self.cached_model is not self.model else ()

    @torch.no_grad()
    def _measure(self, images: Array, first: int) -> Arrays:
        parts = channels_first(images).split(self.model.batch_size)
        features = [self.cached_model(batch, self._stages) for batch in parts]
        return {
            "pixels": images,
            "numbers": first + np.arange(len(images)),
            "embeddings": torch.cat([part.embedding for part in features]).cpu().numpy(),
            "logits": torch.cat([part.logits for part in features]).cpu().numpy(),
        }


def _flat(images: Sequence[Tensor]) -> Array:
    """Images of any sizes, as one vector."""
    return torch.cat([image.flatten() for image in images]).numpy()
