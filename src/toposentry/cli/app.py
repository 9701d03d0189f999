"""The `toposentry` program, and its `demo`, `fit` and `attack` commands.

Each command imports what it needs when it runs, so that `--help` does not wait for torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from toposentry.cli import options, reproduce
from toposentry.cli.evaluate import evaluate
from toposentry.cli.groups import expand_groups, given
from toposentry.cli.options import flag, option
from toposentry.cli.outputs import check_outputs
from toposentry.cli.scanning import scan, watch
from toposentry.cli.status import ERROR, exits, run_program
from toposentry.errors import ToposentryError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode="markdown")
_DEMO_FOLDER = Path("toposentry-demo")
_DETECTOR_FORMS = (
    f"{options.IMAGE_DETECTOR_NAMES}, a batch test ({options.BATCH_DETECTOR_NAMES}), "
    "or package.module:Class for your own."
)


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


def _graph_option(text: str, metavar: str) -> Any:
    return option(text, metavar, "Induced graphs (persistence-diagram, raw-graph)")


@dataclass
class _DetectorOptions(options.LossOptions):
    """The options that `fit` passes to a built-in detector."""

    layers: Annotated[
        list[str] | None,
        _graph_option("The layers to read, also for lid and mahalanobis. Default: detected.", "LIST"),
    ] = None
    share: Annotated[
        float | None, _graph_option("The share of each layer's weights to keep. Default: 0.025.", "X")
    ] = None
    select: Annotated[
        str | None,
        _graph_option(
            f"One of {options.RULE_NAMES}. Default: change with --initial, else magnitude.", "RULE"
        ),
    ] = None
    initial: Annotated[
        str | None, _graph_option("The weights before training, as safetensors or a state dict.", "FILE")
    ] = None
    form: Annotated[str | None, _graph_option("auto (default), class or poster.", "NAME")] = None
    infinite_bars: Annotated[
        str | None, _graph_option("close or match. Default: match with --form poster, else close.", "RULE")
    ] = None


def fit(
    *,
    images: options.Images,
    model: options.ModelName,
    to: Annotated[str | None, option("The .sentry file to write. Required.", "FILE", None, "-o")] = None,
    detector: Annotated[str, option(_DETECTOR_FORMS, "NAME")] = "default",
    attacked: Annotated[
        list[str] | None,
        option("Attacked examples, for the papers' detectors to train on. May be repeated.", "IMAGES"),
    ] = None,
    independent: Annotated[
        bool, flag("--independent", "Count near copies as separate images, here and in scans.")
    ] = False,
    screen: Annotated[
        bool,
        typer.Option(help="Set aside clean images that score as high as attacks, and refuse many such."),
    ] = True,
    detector_options: _DetectorOptions,
    seed: Annotated[
        int, option("The seed that splits the images. It does not affect the secret key.", "N")
    ] = 0,
    model_options: options.ModelOrOutputOptions,
) -> int:
    """Learn what clean images are like, and save a sentry.

    Give at least 100 clean images, and better 1,000 or more, from the same source as those you will scan.

    Example: `toposentry fit photos/ --model timm/resnet18.a1_in1k -o photos.sentry`
    """
    if (file := model_options.take_destination(to)) == "-":
        raise ToposentryError(
            "a sentry holds a secret key and is not written to standard output; give a file"
        )
    check_outputs([file], [*images, *(attacked or ()), model_options.labels, detector_options.initial])
    from toposentry.detectors import make_detector
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal
    from toposentry.sentry import Sentry

    stream, examples = ImageStream(images), ImageStream(attacked) if attacked else None
    detector_options.layers = detector_options.layers and list(options.items(detector_options.layers))
    settings = given(detector_options)
    make_detector(detector, settings)  # This reports a wrong setting before the model is downloaded.
    sentry = Sentry(model_options.load(model), detector, seed=seed, **settings)
    sentry.fit(stream, attacked=examples, independent=independent, screen=screen, progress=True).save(file)
    assert sentry.summary is not None
    Terminal().fit(sentry.summary, sentry.model.recipe, Path(file))
    return 0


def attack(
    *,
    images: options.Images,
    model: options.ModelName,
    to: Annotated[str | None, option("A new or empty folder. Required.", "DIR", None, "-o")] = None,
    attack: Annotated[str, option(f"One of {options.ATTACK_NAMES}.", "NAME")] = "pgd",
    eps: Annotated[str, option("The budget: the most that any pixel may change.", "X")] = "4/255",
    steps: options.Steps = None,
    at_input_size: options.AtInputSize = False,
    spare_black: Annotated[
        bool, flag("--spare-black", "Leave black pixels, such as a background, alone.")
    ] = False,
    only_successful: Annotated[
        bool, flag("--only-successful", "Write only the images whose prediction changed.")
    ] = False,
    evade: Annotated[
        str | None, option("Also try to pass this sentry. Takes 100 steps by default.", "FILE", "Evasion")
    ] = None,
    detector: Annotated[
        str | None,
        option("That sentry's detector as package.module:Class, if it is yours.", "CLASS", "Evasion"),
    ] = None,
    without_key: Annotated[
        bool, flag("--without-key", "Do not use that sentry's secret key.", "Evasion")
    ] = False,
    alpha: Annotated[float, option("The alpha that the scan will use.", "A", "Evasion")] = 0.05,
    seed: Annotated[int, option("The seed for the attack's random choices.", "N")] = 0,
    model_options: options.ModelOrOutputOptions,
) -> int:
    """Craft attacked images, to test your own set-up.

    It writes lossless PNG files, and a manifest.json that says which of them changed the prediction.

    Example: `toposentry attack spare/ --model timm/resnet18.a1_in1k --attack pgd --eps 4/255 -o attacked/`
    """
    folder = Path(model_options.take_destination(to)).expanduser()
    if without_key and evade is None:
        raise ToposentryError("--without-key needs a sentry to aim at; give --evade FILE")
    from toposentry.attacks.evasion import Evasion, evasion_steps
    from toposentry.attacks.folder import check_unused, save_attacks
    from toposentry.attacks.run import AttackSettings
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal
    from toposentry.sentry import Sentry

    steps = steps if evade is None else evasion_steps(attack, steps)
    settings = AttackSettings.parse(
        attack, eps, steps, at_input_size=at_input_size, seed=seed, spare_black=spare_black
    )
    stream = ImageStream(images)
    check_unused(folder)
    if evade is None:
        loaded, evasion = model_options.load(model), None
    else:
        # Given only the model's name, the sentry loads the model with the recipe in its own file.
        fitted_model = model_options.load(model) if model_options.describes_model else model
        sentry = Sentry.load(evade, fitted_model, detector=detector, device=model_options.device)
        loaded, evasion = sentry.model, Evasion.against(sentry, with_key=not without_key, alpha=alpha)
    manifest = save_attacks(
        loaded, stream, settings, folder, evasion, only_successful=only_successful, progress=True
    )
    Terminal().attack(manifest, folder)
    return ERROR if manifest.unreadable else 0


for _command in (demo, fit, scan, watch, attack, evaluate):
    app.command()(expand_groups(exits(_command)))
app.add_typer(reproduce.app, name="reproduce")
