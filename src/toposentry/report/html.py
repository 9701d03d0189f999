"""Renders results as a single HTML page that needs no other file."""

import base64
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from toposentry.report import wording
from toposentry.report.certainty import CERTAINTIES
from toposentry.report.plots import COLOURS, permutation_plot, persistence_plot, score_plot, svg
from toposentry.report.review import Review
from toposentry.report.tables import Table
from toposentry.results import Report, printable
from toposentry.stats.intervals import Estimate

MAX_ROWS = 20_000


def render_html(report: Report) -> str:
    """Render a scan's report as a page for a reviewer who knows no machine learning.

    The page says how many images need a look and what to do. Each flagged image has a card, whose picture is
    blurred until it is clicked. The page lists up to 20,000 images, most suspicious first, and can search and
    filter them. It loads nothing from elsewhere. Keep it from those who submit images, because scores help an
    attacker to tune an attack.

    Args:
        report: The result of `Sentry.scan`.

    Returns:
        The page's HTML.

    Example:
        >>> from toposentry import Sentry
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(130)
        >>> report = Sentry(digits.model).fit(digits.images[:120]).scan(digits.images[120:])
        >>> render_html(report).splitlines()[0]
        '<!doctype html>'
    """
    review = Review(report)
    listed, flagged = review.findings[:MAX_ROWS], review.flagged[:MAX_ROWS]
    pictures = {card.index: _data_url(card.thumbnail, "jpeg") for card in report.cards if card.thumbnail}
    return _render(
        "page",
        report=report,
        review=review,
        listed=listed,
        max_rows=MAX_ROWS,
        pictures=pictures,
        without_picture=sum(finding.index not in pictures for finding in flagged),
        verdicts=Counter(finding.image.verdict for finding in listed if finding.image.verdict),
        certainties=Counter(sorted((finding.certainty for finding in flagged), key=CERTAINTIES.index)),
        reasons=Counter(finding.reason.label for finding in flagged),
        folders=Counter(sorted(_folder(finding.image.path) for finding in listed)),
        plots={name: _data_url(plot, "svg+xml") for name, plot in _plots(report).items()},
        evidence=wording.EVIDENCE,
    )


def render_tables(
    title: str,
    *,
    headline: str,
    findings: Mapping[str, Sequence[str]],
    bars: Mapping[str, Mapping[str, Estimate]],
    notes: Sequence[str],
    tables: Sequence[Table],
    filters: Sequence[str],
    figures: Mapping[str, Figure],
) -> str:
    """Return a page that opens with a conclusion, and goes on to the tables and figures behind it.

    Args:
        title: What was measured.
        headline: The conclusion in one sentence.
        findings: Lists of sentences, by heading.
        bars: Bar charts by heading. Each has a share from 0 to 1 for each of its labels.
        notes: The sentences that explain the tables.
        tables: The tables. A long one can be searched.
        filters: The names of the columns by which a long table can be filtered.
        figures: The figures, by their description for a screen reader.
    """
    plots = {text: _data_url(svg(figure), "svg+xml") for text, figure in figures.items()}
    summary = {"title": title, "headline": headline, "findings": findings, "bars": bars}
    return _render("tables", **summary, notes=notes, tables=tables, filters=filters, plots=plots)


def _plots(report: Report) -> dict[str, bytes]:
    if report.statistic is not None:
        return {"permutations": permutation_plot(report)}
    if not report.judges_images or not report.images:
        return {}
    plots = {"scores": score_plot(report)}
    if report.cards and (card := report.cards[0]).cloud is not None:
        plots["persistence"] = persistence_plot(card.cloud, COLOURS[str(report.images[card.index].verdict)])
    return plots


def _render(name: str, **content: object) -> str:
    return _environment().get_template(f"{name}.html.jinja").render(**content)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, name=wording.image_name, folder=_folder, digest=_digest)
    style, script = ((files(__package__) / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment.globals.update(style=style, script=script, plural=wording.plural, zip=zip)
    return environment


def _folder(path: str) -> str:
    """Return the printable part of `path` up to its last slash of either kind, or "" if it has none."""
    return printable(path[: max(path.rfind("/"), path.rfind("\\")) + 1])


def _digest(source: str) -> str:
    """Return the hash by which the page's Content-Security-Policy allows its own style or script."""
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
