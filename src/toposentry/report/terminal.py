"""Summaries for the terminal. Text from users goes through `printable`, and is never read as markup."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from toposentry.detectors import DefaultDetector
from toposentry.report.review import Finding, Review
from toposentry.report.sentries import fit_lines, inspect_rows
from toposentry.report.wording import ALARM_ADVICE, image_name, plural
from toposentry.results import Arrival, Report, Unreadable, printable

if TYPE_CHECKING:
    from toposentry.attacks.folder import Manifest
    from toposentry.sentry import Sentry
    from toposentry.sentry.inspection import SentryInfo

_COLOURS = {
    "attacked": "red",
    "altered": "yellow",
    "clean": "green",
    "incomplete": "yellow",
    "probing": "red",
}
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
        review = Review(report)
        # A clean batch may hold flagged images, and its verdict is then not shown in green.
        colour = _COLOURS[report.verdict] if review.tone == report.verdict else "default"
        verdict = report.verdict.upper(), f"bold {colour}"
        self._console.print(Text.assemble(verdict, "  ", review.title(), "."), soft_wrap=True)
        self.say(" ".join([review.headline(), *review.limits()]))
        self.items("What to do", review.steps())
        self.say(review.tally())
        shown = review.flagged[:_MAX_ROWS]
        for _, findings in groupby(shown, lambda finding: finding.words):
            self._list_flagged(list(findings))
        if more := len(review.flagged) - len(shown):
            self.say(f"... and {more:,} more; --html, --csv or --json lists them.")
        if reasons := {finding.image.reason: finding.reason for finding in shown if finding.image.reason}:
            self.say()
            self.items("Reasons", [f"{name}: {reason.explanation}" for name, reason in reasons.items()])
        self._list_unscored(report.unreadable, report.skipped)

    def arrival(self, arrival: Arrival) -> None:
        """Print an arrival in a stream only if it needs attention: an unreadable file or an alarm."""
        if isinstance(arrival.result, Unreadable):
            self.say(f"Could not read {arrival.result.path}: {arrival.result.reason}")
        elif arrival.alarm:
            alarm = f"ALARM: {arrival.alarm}", f"bold {_COLOURS[arrival.alarm]}"
            place = f", at image {arrival.number:,} ({image_name(arrival.result)}). "
            self._console.print(Text.assemble(alarm, place, ALARM_ADVICE[arrival.alarm]), soft_wrap=True)

    def skipped(self, path: str) -> None:
        """Print that a watched file was skipped, because it is not an image."""
        self.say(f"Skipped {path}, which is no image.")

    def fit(self, sentry: Sentry, path: Path) -> None:
        """Print how a fit used its images, what the user should check, and where the sentry was saved."""
        summary = sentry.summary
        assert summary is not None
        for line in fit_lines(
            summary,
            sentry.model.recipe,
            sentry.protect,
            detector_is_default=isinstance(sentry.fitted.detector, DefaultDetector),
        ):
            self.say(line)
        self._list_unscored(summary.unreadable, summary.skipped)
        pixels = " and pixels of the reference images" if summary.keeps_pixels else ""
        self.say(f"Wrote {path}. It holds a secret key{pixels}: keep it private.")

    def inspect(self, info: SentryInfo) -> None:
        """Print what a `.sentry` file holds."""
        for title, text in inspect_rows(info):
            self.say(f"{title + ':':<16}{text}")

    def attack(self, manifest: Manifest, folder: Path) -> None:
        """Print how often an attack succeeded, and what it wrote to `folder`."""
        successes = sum(image.success for image in manifest.images)
        # An embedding model has no predictions.
        outcome = (
            "changed the prediction"
            if any(one.prediction for one in manifest.images)
            else "moved the embedding away"
        )
        outcome = "left the protected classes" if manifest.settings.protect else outcome
        written = sum(image.path is not None for image in manifest.images)
        budget = f" at {manifest.settings.levels}/255" * ("/255" in manifest.settings.title)
        self.say(
            f"{manifest.settings.attack.upper()}{budget} {outcome} for "
            f"{successes:,} of {plural(len(manifest.images), 'image')}."
        )
        if manifest.evasion:
            self.say(f"It aimed at the sentry too, {manifest.evasion}. Scan the folder to see how it fared.")
        self.say(f"Wrote {plural(written, 'PNG file')} and their manifest to {folder}.")
        self._list_unscored(manifest.unreadable, ())

    def table(self, title: str, lines: Sequence[Sequence[str]], *, style: str = "") -> None:
        """Print a table whose first line is the header. The caller passes its cells through `printable`."""
        table = Table(*(Column(Text(text), overflow="fold") for text in lines[0]), box=None, pad_edge=False)
        for line in lines[1:]:
            table.add_row(*map(Text, line))
        self.say()
        self._console.print(Text(printable(title), style), soft_wrap=True)
        self._console.print(table)

    def items(self, title: str, sentences: Sequence[str]) -> None:
        """Print a title, and a list of sentences under it."""
        self._console.print(Text(f"{title}:", "bold"))
        for sentence in sentences:
            self.say(f"- {sentence}")

    def _list_flagged(self, findings: Sequence[Finding]) -> None:
        """Print images that share a verdict and a certainty. A column with nothing in it is left out."""
        images = [finding.image for finding in findings]
        columns = {
            "p-value": [f"{image.p_value:.2g}" for image in images],
            "reason": [image.reason or "" for image in images],
            "prediction": [image.prediction for image in images],
            "recovered": [image.recovered or "" for image in images],
            "image": list(map(image_name, images)),
        }
        filled = [[name, *map(printable, cells)] for name, cells in columns.items() if any(cells)]
        title = f"{findings[0].words.title} ({findings[0].certainty})"
        self.table(title, list(zip(*filled, strict=True)), style=f"bold {_COLOURS[str(images[0].verdict)]}")

    def _list_unscored(self, unreadable: Sequence[Unreadable], skipped: Sequence[str]) -> None:
        if unreadable:
            self.say(f"Could not read {plural(len(unreadable), 'file')}:")
        for file in unreadable:
            self.say(f"  {file.path}: {file.reason}")
        if skipped:
            names = ", ".join(Path(path).name for path in skipped[:3]) + (", ..." if len(skipped) > 3 else "")
            self.say(f"Skipped {plural(len(skipped), 'non-image file')} ({names}).")
