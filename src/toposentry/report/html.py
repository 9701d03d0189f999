"""One self-contained HTML page."""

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
    """The page for `report`. It loads nothing from elsewhere and runs no script."""
    cards = [(report.images[card.index], card) for card in report.cards]
    figures = None
    if cards:
        image, card = cards[0]
        figures = {"scores": _embed(score_plot(report), "svg+xml"), "subject": image, "persistence": None}
        if card.cloud is not None:
            plot = persistence_plot(card.cloud, COLOURS[str(image.verdict)])
            figures["persistence"] = _embed(plot, "svg+xml")
    return _render(
        "page",
        report=report,
        wording=wording,
        flagged=len(report.flagged()),
        cards=[(image, card) for image, card in cards if image.verdict != "clean"],
        figures=figures,
        permutations=None if report.statistic is None else _embed(permutation_plot(report), "svg+xml"),
        rows=sorted(report.images, key=suspicion)[:_MAX_ROWS],
    )


def render_tables(
    title: str, notes: Sequence[str], figure: Figure, tables: Mapping[str, Sequence[Sequence[str]]]
) -> str:
    """A page like a scan's, of one figure and of titled tables whose first row is the heading."""
    return _render("tables", title=title, notes=notes, figure=_embed(svg(figure), "svg+xml"), tables=tables)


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
    return _embed(encode(torch.from_numpy(pixels).permute(2, 0, 1), "JPEG", quality=90), "jpeg")


def _embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
