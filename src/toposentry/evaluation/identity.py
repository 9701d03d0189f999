"""Builds the keys by which the cache tells models and attacks apart."""

from importlib.metadata import version

import numpy as np

from toposentry.attacks.libraries import LibraryAttack
from toposentry.attacks.registry import find_attack
from toposentry.attacks.run import batches, perturb
from toposentry.attacks.settings import AttackSettings
from toposentry.attacks.twin import TwinnedModel
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.models import Model
from toposentry.models.preprocess import Preprocess
from toposentry.sentry.fingerprint import Fingerprint

_TOLERANCE = 2e-3


def identify(model: Model, cache: Cache) -> tuple[object, ...]:
    """Return the model's cache key. Models with the same key give the same outputs for the same pixels."""
    recipe, fingerprint = model.recipe, Fingerprint.of(model)
    named = fingerprint.weights, recipe.preprocess.mean, recipe.preprocess.std, recipe.layers.embedding
    twin = identify(model.twin, cache) if isinstance(model, TwinnedModel) else None
    vectors = np.empty(0) if model.class_vectors is None else model.class_vectors.cpu().numpy()
    outputs = np.concatenate([fingerprint.probe.ravel(), vectors.ravel()])
    # The same weights may run under other code or prompts, which changes the outputs on fixed test images.
    # Rounding varies those outputs too much to hash them. They are stored instead, and each distinct set of
    # outputs gets a variant number.
    variant = 0
    while True:
        identity = *named, recipe.labels, recipe.template, recipe.precision, recipe.thresholds, twin, variant
        known = cache.get(identity, np.empty(0), lambda: {"outputs": outputs}, code="")["outputs"]
        if known.shape == outputs.shape and np.allclose(known, outputs, rtol=0, atol=_TOLERANCE):
            return identity
        variant += 1


def attack_code(settings: AttackSettings) -> str:
    """Return a hash of the code that decides one attack's images.

    Attacks can take hours, so a change to the code of another attack leaves this hash as it is.
    """
    attack = find_attack(settings.attack)
    library = version(attack.package) if isinstance(attack, LibraryAttack) else ""
    return code_digest(attack, perturb, batches, Preprocess, without=[find_attack]) + library
