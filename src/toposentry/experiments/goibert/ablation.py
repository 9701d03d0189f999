"""Under-optimised edges against as many random ones."""

import numpy as np

from toposentry.experiments.goibert.detection import COMPARISONS, FORMS
from toposentry.experiments.goibert.subject import Subject
from toposentry.experiments.plan import Plan
from toposentry.experiments.tables import Entry, Outcome, Table, add_legend, colour, panels
from toposentry.models.selection import RULES
from toposentry.stats.intervals import Estimate, auc

DRAWS = 10
_DETECTORS = ("PD, poster", "Raw Graph, poster", "Raw Graph, class")


def run(subject: Subject, plan: Plan) -> Outcome:
    study, rules = subject.study, [rule for rule in RULES if rule != "random"]
    cells = [study.cell(settings, plan.images) for settings in plan.attacks]
    noise = [
        study.noise_like(cell, settings.at_input_size)
        for cell, settings in zip(cells, plan.attacks, strict=True)
    ]
    groups = [study.pool, *noise, *(cell.changed for cell in cells)]

    def aucs(detector: str, rule: str, seed: int = 0) -> list[Estimate]:
        """For each cell, against clean images and against noise."""
        name, settings = FORMS[detector]
        clean, *scores = subject.scores((name, {**settings, "select": rule}), groups, seed=seed)
        pairs = zip(scores[: len(cells)], scores[len(cells) :], strict=True)
        return [auc(harmless, attacked) for noisy, attacked in pairs for harmless in (clean, noisy)]

    cases = [(cell.title, comparison) for cell in cells for comparison in COMPARISONS[:2]]
    figure, plots = panels(f"AUC by the edges that are kept: {study.title}", len(_DETECTORS), len(_DETECTORS))
    rows: list[list[Entry]] = []
    for plot, detector in zip(plots, _DETECTORS, strict=True):
        chosen = [aucs(detector, rule) for rule in rules]
        drawn = np.array([[found.value for found in aucs(detector, "random", seed)] for seed in range(DRAWS)])
        spreads = np.quantile(drawn, [0.5, 0.1, 0.9], axis=0).T.tolist()
        for place, (case, spread) in enumerate(zip(cases, spreads, strict=True)):
            rows.append([detector, *case, *(found[place] for found in chosen), Estimate(*spread)])
            plot.fill_between(
                [place - 0.35, place + 0.35], *spread[1:], color="0.75", label="random, 10th to 90th"
            )
        for number, (rule, found) in enumerate(zip(rules, chosen, strict=True)):
            places = np.arange(len(cases)) + 0.2 * (number - 1)
            plot.vlines(places, [one.low for one in found], [one.high for one in found], color=colour(number))
            plot.plot(places, [one.value for one in found], "o", color=colour(number), label=rule)
        plot.set_xticks(range(len(cases)), ["\n".join(case) for case in cases], fontsize="small")
        plot.set(title=detector, ylabel="AUC")
    add_legend(figure)
    columns = [
        "Detector",
        "Attack",
        "Comparison",
        *rules,
        f"random: median of {DRAWS} (10th to 90th percentile)",
    ]
    return Outcome([Table(f"AUC by the edges that are kept: {study.title}", columns, rows, digits=3)], figure)
