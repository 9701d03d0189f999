"""The `evaluate` function, which checks the user's options and then tests the detectors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache as memoised
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from toposentry.attacks.settings import AttackSettings
from toposentry.attacks.twin import with_twin
from toposentry.detectors import DefaultDetector, Detector, ImageDetector, is_built_in, make_detector
from toposentry.errors import ToposentryError
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import Dataset, as_dataset
from toposentry.evaluation.evading import Evader, evasion_rows
from toposentry.evaluation.external import Originals, read_attacked
from toposentry.evaluation.plan import Plan, attack_grid, check_counts
from toposentry.evaluation.protocol import examine, harmless_sets
from toposentry.evaluation.results import Evaluation
from toposentry.evaluation.study import ImageSet, Splits, Study, TooFewSuccessesError
from toposentry.files import PathLike
from toposentry.images import Images
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel, load_second_model
from toposentry.models.model import require_model
from toposentry.models.protected import Protect, protected_classes
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate
from toposentry.sentry.second_record import refuse_second_model

USUAL_DETECTORS = ("default", "padding", "squeezing", "nearest-neighbour", "low-confidence")
USUAL_ATTACKS = ("fgsm", "pgd", "minimal")
_EMBEDDING_DETECTORS = ("default", "padding", "nearest-neighbour")
_EMBEDDING_ATTACKS = ("pgd", "targeted", "minimal")
_MIN_IMAGES = 200
Detectors = str | ImageDetector | Sequence[str | ImageDetector] | Mapping[str, str | ImageDetector]


def evaluate(
    model: Model,
    images: Images | Dataset,
    *,
    detectors: Detectors | None = None,
    attacks: Sequence[str | AttackSettings] | None = None,
    eps: Sequence[float | str] | float | str = "4/255",
    steps: int | None = None,
    at_input_size: bool = False,
    attacked: Mapping[str, Images] | None = None,
    transfer: Model | None = None,
    stand_ins: Sequence[SecondModel] | None = None,
    twin: Model | None = None,
    protect: Protect = None,
    second_model: SecondModel = "default",
    evade: Evader | None = None,
    mixed: bool = False,
    count: int = 100,
    holdout: int | None = None,
    pool: int | None = None,
    batch_sizes: Sequence[int] = (10, 50, 100),
    shares: Sequence[float] = (0.05, 1),
    trials: int = 200,
    alpha: float = DEFAULT_ALPHA,
    cache: PathLike | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Evaluation:
    """Count how often detectors flag clean images, attacked images and harmlessly changed images.

    The images are shuffled and split in three. The detectors are fitted on the first part, called the
    holdout. False positives are counted on the second part, called the pool. The attacks and the harmless
    changes, such as noise and JPEG compression, are applied to the rest.

    Args:
        model: The model to attack and to guard, from `load_model` or `wrap`.
        images: At least 200 clean images. About 1,500 are better, as they must fill all three parts. Give
            anything that `Sentry.fit` takes, or one of the names cifar10, cifar100, mnist, fashion-mnist and
            imagenet.
        detectors: One detector, a list of them, or a dict from titles to detectors. Each is a built-in name,
            the text `package.module:Class`, or an `ImageDetector`. By default they are the default detector
            and those of padding, squeezing, nearest-neighbour and low-confidence that suit the model.
        attacks: The names of the attacks. Write `pgd:1/255` to give one attack its own budget. The default is
            fgsm, pgd and minimal. For an embedding model it is pgd, targeted and minimal, and for a model
            without gradients it is square. If `attacked` is given, the default is no attack.
        eps: The budget, which is the most that an attack may change a pixel value, as a share of the pixel
            range. It can also be a list of budgets. Each attack runs with each budget.
        steps: The attacks' iterations. By default each attack takes its usual number.
        at_input_size: Whether images are resized to the model's input before they are changed.
        attacked: Sets of images that were attacked elsewhere, by title. The clean images that they were made
            from are recognised and dropped from `images`, so that no detector is fitted on them.
        transfer: Another model, to run the attacks against. Only images that also fool `model` count as
            successes.
        stand_ins: The models that the attack `transfer` is made on. By default they are three public models,
            among them the default second model.
        twin: A differentiable copy of a `model` that has no gradients, for the attacks to take theirs from.
        protect: The classes to protect, as for `Sentry`. The attacks then push images out of these classes,
            and the default detector looks for only that.
        second_model: The default detector's second model, as for `Sentry`. Here it reads the guarded
            model's input, and so gets no detail that a larger original has beyond that.
        evade: The settings of further attacks, which know the default detector and try to pass as clean. That
            detector must then be among the `detectors`.
        mixed: Whether a quarter of the holdout gets noise, and another quarter JPEG compression. This tests
            detectors that were fitted on images of mixed quality.
        count: The number of successful images wanted from each attack, and of images in each harmless set.
        holdout: The number of clean images to fit on. The default is half of the images, up to 1,000.
        pool: The number of clean images to test. The default is a quarter of the images, up to 400.
        batch_sizes: The sizes of the batches to test.
        shares: The shares of a batch that are attacked.
        trials: The number of random batches to test for each set of images, batch size and attacked share.
        alpha: The false positive rate at which verdicts are given.
        cache: A folder for attacked images and model passes, so that a stopped run resumes.
        seed: The seed for the splits, the attacks and the trials.
        progress: Whether to show progress bars on standard error.

    Returns:
        Every measured rate with its 95% interval, and the cost of each detector.

    Example:
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(300)
        >>> options = {"detectors": "default", "attacks": "pgd:32/255", "count": 20, "batch_sizes": [10]}
        >>> result = evaluate(digits.model, digits.images, trials=10, **options)
        >>> result.row("PGD 32/255", "default").auc.value > 0.8
        True
    """
    require_model(model)
    check_rate(alpha)
    if transfer is not None:
        require_model(transfer)
    if not isinstance(evade, Evader | None) or not isinstance(attacked, Mapping | None):
        raise ToposentryError("evade takes an Evader, and attacked a dict from titles to images")
    model, protected = with_twin(model, twin), protected_classes(model.recipe, protect)
    is_embedding = model.recipe.task == "embedding"
    if detectors is None:
        detectors = _EMBEDDING_DETECTORS if is_embedding else USUAL_DETECTORS
    prepared = _detectors(detectors, model, seed, protected, second_model)
    if evade is not None and "default" not in prepared:
        raise ToposentryError("evasion aims at the default detector; add it to the detectors")
    if attacks is None:
        attacks = _EMBEDDING_ATTACKS if is_embedding else USUAL_ATTACKS
        attacks = () if attacked else attacks if (transfer or model).has_gradients else ["square"]
    budgets, listed = [eps] if isinstance(eps, str | float | int) else eps, list[AttackSettings]()
    parse = partial(attack_grid, budgets=budgets, steps=steps, at_input_size=at_input_size, seed=seed)
    for attack in [attacks] if isinstance(attacks, str) else attacks:
        listed += parse([attack]) if isinstance(attack, str) else [attack]
    grid = list(dict.fromkeys(replace(one, protect=protected or one.protect) for one in listed))
    if transfer is not None and not grid:
        raise ToposentryError("transfer needs an attack to run on the other model; name one")
    check_counts(count)
    plan, attacked = Plan(tuple(batch_sizes), tuple(shares), trials, alpha), attacked or {}
    with TemporaryDirectory() as temporary:
        folder = Path(cache or temporary).expanduser()
        dataset = as_dataset(images, folder / "datasets")
        external = {title: read_attacked(title, given, model, folder) for title, given in attacked.items()}
        splits, pixels = _splits(dataset, holdout, pool, seed), [one.pixels for one in external.values()]
        is_original = Originals(np.concatenate(pixels)).recognise if pixels else None
        study = Study(
            model,
            dataset,
            Cache(folder),
            splits,
            is_excluded=is_original,
            stand_ins=stand_ins,
            progress=progress,
        )
        unmeasured = list[str]()

        def image_sets() -> Iterator[ImageSet]:
            for settings in grid:
                try:
                    yield study.image_set(settings, count, transfer)
                except TooFewSuccessesError as error:
                    unmeasured.append(str(error))
            for title, one in external.items():
                # Negative numbers say that these images have no originals in the data set.
                group = study.group("Attacked", one.pixels, -len(one.pixels))
                yield ImageSet(title, False, one.tried, {}, group)
            yield from harmless_sets(study, grid, count, at_input_size)

        fitted = study.mixed(at_input_size) if mixed else study.holdout
        evaluation, calibrated = examine(study, plan, prepared, image_sets(), fitted)
        evasions = () if evade is None else evasion_rows(study, calibrated["default"], evade, at_input_size)
        return replace(evaluation, evasions=tuple(evasions), unmeasured=tuple(unmeasured))


def _splits(dataset: Dataset, holdout: int | None, pool: int | None, seed: int) -> Splits:
    if holdout is None and dataset.size < _MIN_IMAGES:
        raise ToposentryError(
            f"{dataset.name} has {dataset.size} images, which must serve for fitting, testing and attacking; "
            f"give at least {_MIN_IMAGES}, and better 1,500"
        )
    usual = min(1_000, dataset.size // 2), min(400, dataset.size // 4)
    return Splits(usual[0] if holdout is None else holdout, usual[1] if pool is None else pool, seed)


def _detectors(
    given: Detectors, model: Model, seed: int, protected: tuple[int, ...], second_model: SecondModel
) -> dict[str, Detector]:
    """Return the detectors by title, each prepared for the model."""
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        given = {one if isinstance(one, str) else type(one).__name__: one for one in listed}
        if len(given) < len(set(listed)):
            raise ToposentryError("two detectors have one name; give a dict from names to detectors")
    if not given:
        raise ToposentryError("no detectors were given; name at least one")
    detectors, second = {}, memoised(partial(load_second_model, second_model, model))
    for name, one in given.items():
        detectors[name] = make_detector(one.lower() if is_built_in(one) else one, {})
        if isinstance(detector := detectors[name], DefaultDetector):
            detector.second_model = second()
            detector.protect(protected)
        detector.prepare(model, seed)
    if not any(isinstance(one, DefaultDetector) for one in detectors.values()):
        refuse_second_model(second_model)
    return detectors
