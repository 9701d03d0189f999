"""Experiments written into the docs, as a page of tables and its pictures."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from toposentry.attacks.run import AttackSettings
from toposentry.experiments.plan import Plan
from toposentry.experiments.tables import Outcome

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
    title: str, experiments: Mapping[str, Callable[..., Outcome]], subject: object, runs: Iterable[Run]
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
    (DOCS / name).write_text(introduction + "".join(sections), encoding="utf-8")
