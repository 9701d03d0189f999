"""A study is one model on one data set. It provides clean and attacked images, with a cache.

The data set is split in three. Detectors are fitted on the holdout, the pool is the clean test set, and the
originals are the images that get attacked or harmlessly changed. One level is 1/255 of the pixel range.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, Floats, join, take
from toposentry.attacks.goals import Goal
from toposentry.attacks.registry import find_attack
from toposentry.attacks.rescaling import RescalingAttack
from toposentry.attacks.run import attackable, batches, perturb
from toposentry.attacks.settings import AttackSettings
from toposentry.detectors.views import recompress
from toposentry.errors import ToposentryError
from toposentry.evaluation import controls
from toposentry.evaluation.attacker import Attacker
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.cached_model import CachedModel
from toposentry.evaluation.datasets import Dataset
from toposentry.evaluation.identity import attack_code, identify
from toposentry.evaluation.overlays import OVERLAYS, overlaid
from toposentry.evaluation.plan import MIN_SET_SIZE
from toposentry.images.convert import channels_first
from toposentry.models import Features, Model
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.loaders.second_models import SecondModel
from toposentry.progress import progress_bar

# An attack that seldom succeeds is given up after this many tries for each image wanted.
_MAX_TRIES = 10
# Up to this many input pixels, a model pass costs about as little as looking it up in the cache.
_CHEAP_PASS_PIXELS = 64 * 64
_Change = Callable[[Tensor], Tensor]


class TooFewSuccessesError(ToposentryError):
    """An attack fooled the model too seldom to estimate a detection rate."""


@dataclass(frozen=True)
class Splits:
    """The number of clean images in the holdout and in the pool, and the seed that shuffles the data set."""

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
    """Images after one attack or one harmless change.

    Attributes:
        title: The name of the attack or change.
        is_harmless: Whether it is a harmless change and not an attack.
        tried: The number of images that were changed. An attack's set keeps only the successes among them.
        originals: The group of images before the change. It is empty for images that were attacked elsewhere.
        changed: The group after the change, row for row. After an attack it also has the array `moves`, which
            counts for each image how many of its values moved by 0, 1, ... 255 levels. After a rescaling
            attack it has `whole` instead, which holds the large images.
    """

    title: str
    is_harmless: bool
    tried: int
    originals: Arrays
    changed: Arrays

    @property
    def size(self) -> int:
        """The number of images in the set."""
        return len(self.changed["numbers"])


class Study:
    """Shuffles a data set, and cuts it into the holdout, the pool, and the originals that get changed.

    The methods take and return groups of images. A group is a dict of arrays with one row per image: `pixels`
    (uint8 (N, H, W, C), at the model's input size), `embeddings`, `logits`, and `numbers`, which are the
    positions of the originals in the shuffled data set. Images for which `is_excluded` returns True are left
    out altogether. `stand_ins` are the models that a transfer attack is made on.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        cache: Cache,
        splits: Splits,
        *,
        is_excluded: Callable[[Array], bool] | None = None,
        stand_ins: Sequence[SecondModel] | None = None,
        progress: bool = False,
    ) -> None:
        self.model, self.cache, self.splits = model, cache, splits
        self.progress = partial(progress_bar, shown=progress)
        self.title = f"{model.recipe.source.name} on {dataset.name}"
        self._chunk_size = max(16, model.batch_size // 2)
        self.dataset, shuffled = dataset, dataset.shuffled(model.preprocess.resize, splits.seed)
        self._unread = (item for item in shuffled if not (is_excluded and is_excluded(item[1])))
        self._attacker = Attacker(cache, lambda: self.holdout["pixels"], self.with_cache, stand_ins)
        self._cached: dict[Model, Model] = {}
        self._read: list[tuple[int, Array]] = []
        self._first_original = splits.holdout + splits.pool
        if len(self._images(self._first_original, MIN_SET_SIZE)) < MIN_SET_SIZE:
            raise ToposentryError(
                f"{dataset.name} has {len(self._read):,} distinct images, and the holdout and pool alone "
                f"take {self._first_original:,}; give more images, or a smaller --holdout and --pool"
            )

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """The model's key in the cache."""
        return identify(self.model, self.cache)

    @cached_property
    def cached_model(self) -> Model:
        """The model, with each pass kept in the cache unless it is cheap."""
        return self.with_cache(self.model)

    def with_cache(self, model: Model) -> Model:
        """Return any `model`, with each pass kept in the cache unless it is cheap."""
        if np.prod(model.preprocess.size) <= _CHEAP_PASS_PIXELS:
            return model
        if model not in self._cached:
            identity = self.identity if model is self.model else identify(model, self.cache)
            self._cached[model] = CachedModel(
                model, identity, self.cache.folder / "passes.sqlite", has_tokens=model is self.model
            )
        return self._cached[model]

    @cached_property
    def holdout(self) -> Arrays:
        """The group of clean images that detectors are fitted on."""
        return self.group("Holdout", self._images(0, self.splits.holdout), 0)

    @cached_property
    def pool(self) -> Arrays:
        """The group of clean images that detectors are tested on."""
        return self.group("Pool", self._images(self.splits.holdout, self.splits.pool), self.splits.holdout)

    @property
    def texts(self) -> Floats:
        """The unit embeddings of a zero-shot model's prompts."""
        if self.model.class_vectors is None:
            raise ToposentryError("this result needs text embeddings; give a zero-shot model such as CLIP")
        return torch.nn.functional.normalize(self.model.class_vectors).cpu().numpy()

    def controls(
        self, budgets: Iterable[int], blur: float, count: int, at_input_size: bool
    ) -> Iterator[ImageSet]:
        """Yield sets of `count` images under noise of each size in `budgets`, JPEG, blur and brightening."""
        noisy = partial(controls.noisy, random=np.random.default_rng(self.splits.seed))
        changes: dict[str, _Change] = {
            f"Noise {levels}/255": partial(noisy, levels=levels) for levels in budgets
        }
        changes["JPEG 75"] = partial(recompress, quality=75)
        changes[f"Blur {blur:g} px"] = partial(controls.blurred, radius=blur)
        changes["Brightness +20%"] = partial(controls.brightened, factor=1.2)
        return self._harmless_sets(changes, count, at_input_size)

    def overlays(self, count: int, at_input_size: bool) -> Iterator[ImageSet]:
        """Yield sets of `count` images with a harmless caption, watermark, logo and emoji."""
        generator = torch.Generator().manual_seed(self.splits.seed)
        overlay = partial(
            overlaid, generator=generator, preprocess=None if at_input_size else self.model.preprocess
        )
        return self._harmless_sets(
            {kind: partial(overlay, kind=kind) for kind in OVERLAYS}, count, at_input_size
        )

    def _harmless_sets(
        self, changes: dict[str, _Change], count: int, at_input_size: bool
    ) -> Iterator[ImageSet]:
        originals = self.originals(count)
        for title, change in changes.items():
            changed = self._changed(title, change, originals, at_input_size)
            yield ImageSet(title, True, len(changed["numbers"]), originals, changed)

    def mixed(self, at_input_size: bool) -> Arrays:
        """Return the holdout with noise of 4/255 on a quarter of it, and another quarter recompressed."""
        noisy = partial(controls.noisy, levels=4, random=np.random.default_rng(self.splits.seed))
        changes: list[_Change] = [noisy, torch.clone, partial(recompress, quality=75), torch.clone]
        turns = cycle(changes)
        return self._changed("Mixing", lambda image: next(turns)(image), self.holdout, at_input_size)

    def originals(self, count: int) -> Arrays:
        """Return the first `count` images that are in neither the holdout nor the pool."""
        return self.group("Originals", self._images(self._first_original, count), self._first_original)

    def attackable_originals(self, count: int, protect: Sequence[int]) -> Arrays:
        """Return the first `count` originals that can be pushed out of the classes `protect`, if any."""
        parts = []
        for chunk in self._original_chunks(self.dataset.size):
            parts.append(take(chunk, Goal.of(self.model, features_in(chunk), protect).is_eligible.numpy()))
            if sum(len(part["numbers"]) for part in parts) >= count:
                break
        if not any(len(part["numbers"]) for part in parts):
            raise ToposentryError("no image to attack is in the protected classes; give some that are")
        return take(join(parts), slice(count))

    def noise_like(self, image_set: ImageSet, at_input_size: bool) -> Arrays:
        """Return the pool under noise that is as large as an attack's perturbations.

        The attack's own originals are not used, because they are only the images on which it succeeded.
        """
        if "moves" not in image_set.changed:
            raise ToposentryError(f"no noise is like the attack {image_set.title}; choose another attack")
        random, moves = np.random.default_rng(self.splits.seed), cycle(image_set.changed["moves"])
        return self._changed(
            "Noise", lambda image: controls.noise_like(image, next(moves), random), self.pool, at_input_size
        )

    def _changed(self, title: str, change: _Change, group: Arrays, at_input_size: bool) -> Arrays:
        if at_input_size:
            # `sources` is not used here. It pads each image with a black margin, which a blur would spread
            # into the image.
            images = np.stack([change(image).permute(1, 2, 0) for image in channels_first(group["pixels"])])
        else:
            images = self.resized(map(change, self.sources(group, at_input_size)))
        return self.group(title, images, group["numbers"][0])

    def image_set(self, settings: AttackSettings, count: int, surrogate: Model | None = None) -> ImageSet:
        """Attack the originals in order, until `count` of them fool the model or none is left.

        With a `surrogate`, the attack works on that model, and only images that also fool this one count.
        """
        title = settings.title if surrogate is None else f"{settings.title} on {surrogate.recipe.source.name}"
        target = None if surrogate is None else (surrogate, identify(surrogate, self.cache))
        originals, attacked, outcomes = [], [], list[bool]()
        with self.progress(title, count) as show:
            for before in self._original_chunks(self.dataset.size):
                after = self.attack(settings, before, target, len(outcomes))
                goal = Goal.of(self.model, features_in(before), settings.protect)
                success = goal.is_reached(features_in(after)).numpy()
                outcomes += success[goal.is_eligible.numpy()].tolist()
                originals.append(take(before, success))
                attacked.append(take(after, success))
                show(min(count, sum(outcomes)))
                if sum(outcomes) >= count or len(outcomes) >= count * _MAX_TRIES:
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
        """Return the model's prediction for each image of a group, as text."""
        return np.array(self.model.rule.names(torch.from_numpy(group["logits"])))

    def labels(self, group: Arrays) -> Array:
        """Return the true class of each image of a group, as the data set gives it."""
        return self.dataset.require_labels()[[self._read[number][0] for number in group["numbers"]]]

    def group(self, title: str, images: Array, first: int) -> Arrays:
        """Run the model on uint8 (N, H, W, C) `images`, and return them as a group numbered from `first`."""
        parts = []
        with self.progress(title, len(images)) as show:
            for start in range(0, len(images), 2 * self._chunk_size):
                parts.append(self._measure(images[start : start + 2 * self._chunk_size], first + start))
                show(start + len(parts[-1]["pixels"]))
        return join(parts)

    def _original_chunks(self, most: int) -> Iterator[Arrays]:
        first = self._first_original
        for start in range(first, first + most, self._chunk_size):
            if len(images := self._images(start, self._chunk_size)) == 0:
                return
            yield self._measure(images, start)

    def _images(self, start: int, count: int) -> Array:
        """Return up to `count` images of the shuffled data set from position `start` on."""
        self._read += islice(self._unread, max(0, start + count - len(self._read)))
        return np.array([pixels for _, pixels in self._read[start : start + count]])

    def sources(self, originals: Arrays, at_input_size: bool) -> Iterator[Tensor]:
        """Yield the uint8 (C, H, W) images that an attack or a harmless change starts from.

        Images at their own size are read again from the data set, as they may be too large to keep in memory.
        """
        if at_input_size:
            return map(self.model.preprocess.with_margin, channels_first(originals["pixels"]).unbind())
        rows = [self._read[number][0] for number in originals["numbers"]]
        prepare = partial(attackable, self.model, at_input_size=False)
        return (pixels for _, pixels in self.dataset.read(rows, prepare))

    def resized(self, images: Iterable[Tensor]) -> Array:
        """Resize (C, H, W) images to the model's input, and return them as one (N, H, W, C) array."""
        return np.stack([self.model.preprocess.resize(image).permute(1, 2, 0).numpy() for image in images])

    def attack(
        self,
        settings: AttackSettings,
        originals: Arrays,
        surrogate: tuple[Model, object] | None = None,
        offset: int = 0,
    ) -> Arrays:
        """Attack a group of consecutive images, and return all the results, successful or not, as a group.

        This is the only place where the images of an `AttackSettings` are made and cached. `surrogate` is
        another model for the attack to work on, with its key in the cache. `offset` is added to the seed of
        the attack's choices for each image, and not to that of its training.
        """
        model, identity = surrogate or (self.model, self.identity)
        sources = list(self.sources(originals, settings.at_input_size))
        # The indices of the protected classes mean nothing to a model with other classes.
        settings = settings if model.labels == self.model.labels else replace(settings, protect=())
        ready = self._attacker.prepare(model, identity, settings)
        settings = replace(settings, seed=settings.seed + offset)

        def run() -> Arrays:
            generator, attacked = torch.Generator().manual_seed(settings.seed), list[Tensor]()
            for batch in batches(model, sources, lambda image: image):
                attacked += perturb(model, batch, settings, generator, ready.run())[0]
            return {"values": _flat(attacked), "shapes": np.array([image.shape for image in attacked])}

        recipe = identity, model.preprocess, settings, [tuple(image.shape) for image in sources], ready.key
        saved = self.cache.get(recipe, _flat(sources), run, code=attack_code(settings))
        parts = torch.from_numpy(saved["values"]).split(saved["shapes"].prod(axis=1).tolist())
        images = [part.view(*shape) for part, shape in zip(parts, saved["shapes"].tolist(), strict=True)]
        attack, pairs = find_attack(settings.attack), list(zip(images, sources, strict=True))
        seen = np.stack([attack.served(self.model.preprocess, *pair).permute(1, 2, 0) for pair in pairs])
        measured = self._measure(seen, originals["numbers"][0])
        if isinstance(attack, RescalingAttack):
            return {**measured, "whole": np.fromiter(images, object)}
        moves = [(new.int() - old).abs().flatten().bincount(minlength=256) for new, old in pairs]
        return {**measured, "moves": torch.stack(moves).numpy()}

    @cached_property
    def _stages(self) -> tuple[str, ...]:
        """The layers that some detectors read. They are cached with each pass, to save a second pass."""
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


def features_in(group: Arrays) -> Features:
    """Return the logits and the embeddings of a group, as tensors on the CPU."""
    embeddings = torch.from_numpy(group["embeddings"])
    return Features(torch.from_numpy(group["logits"]), embeddings, embeddings[:, :0])


def _flat(images: Sequence[Tensor]) -> Array:
    """Join images of any sizes into one vector."""
    return torch.cat([image.flatten() for image in images]).numpy()
