"""The `toposentry` program, and its `demo` command.

Each command imports what it needs when it runs, so that `--help` does not wait for torch.
"""

from pathlib import Path
from typing import Annotated

import typer

from toposentry.cli import reproduce
from toposentry.cli.attack import attack
from toposentry.cli.evaluate import evaluate
from toposentry.cli.fitting import fit, inspect
from toposentry.cli.groups import expand_groups
from toposentry.cli.options import flag, option
from toposentry.cli.scanning import scan, watch
from toposentry.cli.serve import serve
from toposentry.cli.status import exits, run_program

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode="markdown")
_DEMO_FOLDER = Path("toposentry-demo")


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    run_program(lambda: app(prog_name="toposentry"))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"toposentry {version('toposentry')}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the images that were crafted to fool a vision model.

    Fit once on clean images, then scan new ones. To see it work, run `toposentry demo`.
    """


def demo(
    output: Annotated[Path, option("The folder to write to.", "DIR", None, "--output", "-o")] = _DEMO_FOLDER,
    offline: Annotated[
        bool, flag("--offline", "Download nothing: use a small CNN on digits, not CLIP.")
    ] = False,
) -> int:
    """Fit, attack and scan on built-in images, and write an HTML report."""
    from toposentry.demo.run import run_demo
    from toposentry.report.terminal import Terminal

    run_demo(output.expanduser(), offline=offline, terminal=Terminal())
    return 0


for _command in (demo, fit, inspect, scan, watch, serve, attack, evaluate):
    app.command()(expand_groups(exits(_command)))
app.add_typer(reproduce.app, name="reproduce")
