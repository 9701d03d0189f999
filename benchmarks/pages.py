"""Experiments written into the docs, as a page of tables and its pictures."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from toposentry.attacks.run import AttackSettings
from toposentry.evaluation.plan import Plan
from toposentry.report.tables import ExperimentResult

DOCS = Path(__file__).parents[1] / "docs"
# A heading, the experiment, its plan, and the name of its picture if the docs show it.
Run = tuple[str, str, Plan, str | None]


def attacks(
    names: str, *levels: int, steps: int | None = 10, at_input_size: bool = True
) -> tuple[AttackSettings, ...]:
    return tuple(
        AttackSettings.parse(name, f"{level}/255", steps, at_input_size=at_input_size, seed=0)
        for name in names.split()
        for level in levels
    )


def write_section(
    title: str,
    experiments: Mapping[str, Callable[..., ExperimentResult]],
    subject: object,
    runs: Iterable[Run],
) -> str:
    """Saves the pictures, and gives the text."""
    text = f"\n## {title}\n"
    for heading, name, plan, picture in runs:
        outcome = experiments[name](subject, plan)
        text += f"\n### {heading}\n\n{outcome.markdown()}"
        if picture:
            outcome.figure.savefig(DOCS / "pictures" / f"{picture}.png", dpi=80)
    return text


def write_page(name: str, introduction: str, sections: Iterable[str]) -> None:
    """Sections that were not run stay as they are."""
    page, sections = DOCS / name, list(sections)
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    found = {text.partition("\n")[0]: text for part in (old, *sections) for text in part.split("\n## ")[1:]}
    text = "".join(f"\n## {found[title]}" for title in found)
    page.write_text(introduction + text, encoding="utf-8")


def parse_arguments(description: str, names: Sequence[str], *, can_tune: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the sections to write")
    parser.add_argument("--cache", type=Path, default=Path(".cache/toposentry"))
    if can_tune:
        parser.add_argument("--tuning", action="store_true", help="print the tables for the tuning images")
    return parser.parse_args()
