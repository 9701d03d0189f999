"""One model on one data set: disjoint splits, attacked images and their features, all cached."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch

from toposentry.arrays import Array, Floats
from toposentry.attacks.run import AttackSettings, perturb
from toposentry.detectors import Arrays
from toposentry.errors import ToposentryError
from toposentry.experiments import controls
from toposentry.experiments.cache import Cache
from toposentry.experiments.datasets import Dataset
from toposentry.experiments.plan import FEWEST_IN_CELL, Plan
from toposentry.images.convert import channels_first
from toposentry.models import Model
from toposentry.progress import progress_bar
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measuring import join, take

# An attack that seldom succeeds is given up after this many tries for each image wanted.
_MOST_TRIES = 10
_ROUNDING = 2e-3


@dataclass(frozen=True)
class Splits:
    """How many clean images go to the holdout Z, and to the pool that clean samples are drawn from."""

    holdout: int = 1_000
    pool: int = 500
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.holdout, self.pool) < FEWEST_IN_CELL:
            raise ToposentryError(f"the holdout and the pool need at least {FEWEST_IN_CELL} images each")


@dataclass(frozen=True, eq=False)
class Cell:
    """`originals` and their `changed` versions, row for row. Of an attack, the successes among `tried`."""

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
    `numbers` of their originals in the shuffled data set.
    """

    def __init__(
        self, model: Model, dataset: Dataset, cache: Cache, splits: Splits, *, progress: bool = False
    ) -> None:
        self.model, self.cache, self.splits = model, cache, splits
        self.progress = partial(progress_bar, shown=progress)
        self.title = f"{model.recipe.source.name} on {dataset.name}"
        self._step = max(16, model.batch_size // 2)
        self._unread = dataset.shuffled(model.preprocess.resize, splits.seed)
        self._read: list[Array] = []
        self._clean = splits.holdout + splits.pool
        if len(self._images(self._clean, FEWEST_IN_CELL)) < FEWEST_IN_CELL:
            raise ToposentryError(
                f"{dataset.name} has {len(self._read):,} distinct images, and the holdout and pool alone "
                f"take {self._clean:,}; give more images, or a smaller --holdout and --pool"
            )

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """What the cache knows the model by. With the resized pixels, it decides every output."""
        model, recipe = self.model, self.model.recipe
        fingerprint = Fingerprint.of(model)
        named = fingerprint.weights, recipe.preprocess.mean, recipe.preprocess.std, recipe.layers.embedding
        vectors = np.empty(0) if model.class_vectors is None else model.class_vectors.cpu().numpy()
        outputs = np.concatenate([fingerprint.probe.ravel(), vectors.ravel()])
        # The same weights may run under other code or prompts. Outputs show that, but vary too much to hash.
        variant = 0
        while True:
            identity = *named, recipe.labels, recipe.template, recipe.precision, variant
            known = self.cache.get(identity, np.empty(0), lambda: {"outputs": outputs})["outputs"]
            if known.shape == outputs.shape and np.allclose(known, outputs, rtol=0, atol=_ROUNDING):
                return identity
            variant += 1

    @cached_property
    def holdout(self) -> Arrays:
        return self._group("Holdout", self._images(0, self.splits.holdout), 0)

    @cached_property
    def pool(self) -> Arrays:
        return self._group("Pool", self._images(self.splits.holdout, self.splits.pool), self.splits.holdout)

    @property
    def texts(self) -> Floats:
        """The prompts' unit embeddings."""
        if self.model.class_vectors is None:
            raise ToposentryError("this result needs text embeddings; give a zero-shot model such as CLIP")
        return torch.nn.functional.normalize(self.model.class_vectors).cpu().numpy()

    def cells(self, plan: Plan) -> Iterator[Cell]:
        """The plan's attacks, then the harmless controls. The noise is as large as the largest budget."""
        for settings in plan.attacks:
            yield self.cell(settings, plan.images)
        levels = max(settings.levels for settings in plan.attacks)
        noise = partial(controls.noisy, levels=levels, seed=self.splits.seed)
        yield self.control(f"Noise {levels}/255", noise, plan.images)
        yield self.control("JPEG 75", partial(controls.recompressed, quality=75), plan.images)
        yield self.control("Blur 1 px", partial(controls.blurred, radius=1.0), plan.images)

    def control(self, title: str, change: Callable[[Array], Array], count: int) -> Cell:
        images = self._images(self._clean, count)
        originals = take(join(list(self._originals(count))), slice(count))
        return Cell(title, True, len(images), originals, self._group(title, change(images), self._clean))

    def cell(self, settings: AttackSettings, count: int) -> Cell:
        """Attack the originals in order, until `count` saved images change the prediction or none is left."""
        originals, attacked, outcomes = [], [], list[bool]()
        with self.progress(settings.title, count) as show:
            for before in self._originals(count * _MOST_TRIES):
                pixels = self._attack(replace(settings, seed=settings.seed + len(outcomes)), before)
                after = self._measure(pixels, self._clean + len(outcomes))
                success = self.predictions(before) != self.predictions(after)
                outcomes += success.tolist()
                originals.append(take(before, success))
                attacked.append(take(after, success))
                show(min(count, sum(outcomes)))
                if sum(outcomes) >= count:
                    break
        if sum(outcomes) < FEWEST_IN_CELL:
            raise ToposentryError(
                f"{settings.title} fooled only {sum(outcomes)} of {len(outcomes):,} images; "
                "give a larger eps, or more steps"
            )
        tried = len(outcomes) if sum(outcomes) < count else int(np.flatnonzero(outcomes)[count - 1]) + 1
        groups = (take(join(parts), slice(count)) for parts in (originals, attacked))
        return Cell(settings.title, False, tried, *groups)

    def predictions(self, group: Arrays) -> Array:
        """The class names."""
        names: Array = np.array(self.model.labels)[group["logits"].argmax(axis=1)]
        return names

    def _originals(self, most: int) -> Iterator[Arrays]:
        for start in range(self._clean, self._clean + most, self._step):
            if len(images := self._images(start, self._step)) == 0:
                return
            yield self._measure(images, start)

    def _images(self, start: int, count: int) -> Array:
        self._read += islice(self._unread, max(0, start + count - len(self._read)))
        return np.array(self._read[start : start + count])

    def _attack(self, settings: AttackSettings, originals: Arrays) -> Array:
        def run() -> Arrays:
            generator, size = torch.Generator().manual_seed(settings.seed), self.model.batch_size // 2
            images, names = list(channels_first(originals["pixels"])), self.predictions(originals).tolist()
            made = []
            for rows in (slice(start, start + size) for start in range(0, len(images), size)):
                made += perturb(self.model, images[rows], names[rows], settings, generator)
            return {"pixels": torch.stack(made).permute(0, 2, 3, 1).numpy()}

        recipe = self.identity, settings.attack, settings.levels, settings.steps, settings.seed
        return self.cache.get(recipe, originals["pixels"], run)["pixels"]

    def _group(self, title: str, images: Array, first: int) -> Arrays:
        parts = []
        with self.progress(title, len(images)) as show:
            for start in range(0, len(images), 2 * self._step):
                parts.append(self._measure(images[start : start + 2 * self._step], first + start))
                show(start + len(parts[-1]["pixels"]))
        return join(parts)

    def _measure(self, images: Array, first: int) -> Arrays:
        @torch.no_grad()
        def run() -> Arrays:
            features = [self.model(batch) for batch in channels_first(images).split(self.model.batch_size)]
            return {
                "embeddings": torch.cat([part.embedding for part in features]).cpu().numpy(),
                "logits": torch.cat([part.logits for part in features]).cpu().numpy(),
            }

        numbers = first + np.arange(len(images))
        return {"pixels": images, "numbers": numbers, **self.cache.get(self.identity, images, run)}
