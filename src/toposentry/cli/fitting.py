"""The `fit` and `inspect` commands, which write and describe a `.sentry` file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from toposentry.cli import options
from toposentry.cli.groups import given
from toposentry.cli.options import flag, option, report_option
from toposentry.cli.outputs import check_outputs, write_reports
from toposentry.errors import ToposentryError

_DETECTOR_FORMS = (
    f"{options.IMAGE_DETECTOR_NAMES}, a batch test ({options.BATCH_DETECTOR_NAMES}), "
    "or package.module:Class for your own."
)


def _graph_option(text: str, metavar: str) -> Any:
    return option(text, metavar, "Induced graphs (persistence-diagram, raw-graph)")


@dataclass
class _DetectorOptions(options.LossOptions):
    """The options that `fit` passes to a built-in detector."""

    cascade: Annotated[
        bool | None,
        typer.Option(
            help="Skip the views of an image that the first two passes clear. Default: yes.",
            show_default=False,
        ),
    ] = None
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
    model: Annotated[
        str | None,
        option(f"{options.MODEL_FORMS} Required, except with --extend.", "MODEL", "Model", "--model"),
    ] = None,
    to: Annotated[str | None, option("The .sentry file to write. Required.", "FILE", None, "-o")] = None,
    detector: Annotated[str, option(_DETECTOR_FORMS, "NAME")] = "default",
    protect: Annotated[
        list[str] | None,
        option(
            "Flag only images that were pushed out of this class, such as unsafe. May be repeated.", "CLASS"
        ),
    ] = None,
    extend: Annotated[
        str | None, option("Add the images to this sentry, which keeps its model and settings.", "OLD_FILE")
    ] = None,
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
    second: options.SecondModelOptions,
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
    check_outputs(
        [file],
        [
            *images,
            *(attacked or ()),
            model,
            second.second_model,
            model_options.labels,
            detector_options.initial,
        ],
    )
    from toposentry.detectors import is_built_in, make_detector
    from toposentry.images import ImageStream
    from toposentry.report.terminal import Terminal
    from toposentry.sentry import Sentry

    stream, examples = ImageStream(images), ImageStream(attacked) if attacked else None
    detector_options.layers = detector_options.layers and list(options.items(detector_options.layers))
    settings = given(detector_options)
    if extend is not None:
        own_detector = None if is_built_in(detector) else detector
        fixed = {
            "protect": protect,
            "attacked": attacked,
            "independent": independent,
            "seed": seed,
            **settings,
            **{name: value for name, value in given(second).items() if name != "second_model"},
        }
        fixed["precision"] = model_options.precision != "auto"
        fixed["detector"] = detector not in ("default", own_detector)
        if names := [f"--{name.replace('_', '-')}" for name, value in fixed.items() if value]:
            raise ToposentryError(f"--extend keeps the old sentry's settings; leave {', '.join(names)} out")
        sentry = model_options.load_sentry(extend, model, second.second_model, own_detector)
        sentry.extend(stream, screen=screen, progress=True)
    elif model is None:
        raise ToposentryError("no model was named; give --model, or --extend with a .sentry file")
    else:
        make_detector(detector, settings)  # This reports a wrong setting before the model is downloaded.
        loaded = model_options.load(model)
        sentry = Sentry(
            loaded, detector, protect=protect, second_model=second.load(loaded), seed=seed, **settings
        )
        sentry.fit(stream, attacked=examples, independent=independent, screen=screen, progress=True)
    sentry.save(file)
    Terminal().fit(sentry, Path(file))
    return 0


def inspect(
    file: options.SentryFile,
    json: Annotated[str | None, report_option("the same as JSON, with every label")] = None,
) -> int:
    """Show what a .sentry file holds: its model, labels, counts, evidence, smallest alpha and versions.

    It loads no model, and never shows the file's secret key.

    Example: `toposentry inspect photos.sentry`
    """
    check_outputs([json], [file])
    from toposentry.report.terminal import Terminal
    from toposentry.sentry.inspection import inspect as describe

    info = describe(file)
    Terminal(stderr=write_reports([(json, info.to_json)])).inspect(info)
    return 0
