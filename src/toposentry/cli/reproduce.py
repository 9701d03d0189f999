"""The `reproduce` commands. Each runs one experiment of Vu et al. or of Goibert et al."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toposentry.cli import options
from toposentry.cli.groups import expand_groups, given
from toposentry.cli.options import flag, items, numbers, option
from toposentry.cli.outputs import check_outputs
from toposentry.cli.status import exits
from toposentry.errors import ToposentryError

if TYPE_CHECKING:
    from toposentry.attacks.settings import AttackSettings
    from toposentry.report.tables import ExperimentResult

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode="markdown",
    help="Run one experiment of either paper, and write its table and picture.\n\nSlow results are cached, "
    "so a stopped run resumes and the experiments share their attacked images.",
)
_RESULTS = Path("toposentry-results")
_FOLDER_HELP = "The folder for NAME.md, NAME.json and NAME.png."


@dataclass(frozen=True, kw_only=True)
class _StudyOptions:
    """The options that choose the images and the attacks. Each paper has its own defaults."""

    cache: options.CacheFolder = options.DEFAULT_CACHE
    seed: options.StudySeed = 0
    images: options.Successes = 200
    holdout: Annotated[int, option("Clean images to fit the detectors on.", "N", "Images")] = 1_000
    pool: Annotated[int, option("Clean images to test.", "N", "Images")] = 500
    training: Annotated[int, option("Attacked examples to train on; 0 for none.", "N", "Images")] = 50
    attack: Annotated[list[str], option(options.ATTACK_FORMS, "LIST", "Attacks")]
    eps: options.Budgets
    steps: options.Steps = None

    def attacks(self) -> tuple[AttackSettings, ...]:
        """Return each attack with each budget. Both papers attack at the model's input size."""
        from toposentry.evaluation.plan import attack_grid

        return attack_grid(
            items(self.attack), items(self.eps), self.steps, at_input_size=True, seed=self.seed
        )

    def check_writable(self, stem: Path, labels: str | None = None) -> None:
        """Refuse, before any slow work, a cache or result files that cannot be written."""
        from toposentry.report.tables import SUFFIXES

        check_outputs([*(f"{stem}{suffix}" for suffix in SUFFIXES), str(self.cache / "entry")], [labels])


_VU_DEFAULTS = _StudyOptions(attack=["pgd"], eps=["4/255"])
_GOIBERT_DEFAULTS = replace(_VU_DEFAULTS, images=250, holdout=1_400, pool=400, training=80, eps=["0.1"])


def vu(
    *,
    context: typer.Context,
    to: Annotated[str | None, option(f"{_FOLDER_HELP} Default: {_RESULTS}.", "DIR", None, "-o")] = None,
    data: Annotated[str | None, option(options.DATA_FORMS, "DATA", "Images", "--data")] = None,
    study: _StudyOptions = _VU_DEFAULTS,
    detector: Annotated[
        list[str],
        option(
            "Batch tests. The paper's inexact forms are tpsammd-per-batch and mksammd-per-batch.",
            "LIST",
            "Batches",
        ),
    ] = [options.BATCH_DETECTOR_NAMES],
    batch_size: options.BatchSizes = ["5,10,20,50"],
    trials: options.Trials = 200,
    clean_trials: Annotated[int, option("Clean batches to test for each size.", "N", "Batches")] = 1_000,
    loss: options.LossOptions,
    model: options.ModelName = "timm/vit_base_patch32_clip_224.openai",
    model_options: options.ModelOrOutputOptions,
) -> int:
    """Run `reproduce monotonicity`, `clusters`, `features` or `power`, the experiments of Vu et al."""
    from toposentry.evaluation.cache import Cache
    from toposentry.evaluation.datasets import open_dataset
    from toposentry.evaluation.study import Splits, Study
    from toposentry.papers.registry import VU
    from toposentry.papers.vu import clusters
    from toposentry.papers.vu.settings import VuSettings

    name, cache = str(context.info_name), study.cache.expanduser()
    stem = Path(model_options.take_destination(to, str(_RESULTS))) / name
    splits = Splits(study.holdout, study.pool, study.seed)
    study.check_writable(stem, model_options.labels)
    names, sizes = tuple(map(str.lower, items(detector))), numbers("batch-size", batch_size, int)
    settings = VuSettings(
        study.attacks(), study.images, study.training, names, sizes, trials, clean_trials, **given(loss)
    )
    if data is None:
        if name != "clusters":
            raise ToposentryError(f"{name} needs images; give --data with a path, or a name such as cifar10")
        return _write(clusters.run(None, settings), stem)
    dataset = open_dataset(data, cache / "datasets")
    loaded = model_options.load(model, dataset.classes)
    return _write(VU[name](Study(loaded, dataset, Cache(cache), splits, progress=True), settings), stem)


