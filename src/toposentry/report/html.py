"""One self-contained HTML page."""

import base64

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from toposentry.arrays import Array
from toposentry.images.convert import encode
from toposentry.report import wording
from toposentry.report.plots import COLOURS, permutation_plot, persistence_plot, score_plot
from toposentry.results import Report, printable, suspicion

_MOST_ROWS = 1_000


def render_html(report: Report) -> str:
    """The page for `report`. It loads nothing from elsewhere and runs no script."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, name=wording.image_name, thumbnail=_thumbnail)
    exhibits = [(report.images[exhibit.index], exhibit) for exhibit in report.exhibits]
    figures = None
    if exhibits:
        image, exhibit = exhibits[0]
        figures = {
            "scores": _embed(score_plot(report), "svg+xml"),
            "persistence": _embed(persistence_plot(exhibit.cloud, COLOURS[str(image.verdict)]), "svg+xml"),
            "subject": image,
        }
    return environment.get_template("page.html.jinja").render(
        report=report,
        wording=wording,
        colours=COLOURS,
        flagged=len(report.flagged()),
        cards=[(image, exhibit) for image, exhibit in exhibits if image.verdict != "clean"],
        figures=figures,
        permutations=None if report.statistic is None else _embed(permutation_plot(report), "svg+xml"),
        rows=sorted(report.images, key=suspicion)[:_MOST_ROWS],
    )


def _thumbnail(pixels: Array) -> str:
    return _embed(encode(torch.from_numpy(pixels).permute(2, 0, 1), "JPEG", quality=90), "jpeg")


def _embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
