"""The `reproduce` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from toposentry.cli import options
from toposentry.errors import ToposentryError


def _option(text: str, metavar: str, panel: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def _items(values: list[str]) -> tuple[str, ...]:
    """An option that may be repeated, or list its values with commas."""
    return tuple(
        dict.fromkeys(item.strip().lower() for value in values for item in value.split(",") if item.strip())
    )


def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help="monotonicity, clusters, features or power.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Gets NAME.md, NAME.json and NAME.png.")
    ] = Path("toposentry-results"),
    cache: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps attacked images, features, trials and downloaded data.")
    ] = Path(".cache/toposentry"),
    seed: Annotated[int, options.seed_option("Draws the splits, the attacks and the trials.")] = 0,
    data: Annotated[
        str | None,
        _option(
            "A folder of images, an .npy or .npz file, or cifar10, cifar100, mnist, fashion-mnist or "
            "imagenet.",
            "DATA", "Images", "--data",
        ),
    ] = None,
    images: Annotated[int, _option("Successes wanted of each attack.", "N", "Images")] = 200,
    holdout: Annotated[int, _option("Clean images that anchor the features.", "N", "Images")] = 1_000,
    pool: Annotated[int, _option("Clean images that clean samples are drawn from.", "N", "Images")] = 500,
    attack: Annotated[list[str], _option(f"Any of {options.ATTACK_NAMES}.", "LIST", "Attacks")] = ["pgd"],  # noqa: B006
    eps: Annotated[list[str], _option("Budgets, each run with each attack.", "LIST", "Attacks")] = ["4/255"],  # noqa: B006
    steps: options.Steps = None,
    detector: Annotated[
        list[str],
        _option("Also tpsammd-per-batch and mksammd-per-batch, the paper's inexact forms.", "LIST", "Power"),
    ] = [options.BATCH_DETECTOR_NAMES],  # noqa: B006
    batch_size: Annotated[list[str], _option("Images in each sample.", "LIST", "Power")] = ["5,10,20,50"],  # noqa: B006
    trials: Annotated[int, _option("Batches of each attack and size.", "N", "Power")] = 200,
    clean_trials: Annotated[int, _option("Clean batches of each size.", "N", "Power")] = 1_000,
    training: Annotated[int, _option("Attacked examples to train on; 0 for none.", "N", "Power")] = 50,
    order: options.Order = None,
    sigma: options.Sigma = None,
    max_dim: options.MaxDim = None,
    model: options.ModelName = "timm/vit_base_patch32_clip_224.openai",
    labels: options.Labels = None,
    template: options.Template = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    embedding: options.Embedding = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    resize_mode: options.ResizeMode = None,
    crop_fraction: options.CropFraction = None,
) -> int:  # fmt: skip
    """Run one experiment of Vu et al., and write its table and picture.

    Slow results are cached, so a stopped run resumes and the experiments share their attacked images.

    Example: `toposentry reproduce power --data cifar10 --attack fgsm,pgd --eps 1/255,4/255`
    """
    arguments = dict(locals())
    from toposentry.attacks.run import AttackSettings
    from toposentry.experiments.cache import Cache
    from toposentry.experiments.datasets import open_dataset
    from toposentry.experiments.plan import Plan
    from toposentry.experiments.reproduce import find_experiment
    from toposentry.experiments.study import Splits, Study
    from toposentry.experiments.tables import SUFFIXES
    from toposentry.experiments.vu import clusters
    from toposentry.report.terminal import Terminal

    experiment, stem, cache = find_experiment(name), output.expanduser() / name, cache.expanduser()
    options.check_outputs([*(f"{stem}{suffix}" for suffix in SUFFIXES), str(cache / "entry")], [labels])
    if not all(item.isdecimal() for item in _items(batch_size)):
        raise ToposentryError(
            f"--batch-size is '{','.join(batch_size)}'; give whole numbers, with commas between"
        )
    attacks = (
        AttackSettings.parse(kind, budget, steps, at_input_size=True, seed=seed)
        for kind in _items(attack)
        for budget in _items(eps)
    )
    plan = Plan(
        tuple(dict.fromkeys(attacks)),
        detectors=_items(detector),
        batch_sizes=tuple(sorted(set(map(int, _items(batch_size))))),
        **options.given(
            arguments, ("images", "trials", "clean_trials", "training", "order", "sigma", "max_dim")
        ),
    )
    splits = Splits(holdout, pool, seed)
    if data is not None:
        dataset = open_dataset(data, cache / "datasets")
        loaded = options.model_from(arguments, default_labels=dataset.classes)
        outcome = experiment(Study(loaded, dataset, Cache(cache), splits, progress=True), plan)
    elif experiment is clusters.run:
        outcome = clusters.run(None, plan)
    else:
        raise ToposentryError(f"{name} needs images; give --data with a path, or a name such as cifar10")
    outcome.save(stem)
    print(outcome.markdown(), end="")
    Terminal(stderr=True).say(f"Wrote {stem}.md, .json and .png.")
    return 0
