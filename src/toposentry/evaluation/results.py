"""The results of an evaluation, and their tables, JSON and HTML page.

Each `Estimate` is a share from 0 to 1. It has a `value`, and a 95% interval from `low` to `high`.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toposentry.evaluation.conclusion import Conclusion, conclude
from toposentry.report.html import render_tables
from toposentry.report.tables import Entry, Table, add_legend, colour, panels
from toposentry.results import printable
from toposentry.stats.intervals import Estimate


@dataclass(frozen=True)
class ImageSetRow:
    """One set of images that the detectors were tested on.

    Attributes:
        images: The title of the set, such as "Clean", "PGD 4/255" or "JPEG 75".
        is_harmless: Whether the images are clean or harmlessly changed, and not attacked.
        count: The number of images in the set. For an attack, these are the images that fooled the model.
        tried: The number of images that were attacked to get them. For a harmless set it equals `count`.
    """

    images: str
    is_harmless: bool
    count: int
    tried: int


@dataclass(frozen=True)
class ImageRow:
    """How one detector judged the single images of one set.

    A detector may give an image two scores: its main score, and a second one that tells the verdicts
    `attacked` and `altered` apart. `auc`, `caught_5`, `caught_1` and `roc` use only the main score.
    `attacked` and `flagged` count the verdicts that `Sentry.scan` would give, which use both scores.

    Attributes:
        images: The title of the set of images.
        detector: The detector's name.
        auc: The area under the ROC curve, against the clean images. It is None for the clean images
            themselves.
        caught_5: The share of images caught at a false positive rate of 5%. It is None if there are too few
            calibration images for that rate.
        caught_1: The same at a false positive rate of 1%.
        attacked: The share of images that are called attacked, at the evaluation's alpha.
        flagged: The share of images that get any verdict but clean, at the evaluation's alpha.
        roc: The ROC curve, as (false positive rate, true positive rate) pairs. It is empty for the clean
            images.
    """

    images: str
    detector: str
    auc: Estimate | None
    caught_5: Estimate | None
    caught_1: Estimate | None
    attacked: Estimate
    flagged: Estimate
    roc: tuple[tuple[float, float], ...] = field(repr=False)


@dataclass(frozen=True)
class BatchRow:
    """How one detector judged batches of one size, with a given number of attacked or altered images.

    Attributes:
        images: The title of the set that the changed images come from. "One class" means clean batches in
            which every image has the same predicted class.
        size: The number of images in each batch.
        changed: How many of them come from that set. The others are clean.
        detector: The detector's name.
        attacked: The share of batches that are called attacked. It is None for a detector that tests only
            whole batches, because such a detector cannot tell an attack from another change.
        flagged: The share of batches that get any verdict but clean.
    """

    images: str
    size: int
    changed: int
    detector: str
    attacked: Estimate | None
    flagged: Estimate


@dataclass(frozen=True)
class EvasionRow:
    """How an attacker who knows the default detector fared after some number of steps.

    The three verdicts are shares of the images that fooled the model, and are None if no image did.

    Attributes:
        attacker: The attacker's title, such as "With the key". That key is the sentry's secret, which seeds
            the detector's random transformations of each image.
        eps: The most that the attacker may change a pixel value, such as "4/255".
        steps: The number of steps taken so far.
        fooled: The share of the attacked images that changed the model's prediction.
        attacked: The share of those that are called attacked.
        altered: The share of those that are called altered.
        clean: The share of those that are called clean, which is what the attacker wants.
    """

    attacker: str
    eps: str
    steps: int
    fooled: Estimate
    attacked: Estimate | None
    altered: Estimate | None
    clean: Estimate | None


@dataclass(frozen=True)
class Cost:
    """What one detector costs per image.

    Attributes:
        detector: The detector's name.
        passes: The number of model passes per image.
        milliseconds: The time per image, measured over one batch and without reading files.
    """

    detector: str
    passes: int
    milliseconds: float


@dataclass(frozen=True)
class Evaluation:
    """Everything that `evaluate` measured.

    Each rate is a share from 0 to 1. It has a `value`, and a 95% interval from `low` to `high`.

    Attributes:
        title: The names of the model and of the data set.
        alpha: The false positive rate at which verdicts were given.
        fitted: The number of clean images that the detectors were fitted on. They are not among the test
            images of the set "Clean".
        sources: One row for each set of images.
        images: One row for each set of images and per-image detector.
        batches: One row for each set of images, batch size, number of changed images, and detector.
        evasions: One row for each attacker who knows the default detector, and number of steps.
        costs: One row for each detector.
        unmeasured: One message for each attack that fooled the model too seldom to estimate any rate.
    """

    title: str
    alpha: float
    fitted: int
    sources: tuple[ImageSetRow, ...]
    images: tuple[ImageRow, ...]
    batches: tuple[BatchRow, ...]
    evasions: tuple[EvasionRow, ...]
    costs: tuple[Cost, ...]
    unmeasured: tuple[str, ...] = ()

    def row(self, images: str, detector: str) -> ImageRow:
        """Look up how one detector judged the single images of one set.

        Args:
            images: The title of the set, such as "Clean" or "PGD 4/255".
            detector: The detector's name.

        Returns:
            The row of `images` with that title and detector.
        """
        return {(row.images, row.detector): row for row in self.images}[images, detector]

    def conclusion(self) -> Conclusion:
        """Return what is caught, what is not, and what to change, in sentences derived from the rows."""
        return conclude(self)

    def notes(self) -> list[str]:
        """Return the sentences that explain the tables and name any attack that was not measured."""
        return [
            f"Detectors were fitted on {self.fitted:,} clean images and tested on others, at alpha "
            f"{self.alpha:g}.",
            "Figures are percentages with 95% intervals. Flagged means any verdict but clean.",
            "A detector of attacks should call the attacks attacked, and leave the harmless sets alone.",
            *(f"Not measured: {reason}." for reason in self.unmeasured),
        ]

    def tables(self) -> list[Table]:
        """Return the tables that have any rows, with the rates shown as percentages."""
        tables = []

        def add(title: str, columns: list[str], rows: Iterable[Iterable[Entry]]) -> None:
            # The ROC curve, which ends an image's row, has no column.
            if lines := [list(row)[: len(columns)] for row in rows]:
                tables.append(Table(title, columns, lines, digits=1, scale=100))

        def values(rows: Iterable[object]) -> Iterable[Iterable[Entry]]:
            return (vars(row).values() for row in rows)

        kinds, verdicts = ("attack", "harmless"), ["Attacked", "Flagged"]
        sources = ((row.images, kinds[row.is_harmless], row.count, row.tried) for row in self.sources)
        add("Sets of images", ["Images", "Kind", "Count", "Tried"], sources)
        columns = ["Images", "Detector", "AUC", "Caught at 5%", "Caught at 1%", *verdicts]
        add("Single images", columns, values(self.images))
        add("Batches", ["Images", "Size", "Of those", "Detector", *verdicts], values(self.batches))
        columns = ["Attacker", "Budget", "Steps", "Fool the model", "Of those: attacked", "Altered", "Clean"]
        add("Attackers who know the default detector", columns, values(self.evasions))
        costs = ((row.detector, row.passes, f"{row.milliseconds:.3g}") for row in self.costs)
        add("Cost of an image", ["Detector", "Model passes", "Milliseconds"], costs)
        return tables

    def figure(self) -> Figure:
        """Return a Matplotlib figure of the ROC curves, with one plot for each set of changed images."""
        titles = [source.images for source in self.sources[1:]]
        figure, plots = panels("Images caught against false alarms", len(titles), min(3, len(titles)))
        for plot, title in zip(plots, titles, strict=True):
            self._draw_curves(plot, title)
        add_legend(figure)
        return figure

    def _draw_curves(self, plot: Axes, title: str) -> None:
        for number, row in enumerate(row for row in self.images if row.images == title):
            label = printable(row.detector).replace("$", r"\$")
            plot.plot(*zip(*row.roc, strict=True), color=colour(number), label=label)
        plot.axvline(self.alpha, color="black", linestyle="--", linewidth=0.8)
        plot.set_title(printable(title), parse_math=False, fontsize="medium", wrap=True)
        plot.set_xscale("symlog", linthresh=0.01, linscale=0.4)
        plot.set_xticks([0, 0.01, 0.05, 0.2, 1], ["0", "0.01", "0.05", "0.2", "1"])
        plot.set(xlabel="false alarms", ylabel="caught", xlim=(0, 1), ylim=(-0.02, 1.02))

    def to_json(self) -> str:
        """Return the conclusion and every attribute as JSON text."""
        content = {"conclusion": asdict(self.conclusion()), **asdict(self)}
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """Return a self-contained HTML page with the conclusion, the tables and the ROC curves."""
        # Each set has a figure of its own, so that the page can stack them on a narrow screen.
        figures = {}
        for title in dict.fromkeys(row.images for row in self.images if row.roc):
            figure = figures[f"ROC curves for {title}"] = Figure(figsize=(3.9, 3.6), layout="constrained")
            self._draw_curves(figure.subplots(), title)
            figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
        conclusion = self.conclusion()
        bars = {
            "Attacks caught (higher is better)": conclusion.attack_rates,
            "Harmless sets flagged (lower is better)": conclusion.harmless_rates,
        }
        return render_tables(
            self.title,
            headline=conclusion.headline,
            findings=conclusion.sections(),
            bars={heading: rates for heading, rates in bars.items() if rates},
            notes=self.notes(),
            tables=self.tables(),
            filters=("Images", "Detector", "Size", "Attacker"),
            figures=figures,
        )
