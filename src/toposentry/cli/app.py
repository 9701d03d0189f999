"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated

import typer

from toposentry.cli import options, reproduce, studies
from toposentry.cli.evaluate import evaluate
from toposentry.cli.outputs import check_outputs
from toposentry.cli.scanning import scan, watch
from toposentry.cli.status import ERROR, exits, run_program
from toposentry.errors import ToposentryError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode="markdown")
_SETTINGS = ("order", "sigma", "max_dim", "layers", "share", "select", "initial", "form", "infinite_bars")


def main() -> None:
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


@app.command()
@exits
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")] = Path(
        "toposentry-demo"
    ),
    offline: Annotated[
        bool, typer.Option("--offline", help="Download nothing: train a small CNN on digits instead of CLIP.")
    ] = False,
) -> int:
    """Fit, attack and scan on built-in images, and write an HTML report."""
    from toposentry.demo.run import run_demo
    from toposentry.report.terminal import Terminal

    run_demo(output.expanduser(), offline=offline, terminal=Terminal())
    return 0


@app.command()
@exits
def fit(
    images: options.Images,
    model: options.ModelName,
    to: Annotated[
        str | None, typer.Option("-o", metavar="FILE", help="The .sentry file to write. Required.")
    ] = None,
    labels: options.Labels = None,
    detector: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"{options.IMAGE_DETECTOR_NAMES}, a batch test ({options.BATCH_DETECTOR_NAMES}), "
            "or package.module:Class for your own.",
        ),
    ] = "default",
    attacked: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IMAGES",
            help="Attacked examples, for the papers' detectors to train on. May be repeated.",
        ),
    ] = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="Count near copies as separate images, here and in scans.")
    ] = False,
    screen: Annotated[
        bool,
        typer.Option(help="Set aside clean images that score as attacks do, and refuse if there are many."),
    ] = True,
    order: options.Order = None,
    sigma: options.Sigma = None,
    max_dim: options.MaxDim = None,
    layers: Annotated[
        list[str] | None,
        options.graph_option("The layers to read, also for lid and mahalanobis. Default: found.", "LIST"),
    ] = None,
    share: Annotated[
        float | None, options.graph_option("The share of each layer's weights kept. Default: 0.025.", "X")
    ] = None,
    select: Annotated[
        str | None,
        options.graph_option(
            f"{options.RULE_NAMES}. Default: change with --initial, else magnitude.", "RULE"
        ),
    ] = None,
    initial: Annotated[
        str | None,
        options.graph_option("The weights before training, as safetensors or a state dict.", "FILE"),
    ] = None,
    form: Annotated[str | None, options.graph_option("auto (default), class or poster.", "NAME")] = None,
    infinite_bars: Annotated[
        str | None, options.graph_option("close, or match: the default of the poster's form.", "RULE")
    ] = None,
    seed: Annotated[int, options.seed_option("Splits the images. The key is always secret.")] = 0,
    template: options.Template = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    outputs: options.Outputs = None,
    output: options.OutputBesideFile = None,
    embedding: options.Embedding = None,
    hidden: options.Hidden = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    resize_mode: options.ResizeMode = None,
    crop_fraction: options.CropFraction = None,
) -> int:
    """Learn what clean images are like, and save a sentry.

    Give at least 100 clean images, and better 1,000 or more, from the same source as those you will scan.

    Example: `toposentry fit photos/ --model timm/resnet18.a1_in1k -o photos.sentry`
    """
    arguments = dict(locals())
    if (file := options.destination(arguments)) == "-":
        raise ToposentryError(
            "a sentry holds a secret key and is not written to standard output; give a file"
        )
    check_outputs([file], [*images, *(attacked or ()), labels, initial])
    from toposentry.detectors import make_detector
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal
    from toposentry.sentry import Sentry

    stream, examples = ImageStream(images), ImageStream(attacked) if attacked else None
    arguments["layers"] = layers and list(studies.items(layers))
    settings = options.given(arguments, _SETTINGS)
    make_detector(detector, settings)  # A mistake here should not wait for the model's download.
    sentry = Sentry(options.model_from(arguments), detector, seed=seed, **settings)
    sentry.fit(stream, attacked=examples, independent=independent, screen=screen, progress=True).save(file)
    assert sentry.summary is not None
    Terminal().fit(sentry.summary, sentry.model.recipe, Path(file))
    return 0


app.command()(exits(scan))
app.command()(exits(watch))


@app.command()
@exits
def attack(
    images: options.Images,
    model: options.ModelName,
    to: Annotated[
        str | None, typer.Option("-o", metavar="DIR", help="A new or empty folder. Required.")
    ] = None,
    labels: options.Labels = None,
    attack: Annotated[str, typer.Option(metavar="NAME", help=f"One of {options.ATTACK_NAMES}.")] = "pgd",
    eps: Annotated[str, typer.Option(metavar="X", help="The most that any pixel may change.")] = "4/255",
    steps: options.Steps = None,
    at_input_size: options.AtInputSize = False,
    spare_black: Annotated[
        bool, typer.Option("--spare-black", help="Leave black pixels, such as a digit's background, alone.")
    ] = False,
    only_successful: Annotated[
        bool, typer.Option("--only-successful", help="Write only the images whose prediction changed.")
    ] = False,
    evade: Annotated[
        str | None,
        studies.option("Also aim to pass this sentry. Takes 100 steps by default.", "FILE", "Evasion"),
    ] = None,
    without_key: Annotated[
        bool,
        typer.Option(
            "--without-key", help="Use all of that file but its secret key.", rich_help_panel="Evasion"
        ),
    ] = False,
    alpha: Annotated[float, studies.option("The alpha that the scan will use.", "A", "Evasion")] = 0.05,
    seed: Annotated[int, options.seed_option("Draws the attack's random choices.")] = 0,
    template: options.Template = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    outputs: options.Outputs = None,
    output: options.OutputBesideFile = None,
    embedding: options.Embedding = None,
    hidden: options.Hidden = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    resize_mode: options.ResizeMode = None,
    crop_fraction: options.CropFraction = None,
) -> int:
    """Craft attacked images, to test your own set-up.

    Writes lossless PNG files, and a manifest.json that says which of them changed the prediction.

    Example: `toposentry attack spare/ --model timm/resnet18.a1_in1k --attack pgd --eps 4/255 -o attacked/`
    """
    arguments = dict(locals())
    folder = Path(options.destination(arguments)).expanduser()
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
        loaded, evasion = options.model_from(arguments), None
    else:
        given = options.model_from(arguments) if options.describe_model(arguments) else model
        sentry = Sentry.load(evade, given, device=device)
        loaded, evasion = sentry.model, Evasion.against(sentry, with_key=not without_key, alpha=alpha)
    manifest = save_attacks(
        loaded, stream, settings, folder, evasion, only_successful=only_successful, progress=True
    )
    Terminal().attack(manifest, folder)
    return ERROR if manifest.unreadable else 0


app.command()(exits(evaluate))
app.add_typer(reproduce.app, name="reproduce")
