"""Prepares the attacks that learn from clean images. In a study, those images are the holdout."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from toposentry.arrays import Array
from toposentry.attacks.kinds import AttackRun, TrainedAttack
from toposentry.attacks.preparing import MAX_TRAINING_IMAGES, prepare, train
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings
from toposentry.attacks.stand_ins import fit_stand_ins, load_stand_ins
from toposentry.attacks.transfer import TransferAttack
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.identity import identify
from toposentry.images.convert import channels_first
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel


class Prepared(NamedTuple):
    """A function that returns the ready attack, and whatever that attack adds to its images' cache key."""

    run: Callable[[], AttackRun]
    key: object = None


@dataclass
class Attacker:
    """Trains each attack once, and keeps the result in the cache.

    Attributes:
        cache: Where patches and patterns are kept.
        own_pixels: Returns the attacker's clean images, as uint8 (N, H, W, C).
        with_cache: Returns a model whose passes are cached.
        stand_ins: The models that a transfer attack is made on. By default they are three public ones.
    """

    cache: Cache
    own_pixels: Callable[[], Array]
    with_cache: Callable[[Model], Model]
    stand_ins: Sequence[SecondModel] | None = None
    _prepared: dict[object, Prepared] = field(default_factory=dict)

    def prepare(self, model: Model, identity: object, settings: AttackSettings) -> Prepared:
        """Return the attack of `settings` on `model`, whose key in the cache is `identity`."""
        if (key := (model, settings)) not in self._prepared:
            self._prepared[key] = self._prepare(model, identity, settings)
        return self._prepared[key]

    def _prepare(self, model: Model, identity: object, settings: AttackSettings) -> Prepared:
        attack = find_attack(settings.attack)
        if not isinstance(attack, TrainedAttack | TransferAttack):
            return Prepared(partial(prepare, model, settings, tuple))
        pixels = self.own_pixels()[:MAX_TRAINING_IMAGES]
        if isinstance(attack, TransferAttack):
            models = load_stand_ins(self.stand_ins, model)
            cached, read = list(map(self.with_cache, models)), partial(channels_first, pixels)
            key = (
                [identify(one, self.cache) for one in models],
                hashlib.sha256(pixels.tobytes()).digest(),
                code_digest(fit_stand_ins),
            )
            return Prepared(cache(partial(prepare, self.with_cache(model), settings, read, cached)), key)
        inputs = (model.preprocess.conform(image) for image in channels_first(pixels))
        # Attacks that share their training, such as one patch and two, also share its result.
        recipe = identity, model.preprocess, replace(settings, attack="pgd", at_input_size=False)
        run = partial(train, attack, self.with_cache(model), settings, inputs)
        learnt = self.cache.get(recipe, pixels, run, code=code_digest(attack.train, train))
        digest = hashlib.sha256(b"".join(learnt[name].tobytes() for name in sorted(learnt))).digest()
        return Prepared(lambda: partial(attack.apply, learnt), digest)
