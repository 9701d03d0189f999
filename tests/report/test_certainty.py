from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import false_discovery_control

from toposentry.report.certainty import certainties
from toposentry.results import ImageCard, ImageResult
from toposentry.sentry import cards
from toposentry.sentry.calibration import Calibration, Policy


def scanned(make_report, clean, scores, **changes):
    """A report whose p-values come from a real calibration on the `clean` scores."""
    calibration = Calibration(np.stack([clean, clean]), Policy(has_light_tail=True))
    judged = calibration.judge_images(np.stack([scores, np.full_like(scores, -9)]))
    images = tuple(
        ImageResult("", "", own.verdict(0.05), own.p_value, score, attacked_p_value=own.attacked_p_value)
        for own, score in zip(judged, scores.tolist(), strict=True)
    )
    return make_report([], images=images, clean_scores=clean, **changes)


def test_clean_scans_of_10000_are_not_beyond_doubt_and_one_attack_among_them_is(make_report):
    random, false_certainties = np.random.default_rng(0), 0
    for _ in range(20):
        # An exponential tail is as heavy as the fitted tail expects real scores to be.
        clean, scores = random.exponential(size=800), random.exponential(size=10_000)
        attack, *rest = certainties(scanned(make_report, clean, np.append(40, scores)))
        assert attack == "beyond doubt"
        assert rest.count("may be chance") > 200
        false_certainties += rest.count("beyond doubt")
    assert false_certainties == 0


def test_a_score_means_less_in_a_larger_scan(make_report):
    clean = np.random.default_rng(0).exponential(size=800)
    small, large = (scanned(make_report, clean, np.append(15.0, np.zeros(size))) for size in (9, 9_999))
    assert (certainties(small)[0], certainties(large)[0]) == ("beyond doubt", "may be chance")


def test_the_middle_level_is_benjamini_hochberg_and_needs_the_batch_test(make_report):
    p_values = np.append(np.geomspace(2e-4, 0.05, 40), np.ones(160))
    kinds = [("chance", {"p_value": p}) if p < 1 else "clean" for p in p_values]
    selected = [
        level == "unlikely to be chance" for level in certainties(make_report(kinds, verdict="attacked"))
    ]
    assert selected == (false_discovery_control(p_values) <= 0.1).tolist()
    assert 0 < sum(selected) < 40
    assert set(certainties(make_report(kinds))) == {"may be chance", None}


def test_strong_attacks_lend_no_credit_to_a_chance_flag(make_report):
    report = make_report(["certain"] * 95 + ["chance"] + ["clean"] * 4, verdict="attacked")
    assert certainties(report)[94:97] == ["beyond doubt", "may be chance", None]


def test_a_low_p_value_for_altered_is_no_evidence_of_an_attack(make_report):
    kinds = [("chance", {"p_value": 1e-5, "attacked_p_value": 0.04}), ("altered", {"p_value": 1e-5})]
    assert certainties(make_report([*kinds, *["clean"] * 8])) == ["may be chance"] * 2 + [None] * 8


def test_real_attacks_are_not_put_down_to_chance(sentry, clean, attacked):
    # Weaker attacks on these tiny digits score no higher than the highest clean one, and so may be chance.
    levels = certainties(sentry.scan([attacked[:5], clean]))
    assert set(levels[:5]) <= {"beyond doubt", "unlikely to be chance"}
    assert set(levels[5:]) == {None, "may be chance"}


def test_every_flagged_image_has_a_card_and_only_the_first_a_cloud(sentry, attacked):
    report = sentry.scan([attacked] * 4)
    assert len(report.flagged()) > 48
    assert [report.images[card.index] for card in report.cards] == report.flagged()
    assert [card.cloud is not None for card in report.cards] == [True] + [False] * (len(report.cards) - 1)


@pytest.mark.parametrize(("limit", "value"), [("MAX_CARDS", 3), ("MAX_THUMBNAIL_BYTES", 35)])
def test_past_a_limit_the_most_suspicious_cards_stay(make_report, monkeypatch, limit, value):
    monkeypatch.setattr(cards, limit, value)
    (image,) = make_report(["certain"]).images
    images, kept = [replace(image, score=score) for score in (5, 9, 1, 7, 8, 2)], []
    for row in range(len(images)):
        kept = cards.keep_cards([*kept, ImageCard(row, bytes(10), None)], images)
    assert [card.index for card in kept] == [1, 4, 3]
