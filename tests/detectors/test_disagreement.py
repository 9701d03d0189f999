"""The second model's test, on synthetic features whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch.nn.functional import normalize, one_hot

from toposentry.detectors.default.disagreement import Disagreement
from toposentry.detectors.default.opinions import ClassHead, Comparison, EmbeddingHead, LabelHead


def comparison(count, seed=0, classes=10, noise=1.5, width=32):
    """Features that scatter around one centre per class. Classes 0 and 1 have nearly the same centre."""
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(0))
    centres[1] = centres[0] + 0.3 * centres[1]
    generator = torch.Generator().manual_seed(1 + seed)
    labels = torch.randint(classes, (count,), generator=generator)
    features = normalize(centres[labels] + noise * torch.randn(count, width, generator=generator))
    margins = one_hot(labels % 3, 3) * 2.0 - 1
    return Comparison(labels, margins, normalize(centres[labels, :8]), features, features[:, :0])


def fitted(recipe, clean, scenes=None, protected=()):
    rows = np.arange(len(clean.classes))
    scenes = rows if scenes is None else scenes
    return Disagreement.fit(recipe, protected, clean, scenes, np.unique(scenes, return_index=True)[1])


def test_the_head_is_ridge_regression_and_its_held_out_estimates_are_refits():
    clean, head = comparison(40), ClassHead(10)
    features, targets = clean.features.double().numpy(), one_hot(clean.classes, 10)
    held_out = head._fit_head(clean, targets)
    oracle = Ridge(alpha=features.var(axis=0).sum())
    np.testing.assert_allclose(head.votes(clean), oracle.fit(features, targets).predict(features), atol=1e-5)
    np.testing.assert_allclose(
        held_out[:1], oracle.fit(features[1:], targets[1:]).predict(features[:1]), atol=1e-5
    )


def test_held_out_doubts_are_like_those_of_new_images_even_with_copies(digits):
    """With as many features as images, a head fits its own images, and their copies, far better."""
    options, scenes, rates = {"noise": 4.0, "width": 200}, np.arange(600) % 200, []
    new = comparison(2_000, seed=99, **options)
    # One fit's rate has a standard deviation of 0.02.
    for seed in range(8):
        test, doubts = fitted(digits.model.recipe, clean := comparison(200, seed, **options)[scenes], scenes)
        rates.append(
            [(test.opinion.doubt(seen) > doubts[:, 0].quantile(0.9)).float().mean() for seen in (new, clean)]
        )
        assert test.agreement == pytest.approx(float(test.opinion.agreement(new).mean()), abs=0.1)
    of_new, of_own = np.mean(rates, axis=0)
    assert of_own < 0.02 < 0.07 < of_new < 0.12


def test_classes_that_are_often_confused_are_disputed_less():
    head, new = ClassHead(10).fit(comparison(1_000, noise=1.0)), comparison(2_000, seed=1, noise=1.0)
    zeros = new[new.classes == 0]
    close, far = (head.doubt(replace(zeros, classes=zeros.classes + other)).median() for other in (1, 5))
    assert head.spreads[1, 0] > head.spreads[5, 0]
    assert close < far / 3


def test_with_protected_classes_only_a_move_out_of_them_is_doubted():
    head, new = ClassHead(10, (4,)).fit(comparison(1_000, noise=0.7)), comparison(500, seed=1, noise=0.7)
    doubts = head.doubt(replace(new, classes=torch.full_like(new.classes, 9)))
    assert doubts[new.classes == 4].min() > doubts[new.classes != 4].quantile(0.99)


@pytest.mark.parametrize("kind", [LabelHead, EmbeddingHead])
def test_another_image_s_labels_or_embedding_are_doubted(kind):
    head, new = kind(3).fit(comparison(600, noise=0.7)), comparison(400, seed=1, noise=0.7)
    new = new[new.classes > 1]
    other = new[torch.arange(len(new.classes)).roll(1)]
    swapped = replace(other, features=new.features)[new.classes % 3 != other.classes % 3]
    assert (head.doubt(swapped) > head.doubt(new).quantile(0.95)).float().mean() > 0.9


def test_a_head_that_cannot_learn_the_classes_gives_way_to_embeddings(digits):
    recipe = replace(digits.model.recipe, labels=tuple(map(str, range(300))))
    assert fitted(recipe, comparison(200, classes=300))[0].opinion.compares == "embeddings"
    assert fitted(digits.model.recipe, comparison(200, noise=30))[0].opinion.compares == "embeddings"


def test_a_head_must_do_better_than_naming_the_commonest_class(digits):
    clean = comparison(400, noise=30)
    for rare in (0, 8):
        classes = (torch.arange(400) < rare).long()
        assert (
            fitted(digits.model.recipe, replace(clean, classes=classes))[0].opinion.compares == "embeddings"
        )


def test_a_rare_class_does_not_take_all_the_false_positives():
    def imbalanced(seed):
        seen = comparison(10_000, seed, noise=1.0)
        return seen[(seen.classes == 2) | ((seen.classes == 3) & (torch.arange(10_000) < 300))]

    head, new = ClassHead(10).fit(imbalanced(0)), imbalanced(1)
    doubts = head.doubt(new)
    limit, rare = doubts.quantile(0.98), new[new.classes == 3]
    assert (doubts[new.classes == 3] > limit).float().mean() < 0.2
    for seen, claimed in ((rare, 2), (new[new.classes == 2], 3)):
        assert (
            head.doubt(replace(seen, classes=torch.full_like(seen.classes, claimed))) > limit
        ).float().mean() > 0.8


@pytest.fixture(scope="module")
def matched(digits):
    test, doubts = fitted(digits.model.recipe, comparison(4_000, noise=1.0))
    sums = np.random.default_rng(0).normal(size=4_000)
    return test.matched_to(sums, doubts, torch.ones(4_000), is_classifier=True), sums, doubts


def test_the_doubt_alone_flags_as_many_clean_images_as_the_sum(matched):
    test, sums, doubts = matched
    limit = np.quantile(sums + test.addition(doubts, torch.ones(4_000)).numpy(), 0.98)
    assert (test.score(doubts) > limit).float().mean() == pytest.approx(0.02, abs=0.003)
    assert torch.equal(test.score(doubts) > limit, test.standardised(doubts[:, 0]) > test.limit(limit))


@given(st.floats(-1e3, 1e3), st.floats(0, 10), st.floats(0, 100))
def test_more_doubt_never_lowers_a_score_and_agreement_pays_for_nothing(matched, doubt, more, confidence):
    test, doubts = matched[0], torch.tensor([[doubt] * 2, [doubt + more] * 2])
    added, alone = test.addition(doubts, torch.full((2,), confidence)), test.score(doubts)
    assert 0 <= added[0] <= added[1]
    assert alone[0] <= alone[1] < np.inf