def goibert(
    context: typer.Context,
    data: Annotated[
        str,
        option("Test images: mnist, fashion-mnist, cifar10, or a labelled .npz.", "DATA", "Images", "--data"),
    ],
    train: Annotated[
        str | None, option("An .npz file to train on. A named data set brings its own.", "DATA", "Images")
    ] = None,
    output: Annotated[Path, option(_FOLDER_HELP, "DIR", None, "--output", "-o")] = _RESULTS,
    study: _StudyOptions = _GOIBERT_DEFAULTS,
    share: Annotated[
        float | None, option("The share of edges to keep. Default: as in the poster.", "X", "Edges")
    ] = None,
    select: Annotated[list[str], option("The rules to prune by.", "LIST", "Pruning")] = [options.RULE_NAMES],
    pruned: Annotated[list[str], option("The shares to prune.", "LIST", "Pruning")] = ["0.33,0.67,0.9"],
    epochs: Annotated[int, option("Epochs of training after pruning.", "N", "Pruning")] = 2,
    rewind: Annotated[bool, flag("--rewind", "Retrain from the initial weights.", "Pruning")] = False,
    device: options.Device = "auto",
) -> int:
    """Train a network for Goibert et al.'s `reproduce auc`, `ablation`, `pruning` or `graph`, and run it."""
    from toposentry.compute.hardware import choose_device
    from toposentry.evaluation.cache import Cache
    from toposentry.evaluation.datasets import open_dataset
    from toposentry.evaluation.study import Splits
    from toposentry.papers.goibert.settings import GoibertSettings
    from toposentry.papers.goibert.subject import Subject, trainer_for
    from toposentry.papers.registry import GOIBERT

    name, cache = str(context.info_name), study.cache.expanduser()
    splits = Splits(study.holdout, study.pool, study.seed)
    study.check_writable(output / name)
    rules, shares = items(select), numbers("pruned", pruned, float)
    settings = GoibertSettings(study.attacks(), study.images, study.training, rules, shares, epochs, rewind)
    if (source := Path(data).expanduser()).exists() and source.samefile(Path(train or data).expanduser()):
        raise ToposentryError("the network is trained here; give --train with other images than --data")
    test_set = open_dataset(data, cache / "datasets")
    test_set.require_labels()
    training_set = open_dataset(train or data, cache / "datasets", training=True)
    trainer = trainer_for(training_set, Cache(cache), choose_device(device), study.seed, progress=True)
    return _write(GOIBERT[name](Subject.train(trainer, test_set, splits, share), settings), output / name)


def _write(result: ExperimentResult, stem: Path) -> int:
    from toposentry.report.terminal import Terminal

    result.save(stem := stem.expanduser())
    print(result.markdown(), end="")
    Terminal(stderr=True).say(f"Wrote {stem}.md, .json and .png.")
    return 0


for _name, _command, _text in (
    ("monotonicity", vu, "Vu et al., Fig. 3: the losses against the share of attacked images."),
    ("clusters", vu, "Vu et al., Figs. 4, 5 and 15: the cluster model."),
    ("features", vu, "Vu et al., Fig. 6: the topological features."),
    ("power", vu, "Vu et al., Figs. 7 to 9: the power of the batch tests."),
    ("auc", goibert, "Goibert et al.: the four detectors' AUC, on a network trained here."),
    ("ablation", goibert, "Goibert et al.: under-optimised edges compared with random ones."),
    ("pruning", goibert, "Goibert et al.: accuracy against the share of edges pruned."),
    ("graph", goibert, "Goibert et al.: the graphs and diagrams of a clean and an attacked image."),
):
    app.command(_name, help=_text)(expand_groups(exits(_command)))
