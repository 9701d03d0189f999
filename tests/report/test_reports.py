import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from toposentry.report.html import render_html
from toposentry.report.terminal import Terminal
from toposentry.results import Unreadable

HOSTILE = '=1+1<script>alert("x")</script>[red]\x1b[2J\n\udcff$\\alpha$.png'
SHOWN = r'=1+1<script>alert("x")</script>[red]\x1b[2J\n\udcff$\alpha$.png'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(sentry, clean, attacked):
    return sentry.scan([attacked[:6], clean[:10]])


@pytest.fixture(scope="module")
def hostile(report):
    images = tuple(
        replace(image, path=HOSTILE, prediction=HOSTILE, recovered=HOSTILE) for image in report.images
    )
    return replace(report, images=images, model=HOSTILE, unreadable=(Unreadable(HOSTILE, HOSTILE),))


def test_json_and_csv_hold_every_image_in_order(report):
    content, rows = json.loads(report.to_json()), list(csv.DictReader(io.StringIO(report.to_csv())))
    assert (content["verdict"], content["p_value"], content["alpha"]) == ("attacked", report.p_value, 0.05)
    for image, entry, row in zip(report.images, content["images"], rows, strict=True):
        for name in ("path", "prediction", "verdict", "p_value", "score"):
            assert entry[name] == getattr(image, name)
            assert row[name] == str(getattr(image, name))


def test_the_page_is_self_contained(report):
    page = Page(render_html(report))
    # Beside the pictures, there are two plots and the tab's icon.
    assert len(page.sources) == len(report.flagged()) + 3
    assert all(source.startswith("data:image/") for source in page.sources)
    assert "crafted to fool" in page.text


def test_the_page_of_a_batch_without_a_readable_image(sentry, tmp_path):
    (tmp_path / "bad.png").touch()
    assert "bad.png" in Page(render_html(sentry.scan(tmp_path))).text


def test_names_stay_text_on_the_page(hostile):
    page = Page(render_html(hostile))
    assert page.tags.count("script") == 1
    assert SHOWN in page.text


def test_names_stay_text_in_a_spreadsheet(hostile):
    rows = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert {row["path"] for row in rows} == {"'" + SHOWN}
    assert rows[-1]["verdict"] == "unreadable"


def test_names_stay_text_in_the_terminal(hostile, capsys):
    Terminal().scan(hostile)
    output = capsys.readouterr().out
    assert "\x1b[2J" not in output
    assert output.count(SHOWN) == 3 * len(hostile.flagged()) + 2


def test_json_keeps_names_exactly(hostile):
    assert json.loads(hostile.to_json().encode())["images"][0]["path"] == HOSTILE
