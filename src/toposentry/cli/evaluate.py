"""The `evaluate` command."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from toposentry.cli import options, studies
from toposentry.cli.outputs import check_outputs, write_reports
from toposentry.cli.studies import items, numbers, option


def evaluate(
    data: Annotated[list[str], typer.Argument(metavar="IMAGES", help=f"Clean images. {studies.DATA_FORMS}")],
    model: options.ModelName,
    labels: options.Labels = None,
    detector: Annotated[
        list[str],
        typer.Option(metavar="LIST", help="Any that fit takes, or package.module:Class for your own."),
    ] = ["default,padding,squeezing,nearest-neighbour,low-confidence"],
    alpha: options.Alpha = 0.05,
    json: Annotated[str | None, options.report_option("every figure as JSON")] = None,
    html: Annotated[str | None, options.report_option("a self-contained page, with ROC curves")] = None,
    cache: studies.CacheFolder = studies.CACHE,
    seed: studies.Seed = 0,
    count: studies.Count = 100,
    holdout: Annotated[
        int | None, option("Clean images to fit on. Default: half, up to 1,000.", "N", "Images")
    ] = None,
    pool: Annotated[
        int | None, option("Clean images to test. Default: a quarter, up to 400.", "N", "Images")
    ] = None,
    mixed: Annotated[
        bool,
        typer.Option(
            "--mixed", help="Fit on a mix of clean, noisy and recompressed images.", rich_help_panel="Images"
        ),
    ] = False,
    attack: Annotated[
        list[str] | None, option(f"{studies.ATTACK_FORMS} Default: fgsm, pgd and minimal.", "LIST", "Attacks")
    ] = None,
    eps: studies.Budgets = ["4/255"],
    steps: options.Steps = None,
    at_input_size: options.AtInputSize = False,
    attacked: Annotated[
        list[str],
        option(
            "Images attacked elsewhere, in place of the default attacks. May be repeated.", "DIR", "Attacks"
        ),
    ] = [],
    transfer: Annotated[
        str | None,
        option("Attack this model instead, and keep the images that transfer.", "MODEL", "Attacks"),
    ] = None,
    evade: Annotated[
        bool,
        typer.Option(
            "--evade",
            help="Add attackers who know the default detector, within the first of --eps.",
            rich_help_panel="Evasion",
        ),
    ] = False,
    evade_images: Annotated[int, option("Images that they attack.", "N", "Evasion")] = 50,
    evade_steps: Annotated[int, option("Their steps.", "N", "Evasion")] = 100,
    resubmit: Annotated[
        int, option("Submissions that one of them may make of each image.", "K", "Evasion")
    ] = 5,
    batch_size: studies.BatchSizes = ["10,50,100"],
    share: Annotated[list[str], option("Attacked shares of a batch.", "LIST", "Batches")] = ["0.05,1"],
    trials: studies.Trials = 200,
    template: options.Template = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    outputs: options.Outputs = None,
    output: options.Output = None,
    embedding: options.Embedding = None,
    hidden: options.Hidden = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    resize_mode: options.ResizeMode = None,
    crop_fraction: options.CropFraction = None,
) -> int:
    """Measure detectors on your own model: attacks caught, harmless changes flagged, and cost.

    Give 500 clean images or more, and better 1,500. Slow results are cached, so a stopped run resumes.

    Example: `toposentry evaluate photos/ --model timm/resnet18.a1_in1k --html evaluation.html`
    """
    arguments = dict(locals())
    check_outputs([json, html, str(cache / "entry")], [*data, *attacked, labels])
    from toposentry import evaluation
    from toposentry.evaluation.datasets import as_dataset
    from toposentry.evaluation.evading import Evader
    from toposentry.models import load_model
    from toposentry.report.terminal import Terminal

    evader = Evader(next(iter(items(eps)), ""), evade_images, evade_steps, resubmit) if evade else None
    sizes, shares = numbers("batch-size", batch_size, int), numbers("share", share, float)
    dataset = as_dataset(data, cache.expanduser() / "datasets")
    with redirect_stdout(sys.stderr):
        loaded = options.model_from(arguments, default_labels=dataset.classes)
        found = evaluation.evaluate(
            loaded,
            dataset,
            detectors=items(detector),
            attacks=items(attack) if attack else None,
            eps=items(eps),
            attacked={name: name for name in attacked},
            transfer=None
            if transfer is None
            else load_model(transfer, default_labels=loaded.labels, device=device),
            evade=evader,
            batch_sizes=sizes,
            shares=shares,
            progress=True,
            **options.given(arguments, _PASSED_ON),
        )
    terminal = Terminal(stderr=write_reports([(json, found.to_json), (html, found.to_html)]))
    for line in (found.title, *found.notes()):
        terminal.say(line)
    for table in found.tables():
        terminal.table(table.title, table.texts())
    return 0


_PASSED_ON = (
    "steps",
    "at_input_size",
    "mixed",
    "count",
    "holdout",
    "pool",
    "trials",
    "alpha",
    "cache",
    "seed",
)
