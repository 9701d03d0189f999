"""Summaries for the terminal. Text from users goes through `printable`, and is never read as markup."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from toposentry.models import ModelRecipe
from toposentry.report.wording import NEXT_STEPS, advice, headline, image_name, plural, tally
from toposentry.results import Arrival, FitSummary, Report, Unreadable, printable
from toposentry.sentry.calibration import DEFAULT_ALPHA, round_up

if TYPE_CHECKING:
    from toposentry.attacks.folder import Manifest

_COLOURS = {"attacked": "red", "altered": "yellow", "clean": "green", "incomplete": "yellow"}
_MAX_ROWS = 20


class Terminal:
    """Prints the summary of each command, to standard output or to standard error."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            # A path folded over two lines could not be searched for in a log.
            self._console.width = 10_000

    def say(self, text: str = "") -> None:
        """Print one line of plain text."""
        self._console.print(printable(text), soft_wrap=True)

    def scan(self, report: Report) -> None:
        """Print a scan's verdict, what to do about it, and the most suspicious images."""
        verdict = report.verdict.upper(), f"bold {_COLOURS[report.verdict]}"
        self._console.print(Text.assemble(verdict, "  ", headline(report)), soft_wrap=True)
        self.say(advice(report))
        self.say(tally(report))
        if flagged := report.flagged():
            numbers = (Column(title, justify="right", no_wrap=True) for title in ("p-value", "score"))
            texts = (Column(title, overflow="fold") for title in ("prediction", "image"))
            table = Table(Column("verdict", no_wrap=True), *numbers, *texts, box=None, pad_edge=False)
            for image in flagged[:_MAX_ROWS]:
                table.add_row(
                    Text(str(image.verdict), f"bold {_COLOURS[str(image.verdict)]}"),
                    f"{image.p_value:.2g}",
                    f"{image.score:.2f}",
                    Text(printable(image.prediction)),
                    Text(image_name(image)),
                )
            self.say()
            self._console.print(table)
            if len(flagged) > _MAX_ROWS:
                self.say(f"... and {len(flagged) - _MAX_ROWS:,} more; --csv or --json lists every image.")
        self._list_unscored(report.unreadable, report.skipped)

    def arrival(self, arrival: Arrival) -> None:
        """Print an arrival in a stream only if it needs attention: an unreadable file or an alarm."""
        if isinstance(arrival.result, Unreadable):
            self.say(f"Could not read {arrival.result.path}: {arrival.result.reason}")
        elif arrival.alarm:
            alarm = f"ALARM: {arrival.alarm}", f"bold {_COLOURS[arrival.alarm]}"
            place = f", at image {arrival.number:,} ({image_name(arrival.result)}). "
            self._console.print(Text.assemble(alarm, place, NEXT_STEPS[arrival.alarm]), soft_wrap=True)

    def skipped(self, path: str) -> None:
        """Print that a watched file was skipped, because it is not an image."""
        self.say(f"Skipped {path}, which is no image.")

    def fit(self, summary: FitSummary, recipe: ModelRecipe, path: Path) -> None:
        """Print how a fit used its images, what the user should check, and where the sentry was saved."""
        uses = {
            "for reference": summary.reference,
            "for calibration": summary.calibration,
            "as the holdout": summary.holdout,
            "to train against as many attacked ones": summary.training,
            "not needed": summary.unused,
        }
        parts = ", ".join(f"{count:,} {use}" for use, count in uses.items() if count)
        self.say(f"Fitted on {sum(uses.values()):,} clean images ({parts}).")
        precision = recipe.precision + " with int8 views" * recipe.int8_views
        self.say(
            f"Model: {recipe.source.name}, {len(recipe.labels):,} classes, {precision}, "
            f"hidden layer {recipe.layers.hidden}."
        )
        if summary.duplicates:
            self.say(f"Left out {plural(summary.duplicates, 'repeated or nearly repeated image')}.")
        if summary.set_aside:
            self.say(
                f"Set aside {plural(len(summary.set_aside), 'image')} with scores as high as an attack's:"
            )
        for name in summary.set_aside:
            self.say(f"  {name}")
        for name in summary.trusted:
            self.say(f"Copies of {name} will pass as clean, as it is common or blank. Check that image.")
        if summary.accuracy is not None:
            self.say(f"The model's accuracy on these images: {summary.accuracy:.1%}.")
        if not summary.tells_attacks:
            self.say(
                "This detector cannot tell an attack from a harmless change, so it will say altered for both."
            )
        smallest = round_up(summary.smallest_alpha)
        caution = f" The default is {DEFAULT_ALPHA}, so add images or give scan --alpha."
        self.say(f"Smallest alpha supported: {smallest:g}.{caution if smallest > DEFAULT_ALPHA else ''}")
        self._list_unscored(summary.unreadable, summary.skipped)
        pixels = " and pixels of the reference images" if summary.keeps_pixels else ""
        self.say(f"Wrote {path}. It holds a secret key{pixels}: keep it private.")

    def attack(self, manifest: Manifest, folder: Path) -> None:
        """Print how often an attack succeeded, and what it wrote to `folder`."""
        successes = sum(image.success for image in manifest.images)
        written = sum(image.path is not None for image in manifest.images)
        self.say(
            f"{manifest.settings.attack.upper()} at {manifest.settings.levels}/255 changed the prediction "
            f"for {successes:,} of {plural(len(manifest.images), 'image')}."
        )
        if manifest.evasion:
            self.say(f"It aimed at the sentry too, {manifest.evasion}. Scan the folder to see how it fared.")
        self.say(f"Wrote {plural(written, 'PNG file')} and their manifest to {folder}.")
        self._list_unscored(manifest.unreadable, ())

    def table(self, title: str, lines: Sequence[Sequence[str]]) -> None:
        """Print a table whose first line is the header. The caller passes its cells through `printable`."""
        table = Table(*(Column(Text(text), overflow="fold") for text in lines[0]), box=None, pad_edge=False)
        for line in lines[1:]:
            table.add_row(*map(Text, line))
        self.say()
        self.say(title)
        self._console.print(table)

    def _list_unscored(self, unreadable: Sequence[Unreadable], skipped: Sequence[str]) -> None:
        if unreadable:
            self.say(f"Could not read {plural(len(unreadable), 'file')}:")
        for file in unreadable:
            self.say(f"  {file.path}: {file.reason}")
        if skipped:
            names = ", ".join(Path(path).name for path in skipped[:3]) + (", ..." if len(skipped) > 3 else "")
            self.say(f"Skipped {plural(len(skipped), 'non-image file')} ({names}).")
