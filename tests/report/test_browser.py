"""The two pages, in a real Chromium."""

import os
import re
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from toposentry.report import html
from toposentry.report.html import render_html
from toposentry.report.terminal import Terminal
from toposentry.results import Unreadable

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"width": 390, "height": 844}
MIXED = ["clean", "chance", "altered", "certain", *["clean"] * 16, "certain"]
BROKEN = (Unreadable("uploads/broken.png", "the file is cut short"),)
BATCH = {"threshold": None, "statistic": 2.0, "tells_attacks": False, "detector": "mmd"}
RATES = {"Clean": 0.04, "PGD": 0.99, "FGSM": 0.3, "JPEG 75": 0.05}
HOSTILE = "\"'></b></option></script><img src=x onerror=alert(1)>&amp;\u202e" + "W" * 200
# The lowest contrast ratio of any visible text, as WCAG defines it.
CONTRAST = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((value) => (value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
  const ground = (node, colour = getComputedStyle(node).backgroundColor) =>
    colour === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : colour;
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")]
    .filter((node) => node.checkVisibility() && hasText(node))
    .map((node) => luminance(getComputedStyle(node).color) / luminance(ground(node)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page at a phone's size. Any error, dialog or request for another file fails the test."""
    pages, faults, file = [], [], tmp_path / "page.html"

    def open_page(text, **options):
        file.write_text(text, "utf-8")
        pages.append(page := browser.new_page(**({"viewport": PHONE} | options)))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, faults.append)
        page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


def open_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach((one) => { one.open = true })")


def spills(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def names(page):
    return page.locator("#images li .name b").all_inner_texts()


def is_blurred(picture):
    return "blur" in picture.evaluate("(image) => getComputedStyle(image).filter")


@pytest.mark.parametrize(
    ("kinds", "changes", "tone", "title", "advice"),
    [
        (MIXED, {"verdict": "attacked"}, "attacked", "4 of 21 images need a look", "Hold back the 2 images"),
        (["certain", *["clean"] * 9], {}, "attacked", "1 of 10 images needs a look", "who sent it"),
        (["chance", *["clean"] * 30], {}, "neutral", "1 of 31 images needs a look", "may be chance"),
        (["clean"] * 5, {}, "clean", "No image needs a look", "Nothing."),
        (["altered"] * 5, {"verdict": "altered"}, "altered", "5 of 5 images need a look", "new camera"),
        (["clean"] * 5, {"verdict": "attacked"}, "attacked", "needs a look as a whole", "Do not trust"),
        (
            ["clean"],
            {"verdict": "incomplete", "unreadable": BROKEN},
            "incomplete",
            "1 file could not",
            "repair",
        ),
        ([], {"verdict": "incomplete", "unreadable": BROKEN}, "incomplete", "No image was scanned", "repair"),
        ([], {}, "neutral", "No image was scanned", "right folder"),
        (["unjudged"] * 5, BATCH | {"verdict": "altered"}, "altered", "as a whole", "cannot tell an attack"),
        (["unjudged"] * 5, BATCH, "clean", "shows nothing unusual", "can miss a few"),
        (["clean"], {"protect": ("unsafe", "spam")}, "clean", "No image needs", '"unsafe" or "spam"'),
    ],
)
def test_the_top_says_what_was_found_and_what_to_do(
    show, make_report, capsys, kinds, changes, tone, title, advice
):
    report = make_report(kinds, **changes)
    page = show(render_html(report))
    assert title in page.locator("h1").inner_text()
    assert advice in page.locator(".steps").inner_text()
    assert page.locator(".summary").get_attribute("class").split()[-1] == tone
    assert page.locator(".card").count() == len(report.flagged())
    open_everything(page)
    assert not spills(page)
    text = page.locator("main").inner_text()
    assert ("who sent" in text) == ("certain" in kinds)
    assert all(file.reason in text for file in report.unreadable)
    assert "None" not in text
    Terminal().scan(report)
    printed = capsys.readouterr().out
    assert title in printed
    assert advice in printed


def test_each_kind_of_card_reads_well(show, make_report):
    kinds = [
        (
            "certain",
            {"prediction": "cat, indoor", "recovered": "no label", "frame": 3, "reading": "on black"},
        ),
        ("certain", {"prediction": "", "recovered": None, "reason": "from-the-future"}),
        "chance",
        "altered",
        ("clean", {"trusted": True}),
        *["clean"] * 20,
    ]
    page = show(render_html(make_report(kinds, verdict="attacked")))
    texts = [" ".join(text.split()) for text in page.locator("#images li").all_inner_texts()]
    labelled, unlabelled, chance, altered, trusted = texts[:5]
    assert "Attacked Beyond doubt" in labelled
    assert "(frame 3, on black) The model says cat, indoor Likely right answer no label" in labelled
    assert "Unusual score" in unlabelled
    assert "answer" not in unlabelled
    assert "Possibly attacked May be chance" in chance
    assert "Right answer, if attacked fox A second model disagrees" in chance
    assert "Unlike your usual images" in altered
    assert "trusted" in trusted
    assert not re.search("p-value|Novelty|alpha|embedding", page.locator("main").inner_text())
    page.get_by_text("Technical details").first.click()
    assert "Novelty +4.2 How unlike" in " ".join(page.locator(".card").first.inner_text().split())


@pytest.mark.parametrize("has_script", [True, False])
def test_a_picture_is_blurred_until_it_is_chosen(show, make_report, has_script):
    page = show(render_html(make_report(["certain"] * 70)), java_script_enabled=has_script)
    first, second = (page.locator(".picture").nth(number) for number in (0, 1))
    assert page.locator(".card:visible").count() == (60 if has_script else 70)
    assert page.get_by_label("Search by name").is_visible() == has_script
    assert is_blurred(first.locator("img"))
    first.click()
    assert [is_blurred(one.locator("img")) for one in (first, second)] == [False, True]
    page.emulate_media(media="print")
    assert [one.locator("img").is_visible() for one in (first, second)] == [True, False]


def test_the_page_works_by_keyboard(show, make_report):
    page = show(render_html(make_report([*MIXED, *["clean"] * 50], verdict="attacked")))

    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"the Tab key does not reach {selector}")

    pictures = page.locator(".picture img").all()
    tab_to("[data-reveal]")
    page.keyboard.press("Space")
    assert not any(map(is_blurred, pictures))
    tab_to("[type=search]")
    page.keyboard.type("upl")
    tab_to(".picture input")
    assert page.locator(".picture").first.evaluate("(one) => getComputedStyle(one).outlineStyle") == "solid"
    page.keyboard.press("Space")
    assert list(map(is_blurred, pictures)) == [True, False, False, False]
    tab_to("[data-more]")
    page.keyboard.press("Enter")
    expect(page.locator("#images li").nth(60)).to_be_focused()
    assert len(names(page)) == 71


def test_search_filters_and_sorting(show, make_report):
    page = show(render_html(make_report(MIXED, verdict="attacked")))
    by_severity = ["certain-3.png", "certain-20.png", "chance-1.png", "altered-2.png"]
    assert names(page)[:4] == by_severity
    for label, value, expected in [
        ("Verdict", "attacked", by_severity[:3]),
        ("Certainty", "beyond doubt", by_severity[:2]),
        ("Reason", "Unlike your usual images", by_severity[3:]),
        (
            "Folder",
            "uploads/day-2/",
            ["certain-20.png", "altered-2.png", *(f"clean-{n}.png" for n in range(5, 18, 3))],
        ),
    ]:
        page.get_by_role("combobox", name=label).select_option(value)
        assert names(page) == expected
        page.get_by_text("Clear search").click()
    page.get_by_label("Search by name").fill("DAY-0 cert")
    assert names(page) == ["certain-3.png"]
    page.get_by_role("combobox", name="Verdict").select_option("clean")
    assert page.get_by_role("status").inner_text() == "No image matches."
    page.get_by_text("Clear search").click()
    page.get_by_role("combobox", name="Sort by").select_option("name")
    assert names(page)[:5] == ["certain-3.png", "clean-0.png", "clean-6.png", "clean-9.png", "clean-12.png"]


def test_names_stay_text_and_fit_a_phone(show, make_report, make_evaluation):
    fields = dict.fromkeys(("path", "prediction", "recovered", "reading"), HOSTILE) | {
        "evidence": {HOSTILE: 1}
    }
    report = make_report(
        [("certain", fields), ("clean", fields), "clean"],
        model=HOSTILE,
        detector=HOSTILE,
        protect=(HOSTILE,),
        unreadable=(Unreadable(HOSTILE, HOSTILE),) * 6,
    )
    found = make_evaluation({HOSTILE[:60]: {"Clean": 0, HOSTILE: 1}}, title=HOSTILE, unmeasured=(HOSTILE,))
    for text in (render_html(report), found.to_html()):
        page = show(text)
        open_everything(page)
        assert page.locator("script, img:not([src^='data:'])").count() == 1
        assert HOSTILE.replace("\u202e", r"\u202e") in page.locator("main").inner_text()
        assert not spills(page)


def test_the_policy_blocks_any_other_script(browser, make_report):
    page = browser.new_page()
    page.set_content(
        render_html(make_report([])).replace("<main>", "<main><script>document.title = 'ran'</script>")
    )
    assert page.title() == "No image was scanned - toposentry"
    assert page.locator("html.js").count() == 1
    page.close()


def test_contrast_in_light_and_dark(show, make_report, make_evaluation):
    report = make_report([*MIXED, *["altered"] * 20], verdict="attacked", unreadable=BROKEN)
    for text in (render_html(report), make_evaluation({"default": RATES}).to_html()):
        page, looks = show(text), set()
        open_everything(page)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(CONTRAST) >= 4.5
            plot = page.locator(".plots img").first
            assert plot.evaluate("(image) => image.naturalWidth") > 0
            assert ("invert" in plot.evaluate("(image) => getComputedStyle(image).filter")) == (
                scheme == "dark"
            )
            looks.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(looks) == 2


def test_a_scan_of_10000_images(show, make_report):
    kinds = (
        np.random.default_rng(0).choice(["clean", "chance", "altered"], 9_999, p=[0.9, 0.07, 0.03]).tolist()
    )
    page = show(render_html(make_report([*kinds, "certain"])))
    assert names(page)[0] == "certain-9999.png"
    assert page.get_by_role("status").inner_text() == "Showing 60 of 10,000 images."
    start = time.perf_counter()
    page.locator("[type=search]").fill("-7777.")
    assert names(page) == [f"{kinds[7777]}-7777.png"]
    page.locator("[type=search]").fill("")
    page.locator("[data-filter=verdict]").select_option("altered")
    assert page.locator("[role=status]").inner_text() == f"Showing 60 of {kinds.count('altered')} images."
    # This only catches a page that lays out all its rows, and leaves room for a busy machine.
    assert time.perf_counter() - start < 10


def test_the_page_says_what_it_leaves_out(show, make_report, monkeypatch):
    monkeypatch.setattr(html, "MAX_ROWS", 5)
    report = make_report(MIXED)
    page = show(render_html(replace(report, cards=report.cards[:1])))
    assert "Only the first 5 images" in page.locator("#images").inner_text()
    assert "no picture or technical details for 3 flagged images" in page.locator("#images").inner_text()
    assert (len(names(page)), page.locator(".no-picture").count()) == (5, 3)


def test_an_evaluation_opens_with_its_conclusion_and_filters_10000_rows(show, make_evaluation):
    found = make_evaluation({"default": RATES, "mmd": RATES})
    found = replace(
        found, batches=tuple(replace(row, size=size) for size in range(2_500) for row in found.batches)
    )
    page, conclusion = show(found.to_html()), found.conclusion()
    assert page.locator("h1").inner_text() == conclusion.headline
    sentences = [sentence for section in conclusion.sections().values() for sentence in section]
    assert page.locator(".conclusion li").all_inner_texts() == sentences
    batches = page.locator("details").nth(2)
    batches.locator("summary").press("Enter")
    assert batches.locator("[role=status]").inner_text() == "Showing 60 of 10,000 rows."
    batches.locator("select").first.select_option("FGSM")
    batches.locator("[type=search]").fill("2,499")
    assert batches.locator("tbody tr td").all_inner_texts()[:2] == ["FGSM", "2,499"]
    assert batches.locator("tbody tr").count() == 1
    open_everything(page)
    for width in (390, 1_000):
        page.set_viewport_size({"width": width, "height": 800})
        assert not spills(page)
