"""Telling models and attacks apart in the cache."""

from importlib.metadata import version

import numpy as np

from toposentry.attacks.libraries import LibraryAttack
from toposentry.attacks.registry import find_attack
from toposentry.attacks.run import AttackSettings, batches, perturb, predict
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.models import Model
from toposentry.models.preprocess import Preprocess
from toposentry.sentry.fingerprint import Fingerprint

_ROUNDING = 2e-3


def identify(model: Model, cache: Cache) -> tuple[object, ...]:
    """What the cache knows the model by. With the resized pixels, it decides every output."""
    recipe, fingerprint = model.recipe, Fingerprint.of(model)
    named = fingerprint.weights, recipe.preprocess.mean, recipe.preprocess.std, recipe.layers.embedding
    vectors = np.empty(0) if model.class_vectors is None else model.class_vectors.cpu().numpy()
    outputs = np.concatenate([fingerprint.probe.ravel(), vectors.ravel()])
    # The same weights may run under other code or prompts. Outputs show that, but vary too much to hash.
    variant = 0
    while True:
        identity = *named, recipe.labels, recipe.template, recipe.precision, variant
        known = cache.get(identity, np.empty(0), lambda: {"outputs": outputs}, code="")["outputs"]
        if known.shape == outputs.shape and np.allclose(known, outputs, rtol=0, atol=_ROUNDING):
            return identity
        variant += 1


def attack_code(settings: AttackSettings) -> str:
    """The code that decides one attack's images. They take hours, so the other attacks' code is left out."""
    attack = find_attack(settings.attack)
    library = version(attack.package) if isinstance(attack, LibraryAttack) else ""
    return code_digest(attack, perturb, predict, batches, Preprocess, without=[find_attack]) + library
