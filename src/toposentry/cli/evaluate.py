"""The `evaluate` command."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated

import typer

from toposentry.cli import options
from toposentry.cli.options import flag, items, numbers, option, report_option
from toposentry.cli.outputs import check_outputs, write_reports

_DETECTOR_HELP = (
    "Any detectors that fit takes, or package.module:Class for your own. Default: default, and those of "
    "padding, squeezing, nearest-neighbour and low-confidence that suit the model."
)


@dataclass
class _ProtocolOptions:
    """The options that the `evaluate` function takes as they are, under the same names."""

    alpha: options.Alpha = 0.05
    cache: options.CacheFolder = options.DEFAULT_CACHE
    seed: options.StudySeed = 0
    count: options.Successes = 100
    holdout: Annotated[
        int | None, option("Clean images to fit on. Default: half, up to 1,000.", "N", "Images")
    ] = None
    pool: Annotated[
        int | None, option("Clean images to test. Default: a quarter, up to 400.", "N", "Images")
    ] = None
    mixed: Annotated[bool, flag("--mixed", "Fit on clean, noisy and recompressed images.", "Images")] = False
    steps: options.Steps = None
    at_input_size: options.AtInputSize = False


def evaluate(
    *,
    data: Annotated[list[str], typer.Argument(metavar="IMAGES", help=f"Clean images. {options.DATA_FORMS}")],
    model: options.ModelName,
    detector: Annotated[list[str] | None, option(_DETECTOR_HELP, "LIST")] = None,
    protect: Annotated[
        list[str] | None, option("Attack and guard only this class, as fit does. May be repeated.", "CLASS")
    ] = None,
    twin: options.Twin = None,
    second: options.SecondModelOptions,
    json: Annotated[str | None, report_option("all the results as JSON")] = None,
    html: Annotated[str | None, report_option("a self-contained page, with ROC curves")] = None,
    protocol: _ProtocolOptions,
    attack: Annotated[
        list[str] | None,
        option(
            f"{options.ATTACK_FORMS} Default: fgsm, pgd and minimal, or square without gradients.",
            "LIST",
            "Attacks",
        ),
    ] = None,
    eps: options.Budgets = ["4/255"],
    attacked: Annotated[
        list[str],
        option(
            "Images attacked elsewhere, to replace the default attacks. May be repeated.", "DIR", "Attacks"
        ),
    ] = [],
    transfer: Annotated[
        str | None,
        option("Attack this model instead, and keep the images that fool yours.", "MODEL", "Attacks"),
    ] = None,
    stand_in: Annotated[
        list[str] | None,
        option(
            "Make the attack transfer on this model. May be repeated. Default: three public models.",
            "MODEL",
            "Attacks",
        ),
    ] = None,
    evade: Annotated[
        bool,
        flag("--evade", "Add attackers who know the default detector. They use the first --eps.", "Evasion"),
    ] = False,
    evade_images: Annotated[int, option("The number of images that they attack.", "N", "Evasion")] = 50,
    evade_steps: Annotated[int, option("The number of steps that they take.", "N", "Evasion")] = 100,
    resubmit: Annotated[int, option("How often one of them may submit each image.", "K", "Evasion")] = 5,
    batch_size: options.BatchSizes = ["10,50,100"],
    share: Annotated[list[str], option("The attacked shares of a batch.", "LIST", "Batches")] = ["0.05,1"],
    trials: options.Trials = 200,
    model_options: options.ModelOptions,
) -> int:
    """Measure detectors on your own model: attacks caught, harmless changes flagged, and cost.

    Give 500 clean images or more, and better 1,500. Slow results are cached, so a stopped run resumes.

    Example: `toposentry evaluate photos/ --model timm/resnet18.a1_in1k --html evaluation.html`
    """
    check_outputs([json, html, str(protocol.cache / "entry")], [*data, *attacked, model_options.labels])
    from toposentry import evaluation
    from toposentry.evaluation.datasets import as_dataset
    from toposentry.report.terminal import Terminal

    first_budget = next(iter(items(eps)), "")
    evader = evaluation.Evader(first_budget, evade_images, evade_steps, resubmit) if evade else None
    sizes, shares = numbers("batch-size", batch_size, int), numbers("share", share, float)
    dataset = as_dataset(data, protocol.cache.expanduser() / "datasets")
    with redirect_stdout(sys.stderr):
        loaded = model_options.load(model, dataset.classes)
        other_options = options.ModelOptions(device=model_options.device)
        result = evaluation.evaluate(
            loaded,
            dataset,
            detectors=items(detector) if detector else None,
            twin=None if twin is None else model_options.load_twin(twin, loaded),
            protect=protect,
            second_model=second.load(loaded),
            attacks=items(attack) if attack else None,
            eps=items(eps),
            attacked={name: name for name in attacked},
            transfer=None if transfer is None else other_options.load(transfer, list(loaded.labels) or None),
            stand_ins=stand_in,
            evade=evader,
            batch_sizes=sizes,
            shares=shares,
            trials=trials,
            progress=True,
            **vars(protocol),
        )
    terminal = Terminal(stderr=write_reports([(json, result.to_json), (html, result.to_html)]))
    conclusion = result.conclusion()
    terminal.say(result.title)
    terminal.say(conclusion.headline)
    for heading, sentences in conclusion.sections().items():
        terminal.say()
        terminal.items(heading, sentences)
    terminal.say()
    for line in result.notes():
        terminal.say(line)
    for table in result.tables():
        terminal.table(table.title, table.texts())
    return 0
