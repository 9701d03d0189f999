"""Tests whether the detectors of Goibert et al. need the under-optimised edges of a network's graph.

Those are the edges of the weights that training changed least. Detectors that use them are compared with
detectors that use as many random edges.
"""

import numpy as np

from toposentry.graphs.selection import RULES
from toposentry.papers.goibert.detection import COMPARISONS, FORMS
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Subject
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, auc

DRAWS = 10
_DETECTORS = ("PD, poster", "Raw Graph, poster", "Raw Graph, class")


def run(subject: Subject, settings: GoibertSettings) -> ExperimentResult:
    """Tabulate and plot the AUC of three graph detectors under each rule for choosing edges."""
    study, rules = subject.study, [rule for rule in RULES if rule != "random"]
    image_sets = [study.image_set(attack, settings.images) for attack in settings.attacks]
    pairs = zip(image_sets, settings.attacks, strict=True)
    noise = [study.noise_like(image_set, attack.at_input_size) for image_set, attack in pairs]
    groups = [study.pool, *noise, *(image_set.changed for image_set in image_sets)]

    def aucs(detector: str, rule: str, seed: int = 0) -> list[Estimate]:
        """Return two AUCs for each attack: against clean images, and against noise."""
        name, options = FORMS[detector]
        clean, *scores = subject.scores((name, {**options, "select": rule}), groups, seed=seed)
        pairs = zip(scores[: len(image_sets)], scores[len(image_sets) :], strict=True)
        return [auc(harmless, attacked) for noisy, attacked in pairs for harmless in (clean, noisy)]

    cases = [(image_set.title, comparison) for image_set in image_sets for comparison in COMPARISONS[:2]]
    title = f"AUC by the edges that are kept: {study.title}"
    figure, plots = panels(title, len(_DETECTORS), len(_DETECTORS))
    rows: list[list[Entry]] = []
    for plot, detector in zip(plots, _DETECTORS, strict=True):
        chosen = [aucs(detector, rule) for rule in rules]
        drawn = np.array([[found.value for found in aucs(detector, "random", seed)] for seed in range(DRAWS)])
        spreads = np.quantile(drawn, [0.5, 0.1, 0.9], axis=0).T.tolist()
        for place, (case, spread) in enumerate(zip(cases, spreads, strict=True)):
            rows.append([detector, *case, *(found[place] for found in chosen), Estimate(*spread)])
            band = [place - 0.35, place + 0.35]
            plot.fill_between(band, *spread[1:], color="0.75", label="random, 10th to 90th")
        for number, (rule, found) in enumerate(zip(rules, chosen, strict=True)):
            places = np.arange(len(cases)) + 0.2 * (number - 1)
            plot.vlines(places, [one.low for one in found], [one.high for one in found], color=colour(number))
            plot.plot(places, [one.value for one in found], "o", color=colour(number), label=rule)
        plot.set_xticks(range(len(cases)), ["\n".join(case) for case in cases], fontsize="small")
        plot.set(title=detector, ylabel="AUC")
    add_legend(figure)
    random = f"random: median of {DRAWS} (10th to 90th percentile)"
    columns = ["Detector", "Attack", "Comparison", *rules, random]
    return ExperimentResult([Table(title, columns, rows, digits=3)], figure)
