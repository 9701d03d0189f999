"""Write the reference page of the commands from their own help. `make docs` runs this."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import typer

from toposentry.cli.app import app

PAGE = Path(__file__).parent / "reference" / "commands.md"
INTRODUCTION = """# Commands

`make docs` writes this page from `toposentry COMMAND --help`. [Images](images.md) and [Models](models.md) say
what `IMAGES` and `MODEL` may be, and [Reports](reports.md) describes the output."""


def table_row(parameter) -> str:
    """Return the row that gives one argument's or option's spelling, meaning and default."""
    if parameter.param_type_name == "argument":
        spelling = parameter.metavar
    else:
        spelling = "`, `".join(parameter.opts + parameter.secondary_opts)
        if not parameter.is_flag:
            spelling += f" {parameter.metavar or parameter.name.upper()}"
    default, meaning = parameter.default, parameter.help
    if parameter.required:
        meaning += " Required."
    elif parameter.show_default and not isinstance(default, bool) and default not in (None, []):
        meaning += f" Default: `{','.join(default) if isinstance(default, list) else default}`."
    return f"| `{spelling}` | {meaning} |"


def blocks(command, name: str) -> Iterator[str]:
    """Yield the Markdown blocks for a command, followed by those for its subcommands."""
    subcommands = getattr(command, "commands", {})
    arguments = [
        one.metavar + "..." * (one.nargs < 0) for one in command.params if one.param_type_name == "argument"
    ]
    usage = ["COMMAND"] if subcommands else [*arguments, "[OPTIONS]"]
    yield f"{'###' if name.count(' ') > 1 else '##'} {name}"
    yield f"```text\n{name} {' '.join(usage)}\n```"
    yield inspect.cleandoc(command.help)
    panels = defaultdict(list)
    for parameter in command.params:
        panels[parameter.rich_help_panel or "Name"].append(table_row(parameter))
    for title, rows in panels.items():
        yield "\n".join([f"| {title} | Meaning |", "| --- | --- |", *rows])
    for word, subcommand in subcommands.items():
        yield from blocks(subcommand, f"{name} {word}")


def page_text() -> str:
    """Return the whole page."""
    return "\n\n".join([INTRODUCTION, *blocks(typer.main.get_command(app), "toposentry")]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
