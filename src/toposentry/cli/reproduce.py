"""The `reproduce` commands, one a result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toposentry.cli import options, studies
from toposentry.cli.outputs import check_outputs
from toposentry.cli.status import exits
from toposentry.cli.studies import items, numbers, option
from toposentry.errors import ToposentryError

if TYPE_CHECKING:
    from toposentry.evaluation.plan import Plan
    from toposentry.report.tables import ExperimentResult

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode="markdown",
    help="Run one experiment of either paper, and write its table and picture.\n\nSlow results are cached, "
    "so a stopped run resumes and the experiments share their attacked images.",
)
_RESULTS = Path("toposentry-results")
_WRITTEN = "Gets NAME.md, NAME.json and NAME.png."
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help=_WRITTEN)]


def vu(
    context: typer.Context,
    to: Annotated[
        str | None, typer.Option("-o", metavar="DIR", help=f"{_WRITTEN} Default: {_RESULTS}.")
    ] = None,
    cache: studies.CacheFolder = studies.CACHE,
    seed: studies.Seed = 0,
    data: Annotated[str | None, option(studies.DATA_FORMS, "DATA", "Images", "--data")] = None,
    images: studies.Count = 200,
    holdout: studies.Holdout = 1_000,
    pool: studies.Pool = 500,
    training: studies.Training = 50,
    attack: studies.Attacks = ["pgd"],
    eps: studies.Budgets = ["4/255"],
    steps: options.Steps = None,
    detector: Annotated[
        list[str],
        option("Also tpsammd-per-batch and mksammd-per-batch, the paper's inexact forms.", "LIST", "Batches"),
    ] = [options.BATCH_DETECTOR_NAMES],
    batch_size: studies.BatchSizes = ["5,10,20,50"],
    trials: studies.Trials = 200,
    clean_trials: Annotated[int, option("Clean batches of each size.", "N", "Batches")] = 1_000,
    order: options.Order = None,
    sigma: options.Sigma = None,
    max_dim: options.MaxDim = None,
    model: options.ModelName = "timm/vit_base_patch32_clip_224.openai",
    labels: options.Labels = None,
    template: options.Template = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    outputs: options.Outputs = None,
    output: options.OutputBesideFile = None,
    embedding: options.Embedding = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    resize_mode: options.ResizeMode = None,
    crop_fraction: options.CropFraction = None,
) -> int:
    arguments = dict(locals())
    folder = Path(options.destination(arguments, str(_RESULTS)))
    from toposentry.evaluation.cache import Cache
    from toposentry.evaluation.datasets import open_dataset
    from toposentry.evaluation.study import Splits, Study
    from toposentry.papers.registry import VU
    from toposentry.papers.vu import clusters

    name, cache, splits = str(context.info_name), cache.expanduser(), Splits(holdout, pool, seed)
    plan = _plan(
        arguments,
        folder,
        detectors=tuple(map(str.lower, items(detector))),
        batch_sizes=numbers("batch-size", batch_size, int),
        **options.given(arguments, ("trials", "clean_trials", "order", "sigma", "max_dim")),
    )
    if data is not None:
        dataset = open_dataset(data, cache / "datasets")
        loaded = options.model_from(arguments, default_labels=dataset.classes)
        return _write(
            VU[name](Study(loaded, dataset, Cache(cache), splits, progress=True), plan), folder, name
        )
    if name != "clusters":
        raise ToposentryError(f"{name} needs images; give --data with a path, or a name such as cifar10")
    return _write(clusters.run(None, plan), folder, name)


def goibert(
    context: typer.Context,
    data: Annotated[
        str,
        option(
            "Test images: mnist, fashion-mnist, cifar10, or an .npz with labels.", "DATA", "Images", "--data"
        ),
    ],
    train: Annotated[
        str | None, option("An .npz to train on. A named data set brings its own.", "DATA", "Images")
    ] = None,
    output: Output = _RESULTS,
    cache: studies.CacheFolder = studies.CACHE,
    seed: studies.Seed = 0,
    images: studies.Count = 250,
    holdout: studies.Holdout = 1_400,
    pool: studies.Pool = 400,
    training: studies.Training = 80,
    attack: studies.Attacks = ["pgd"],
    eps: studies.Budgets = ["0.1"],
    steps: options.Steps = None,
    share: Annotated[
        float | None, option("The share of edges kept. Default: the poster's for the data set.", "X", "Edges")
    ] = None,
    select: Annotated[list[str], option("The rules to prune by.", "LIST", "Pruning")] = [options.RULE_NAMES],
    pruned: Annotated[list[str], option("The shares to prune.", "LIST", "Pruning")] = ["0.33,0.67,0.9"],
    epochs: Annotated[int, option("Epochs of training after pruning.", "N", "Pruning")] = 2,
    rewind: Annotated[
        bool,
        typer.Option("--rewind", help="Train from the initial weights again.", rich_help_panel="Pruning"),
    ] = False,
    device: options.Device = "auto",
) -> int:
    arguments = dict(locals())
    from toposentry.compute.hardware import choose_device
    from toposentry.evaluation.cache import Cache
    from toposentry.evaluation.datasets import open_dataset
    from toposentry.evaluation.study import Splits
    from toposentry.papers.goibert.subject import Subject, trainer_for
    from toposentry.papers.registry import GOIBERT

    name, cache, splits = str(context.info_name), cache.expanduser(), Splits(holdout, pool, seed)
    shares = numbers("pruned", pruned, float)
    plan = _plan(arguments, output, rules=items(select), pruned=shares, epochs=epochs, rewind=rewind)
    if (source := Path(data).expanduser()).exists() and source.samefile(Path(train or data).expanduser()):
        raise ToposentryError("the network is trained here; give --train with other images than --data")
    tested = open_dataset(data, cache / "datasets")
    tested.require_labels()
    learnt = open_dataset(train or data, cache / "datasets", training=True)
    trainer = trainer_for(learnt, Cache(cache), choose_device(device), seed, progress=True)
    return _write(GOIBERT[name](Subject.train(trainer, tested, splits, share), plan), output, name)


def _plan(arguments: dict[str, Any], folder: Path, **settings: Any) -> Plan:
    """Also refuses outputs that cannot be written."""
    from toposentry.evaluation.plan import Plan, attack_grid
    from toposentry.report.tables import SUFFIXES

    files = [f"{folder / arguments['context'].info_name}{suffix}" for suffix in SUFFIXES]
    check_outputs([*files, str(arguments["cache"] / "entry")], [arguments.get("labels")])
    names, budgets = items(arguments["attack"]), items(arguments["eps"])
    attacks = attack_grid(names, budgets, arguments["steps"], at_input_size=True, seed=arguments["seed"])
    return Plan(attacks, arguments["images"], training=arguments["training"], **settings)


def _write(outcome: ExperimentResult, output: Path, name: str) -> int:
    from toposentry.report.terminal import Terminal

    outcome.save(stem := output.expanduser() / name)
    print(outcome.markdown(), end="")
    Terminal(stderr=True).say(f"Wrote {stem}.md, .json and .png.")
    return 0


for _name, _command, _text in (
    ("monotonicity", vu, "Vu et al., Fig. 3: the losses against the share of attacked images."),
    ("clusters", vu, "Vu et al., Figs. 4, 5 and 15: the cluster model."),
    ("features", vu, "Vu et al., Fig. 6: the topological features."),
    ("power", vu, "Vu et al., Figs. 7 to 9: the batch tests."),
    ("auc", goibert, "Goibert et al.: the four detectors' AUC, on a network trained here."),
    ("ablation", goibert, "Goibert et al.: under-optimised against random edges."),
    ("pruning", goibert, "Goibert et al.: accuracy against the share of edges pruned."),
    ("graph", goibert, "Goibert et al.: a clean and an attacked image's graph and diagram."),
):
    app.command(_name, help=_text)(exits(_command))
