"""Writing measurements into docs/tables and the README, so that nobody copies a figure by hand."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

import tiny
from tiny import sized
from toposentry.attacks.settings import AttackSettings
from toposentry.files import write_atomically
from toposentry.models.loaders.second_models import VARIABLE
from toposentry.report.tables import ExperimentResult

# A benchmark that measures a second model names it. The variable also reaches child processes.
os.environ[VARIABLE] = "none"
ROOT = Path(tiny.FOLDER or Path(__file__).parents[1])
# A heading, the experiment, its settings, and the name of its picture if the docs show it.
Run = tuple[str, str, object, str | None]


def attacks(
    names: str, *levels: int, steps: int | None = 10, at_input_size: bool = True
) -> tuple[AttackSettings, ...]:
    """Return each of the named attacks at each budget, which is given in levels of 1/255."""
    budgets = [f"{sized(level, min(level + 80, 254))}/255" for level in levels]
    return tuple(
        AttackSettings.parse(name, budget, sized(steps, steps and 3), at_input_size=at_input_size, seed=0)
        for name in names.split()
        for budget in budgets
    )


def run_experiments(
    experiments: Mapping[str, Callable[..., ExperimentResult]], subject: object, runs: Iterable[Run]
) -> str:
    """Run a paper's experiments, save their pictures, and return their tables as Markdown."""
    text = ""
    for heading, name, settings, picture in runs:
        result = experiments[name](subject, sized(settings, tiny.shrunk(settings)))
        text += f"\n### {heading}\n\n{result.markdown()}"
        if picture:
            (folder := ROOT / "docs/pictures").mkdir(parents=True, exist_ok=True)
            result.figure.savefig(folder / f"{picture}.png", dpi=80)
    return text.lstrip()


def hardware() -> str:
    """Return a sentence that names what this run is measured on."""
    processor = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"Measured on {' with '.join(processor)}, {threads}, torch {torch.__version__}."


def write_section(name: str, introduction: str, title: str, text: str, *, tuning: bool = False) -> None:
    """Write one section of docs/tables/NAME.md. The page's other sections stay as they are.

    Figures from the `tuning` images do not belong in the docs, and are printed instead.
    """
    if tuning:
        print(f"## {title}\n\n{text}", flush=True)
        return
    page = ROOT / "docs/tables" / f"{name}.md"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    sections = {part.partition("\n")[0]: part for part in old.split("\n## ")[1:]}
    sections[title] = f"{title}\n\n{hardware()}\n\n{text.strip()}\n"
    write_atomically(page, "\n## ".join([introduction, *sections.values()]).encode())


def write_headline(name: str, columns: Sequence[str], row: Sequence[str | None]) -> None:
    """Write one row of the README's table between `<!-- NAME -->` and `<!-- /NAME -->`. Rows are sorted.

    A cell that is None keeps its old text.
    """
    readme = ROOT / "README.md"
    before, table, after = re.split(rf"<!-- /?{name} -->", readme.read_text(encoding="utf-8"))
    rows = [line.strip("| ").split(" | ") for line in table.strip().splitlines()[2:]]
    old = next((other for other in rows if other[0] == row[0]), ["n/a"] * len(row))
    row = [old[index] if cell is None else cell for index, cell in enumerate(row)]
    rows = sorted([row, *(other for other in rows if other[0] != row[0])])
    table = "".join(f"| {' | '.join(line)} |\n" for line in (columns, ["---"] * len(columns), *rows))
    write_atomically(readme, f"{before}<!-- {name} -->\n\n{table}\n<!-- /{name} -->{after}".encode())


def parse_arguments(description: str, names: Sequence[str], *, can_tune: bool = False) -> argparse.Namespace:
    """Read the arguments that all benchmarks on data sets share."""
    return argument_parser(description, names, can_tune=can_tune).parse_args()


def argument_parser(description: str, names: Sequence[str], *, can_tune: bool) -> argparse.ArgumentParser:
    """Return a parser of those arguments, to which a benchmark can add its own."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the sections to write")
    parser.add_argument("--cache", type=Path, default=Path(".cache/toposentry"))
    if can_tune:
        parser.add_argument("--tuning", action="store_true", help="print the tables for the tuning images")
    return parser
