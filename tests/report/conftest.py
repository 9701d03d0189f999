"""Reports and evaluations that are built by hand, so that every kind can be had without a model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from toposentry.evaluation import BatchRow, Cost, Evaluation, ImageRow, ImageSetRow
from toposentry.results import ImageCard, ImageResult, Report
from toposentry.sentry.cards import keep_cards, thumbnail
from toposentry.stats.intervals import share

KINDS = {
    "certain": {
        "verdict": "attacked",
        "p_value": 1.4e-5,
        "score": 60.0,
        "reason": "perturbed",
        "recovered": "dog",
    },
    "chance": {
        "verdict": "attacked",
        "p_value": 0.04,
        "score": 2.0,
        "reason": "disputed",
        "recovered": "fox",
    },
    "altered": {"verdict": "altered", "p_value": 0.01, "score": 0.5, "reason": "unfamiliar"},
    "clean": {"verdict": "clean", "p_value": 0.6, "score": 0.0},
    "unjudged": {},
}


@pytest.fixture(scope="session")
def make_report():
    """Takes each image's kind, alone or with fields to change, and then the report's fields to change."""
    picture = thumbnail(torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0)))

    def make(kinds, **changes):
        images = []
        for number, entry in enumerate(kinds):
            kind, own = (entry, {}) if isinstance(entry, str) else entry
            path = f"uploads/day-{number % 3}/{kind}-{number}.png"
            image = ImageResult(path, "cat", evidence={"novelty": 4.2, "my_own": -1.0}, **KINDS[kind])
            images.append(replace(image, **({"attacked_p_value": own.get("p_value", image.p_value)} | own)))
        flagged = [row for row, image in enumerate(images) if image.verdict in ("attacked", "altered")]
        cards = keep_cards([ImageCard(row, picture, None) for row in flagged], images)
        report = Report(
            verdict="clean", p_value=0.5, alpha=0.05, detector="default", tells_attacks=True, threshold=1.8,
            statistic=None, model="a-model", distinct=len(images), flagged_scenes=len(flagged),
            too_small=False, unreadable=(), skipped=(), images=tuple(images), cards=tuple(cards),
            clean_scores=np.random.default_rng(0).normal(size=400),
        )  # fmt: skip
        return replace(report, **changes)

    return make


@pytest.fixture(scope="session")
def make_evaluation():
    """Takes each detector's rates by set: that of `attacked`, or a pair of it and that of any flag."""

    def make(rates, count=200, **changes):
        def estimate(rate):
            return share(np.arange(count) < round(rate * count))

        titles = dict.fromkeys(title for own in rates.values() for title in own)
        sources = [ImageSetRow(title, title in ("Clean", "JPEG 75"), count, count) for title in titles]
        images, batches = [], []
        for name, own in rates.items():
            for title, rate in own.items():
                attacked, flagged = map(estimate, rate if isinstance(rate, tuple) else (rate, rate))
                if name == "mmd":
                    batches.append(BatchRow(title, 50, 50 * (title != "Clean"), name, None, flagged))
                else:
                    curve = () if title == "Clean" else ((0, 0), (0.05, attacked.value), (1, 1))
                    images.append(ImageRow(title, name, flagged, flagged, None, attacked, flagged, curve))
        costs = tuple(Cost(name, 1, 2.0) for name in rates)
        found = Evaluation(
            "a-model on photos", 0.05, 500, tuple(sources), tuple(images), tuple(batches), (), costs
        )
        return replace(found, **changes)

    return make
