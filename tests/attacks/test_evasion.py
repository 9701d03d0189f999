import numpy as np
import pytest
import torch

from helpers import tiny_network
from toposentry import Sentry, ToposentryError, attack, wrap
from toposentry.attacks.direct_search import _direction


def passed(sentry, results):
    """How many fool the model and are called clean."""
    verdicts = [image.verdict for image in sentry.scan([result.image for result in results]).images]
    return sum(
        result.success and verdict == "clean" for result, verdict in zip(results, verdicts, strict=True)
    )


@pytest.mark.parametrize("with_key", [True, False])
def test_an_attacker_who_knows_the_sentry_passes_more_often(digits, sentry, clean, with_key):
    originals, options = clean[:24], {"eps": "40/255", "steps": 40}
    aware = attack(digits.model, originals, evade=sentry, with_key=with_key, **options)
    assert passed(sentry, aware) >= passed(sentry, attack(digits.model, originals, **options)) + 4
    assert np.abs(np.stack([result.image for result in aware]).astype(int) - originals).max() <= 40


def test_without_the_key_the_key_makes_no_difference(digits, clean, monkeypatch):
    sentry = Sentry(digits.model, key=b"one", views=[{"zoom": (1.0, 1.1)}]).fit(digits.images[:100])

    def made(with_key):
        results = attack(digits.model, clean[:4], eps=0.3, steps=8, evade=sentry, with_key=with_key)
        return np.stack([result.image for result in results])

    before = made(False), made(True)
    monkeypatch.setitem(vars(sentry.fitted), "key", b"other")
    assert np.array_equal(before[0], made(False))
    assert not np.array_equal(before[1], made(True))


@pytest.mark.parametrize("ahead", [-5, 5])
def test_a_step_on_one_loss_does_not_raise_the_other(ahead):
    fooling, hiding = torch.tensor([3.0, 1.0]), torch.tensor([-2.0, 1.0])
    own, other = (fooling, hiding) if ahead > 0 else (hiding, fooling)
    step = _direction(fooling, hiding, ahead)
    assert step @ own > 0
    assert step @ other >= -1e-6


def test_misuse_is_named(digits, sentry, clean):
    for model, options, message in (
        (digits.model, {"evade": "a.sentry"}, "give a Sentry"),
        (digits.model, {"evade": sentry, "attack": "fgsm"}, "form of pgd"),
        (digits.model, {"evade": Sentry(digits.model, "padding").fit(clean)}, "default detector"),
        (wrap(tiny_network(), size=16, mean=0, std=1), {"evade": sentry}, "another model"),
    ):
        with pytest.raises(ToposentryError, match=message):
            attack(model, clean[:1], **options)
