"""Renders results as a single HTML page that needs no other file."""

import base64
from collections.abc import Mapping, Sequence

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from toposentry.arrays import Array
from toposentry.images.convert import encode
from toposentry.report import wording
from toposentry.report.plots import COLOURS, permutation_plot, persistence_plot, score_plot, svg
from toposentry.results import Report, printable, suspicion

_MAX_ROWS = 1_000


def render_html(report: Report) -> str:
    """Render a scan's report as a page for a reviewer.

    The page gives the verdict and what to do about it. It shows the 48 most suspicious flagged images, plots
    the scores, and lists up to 1,000 images. It loads nothing from elsewhere and runs no script. Keep it from
    those who submit images, because scores help an attacker to tune an attack.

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
    cards = [(report.images[card.index], card) for card in report.cards]
    figures = None
    if cards:
        image, card = cards[0]
        figures = {"scores": _data_url(score_plot(report), "svg+xml"), "subject": image, "persistence": None}
        if card.cloud is not None:
            plot = persistence_plot(card.cloud, COLOURS[str(image.verdict)])
            figures["persistence"] = _data_url(plot, "svg+xml")
    return _render(
        "page",
        report=report,
        wording=wording,
        flagged=len(report.flagged()),
        cards=[(image, card) for image, card in cards if image.verdict != "clean"],
        figures=figures,
        permutations=None if report.statistic is None else _data_url(permutation_plot(report), "svg+xml"),
        rows=sorted(report.images, key=suspicion)[:_MAX_ROWS],
    )


def render_tables(
    title: str, notes: Sequence[str], figure: Figure, tables: Mapping[str, Sequence[Sequence[str]]]
) -> str:
    """Return a page with `notes`, one figure and `tables` by title. A table's first row is its header."""
    return _render(
        "tables", title=title, notes=notes, figure=_data_url(svg(figure), "svg+xml"), tables=tables
    )


def _render(name: str, **content: object) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, name=wording.image_name, thumbnail=_thumbnail)
    return environment.get_template(f"{name}.html.jinja").render(colours=COLOURS, **content)


def _thumbnail(pixels: Array) -> str:
    return _data_url(encode(torch.from_numpy(pixels).permute(2, 0, 1), "JPEG", quality=90), "jpeg")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
