"""The tables and the figure that an experiment produces, and the files that they are saved in."""

import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toposentry.files import write_atomically
from toposentry.results import printable
from toposentry.stats.intervals import Estimate

Entry = str | int | Estimate | None
SUFFIXES = (".md", ".json", ".png")


@dataclass(frozen=True)
class Table:
    """A titled table of text, counts and estimates.

    An estimate is multiplied by `scale` and shown with `digits` decimals. Its 95% interval follows in
    brackets.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    digits: int = 2
    scale: int = 1

    def markdown(self) -> str:
        """Return the title and the table as Markdown, with special characters escaped."""
        escape = partial(re.sub, r"[\\`*<>\[\]|&]", r"\\\g<0>")
        lines = [list(map(escape, line)) for line in self.texts()]
        lines.insert(1, ["---"] * len(self.columns))
        return f"{escape(printable(self.title))}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def texts(self) -> list[list[str]]:
        """Return every cell as printable text: the header first, and then the rows."""
        return [list(map(self._text, row)) for row in (self.columns, *self.rows)]

    def _text(self, entry: Entry) -> str:
        if isinstance(entry, Estimate):
            value, low, high = (f"{self.scale * part:z.{self.digits}f}" for part in asdict(entry).values())
            return f"{value} ({low} to {high})"
        if isinstance(entry, str):
            return printable(entry)
        return "" if entry is None else f"{entry:,}"


@dataclass(frozen=True)
class ExperimentResult:
    """The tables and the figure of one experiment."""

    tables: Sequence[Table]
    figure: Figure

    def markdown(self) -> str:
        """Return all the tables as Markdown."""
        return "\n".join(table.markdown() for table in self.tables)

    def save(self, stem: Path) -> None:
        """Write the tables to `stem` as `.md` and `.json` files, and the figure as a `.png` file."""
        picture = io.BytesIO()
        self.figure.savefig(picture, format="png", dpi=100)
        numbers = json.dumps([asdict(table) for table in self.tables], indent=1) + "\n"
        contents = self.markdown().encode(), numbers.encode(), picture.getvalue()
        for suffix, content in zip(SUFFIXES, contents, strict=True):
            write_atomically(stem.with_suffix(suffix), content)


def panels(title: str, count: int, columns: int) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` empty plots, `columns` in each row. Return it and the plots."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(3.1 * columns + 1.8, 2.5 * rows + 0.6), layout="constrained")
    figure.suptitle(printable(title), parse_math=False, wrap=True)
    plots = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for plot in plots:
        plot.spines[["top", "right"]].set_visible(False)
    return figure, plots


def colour(number: int) -> tuple[float, float, float, float]:
    """Return the RGBA colour of series `number`. Ten strong colours come first, then their pale forms."""
    return colormaps["tab20"]((2 * number + number // 10) % 20)


def add_legend(figure: Figure) -> None:
    """Add one legend to `figure`, with a single entry for each label that any of its plots uses."""
    legends = (plot.get_legend_handles_labels() for plot in figure.axes)
    entries = {label: handle for legend in legends for handle, label in zip(*legend, strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False)
