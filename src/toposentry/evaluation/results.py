"""What an evaluation found, and its tables, JSON and page. Every estimate is a share, with a 95% interval."""

import json
from dataclasses import asdict, astuple, dataclass, field

from matplotlib.figure import Figure

from toposentry.report.html import render_tables
from toposentry.report.tables import Entry, Table, add_legend, colour, panels
from toposentry.results import printable
from toposentry.stats.intervals import Estimate


@dataclass(frozen=True)
class ImageSetRow:
    """A set of `count` images. Those of an attack are its successes among `tried`."""

    images: str
    is_harmless: bool
    count: int
    tried: int


@dataclass(frozen=True)
class ImageRow:
    """`caught_5` and `caught_1` spend 5% and 1% false alarms on the main score alone, as `auc` and `roc` do.

    `attacked` and `flagged`, which is any verdict but clean, are what `scan` says at the evaluation's alpha.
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
    """Batches of `size`, with `changed` of them from `images` and the rest clean."""

    images: str
    size: int
    changed: int
    detector: str
    attacked: Estimate | None
    flagged: Estimate


@dataclass(frozen=True)
class EvasionRow:
    """After `steps`, `fooled` of the tried images change the prediction. The verdicts are shares of those."""

    attacker: str
    eps: str
    steps: int
    fooled: Estimate
    attacked: Estimate | None
    altered: Estimate | None
    clean: Estimate | None


@dataclass(frozen=True)
class Cost:
    detector: str
    passes: int
    milliseconds: float


@dataclass(frozen=True)
class Evaluation:
    """`fitted` clean images set the detectors up, and the set "Clean" holds others.

    `unmeasured` tells of the attacks that succeeded too seldom.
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
        return {(row.images, row.detector): row for row in self.images}[images, detector]

    def notes(self) -> list[str]:
        return [
            f"Detectors were fitted on {self.fitted:,} clean images and tested on others, at alpha "
            f"{self.alpha:g}.",
            "Figures are percentages with 95% intervals. Flagged means any verdict but clean.",
            "A detector of attacks should call the attacks attacked, and leave the harmless sets alone.",
            *(f"Not measured: {reason}." for reason in self.unmeasured),
        ]

    def tables(self) -> list[Table]:
        sources: list[list[Entry]] = [
            [source.images, "harmless" if source.is_harmless else "attack", source.count, source.tried]
            for source in self.sources
        ]
        verdicts = ["Attacked", "Flagged"]
        parts: list[tuple[str, list[str], list[list[Entry]]]] = [
            ("Sets of images", ["Images", "Kind", "Count", "Tried"], sources),
            (
                "Single images",
                ["Images", "Detector", "AUC", "Caught at 5%", "Caught at 1%", *verdicts],
                [list(vars(row).values())[:-1] for row in self.images],
            ),
            (
                "Batches",
                ["Images", "Size", "Of those", "Detector", *verdicts],
                [list(vars(row).values()) for row in self.batches],
            ),
            (
                "Attackers who know the default detector",
                ["Attacker", "Budget", "Steps", "Fool the model", "Of those: attacked", "Altered", "Clean"],
                [list(vars(row).values()) for row in self.evasions],
            ),
            (
                "Cost of an image",
                ["Detector", "Model passes", "Milliseconds"],
                [[name, passes, f"{time:.3g}"] for name, passes, time in map(astuple, self.costs)],
            ),
        ]
        return [Table(title, columns, rows, digits=1, scale=100) for title, columns, rows in parts if rows]

    def figure(self) -> Figure:
        """The ROC curves, a plot for each set of images."""
        titles = [source.images for source in self.sources[1:]]
        figure, plots = panels("Images caught against false alarms", len(titles), min(3, len(titles)))
        for plot, title in zip(plots, titles, strict=True):
            for number, row in enumerate(row for row in self.images if row.images == title):
                plot.plot(
                    *zip(*row.roc, strict=True),
                    color=colour(number),
                    label=printable(row.detector).replace("$", r"\$"),
                )
            plot.axvline(self.alpha, color="black", linestyle="--", linewidth=0.8)
            plot.set_title(printable(title), parse_math=False, fontsize="medium", wrap=True)
            plot.set_xscale("symlog", linthresh=0.01, linscale=0.4)
            plot.set_xticks([0, 0.01, 0.05, 0.2, 1], ["0", "0.01", "0.05", "0.2", "1"])
            plot.set(xlabel="false alarms", ylabel="caught", xlim=(0, 1), ylim=(-0.02, 1.02))
        add_legend(figure)
        return figure

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        tables = {table.title: table.texts() for table in self.tables()}
        return render_tables(self.title, self.notes(), self.figure(), tables)
