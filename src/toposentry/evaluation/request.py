"""`evaluate`: from what a user asks for to the protocol's parts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from toposentry.attacks.run import AttackSettings
from toposentry.detectors import Detector, ImageDetector, is_built_in, make_detector
from toposentry.errors import ToposentryError
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import Dataset, as_dataset
from toposentry.evaluation.evading import Evader, evasion_rows
from toposentry.evaluation.external import Originals, read_attacked
from toposentry.evaluation.plan import Plan, attack_grid
from toposentry.evaluation.protocol import examine, harmless_sets
from toposentry.evaluation.results import Evaluation
from toposentry.evaluation.study import ImageSet, Splits, Study, TooFewSuccessesError
from toposentry.files import PathLike
from toposentry.images import Images
from toposentry.models import Model
from toposentry.models.model import require_model
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate

USUAL_DETECTORS = ("default", "padding", "squeezing", "nearest-neighbour", "low-confidence")
USUAL_ATTACKS = ("fgsm", "pgd", "minimal")
_MIN_IMAGES = 200
Detectors = str | ImageDetector | Sequence[str | ImageDetector] | Mapping[str, str | ImageDetector]


def evaluate(
    model: Model,
    images: Images | Dataset,
    *,
    detectors: Detectors = USUAL_DETECTORS,
    attacks: Sequence[str | AttackSettings] | None = None,
    eps: Sequence[float | str] | float | str = "4/255",
    steps: int | None = None,
    at_input_size: bool = False,
    attacked: Mapping[str, Images] | None = None,
    transfer: Model | None = None,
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
    """Measure `detectors` on the clean `images`, on attacks of them and on harmless changes.

    A detector is a name, `package.module:Class`, or an `ImageDetector`. `holdout` images are fitted on, with
    a quarter under noise and a quarter recompressed if `mixed`; `pool` others are tested; and each attack
    runs on the rest until it has `count` successes. `attacked` names sets that were attacked elsewhere, and
    then `attacks` defaults to none. With `transfer`, the attacks work on that model instead. `evade` adds the
    attackers who know the default detector. With a `cache` folder, a stopped run resumes.
    """
    require_model(model)
    check_rate(alpha)
    if transfer is not None:
        require_model(transfer)
    if not isinstance(evade, Evader | None) or not isinstance(attacked, Mapping | None):
        raise ToposentryError("evade takes an Evader, and attacked a dict from titles to images")
    made = _detectors(detectors, model, seed)
    if evade is not None and "default" not in made:
        raise ToposentryError("evasion aims at the default detector; add it to the detectors")
    if attacks is None:
        attacks = () if attacked else USUAL_ATTACKS
    grid = _attacks([attacks] if isinstance(attacks, str) else attacks, eps, steps, at_input_size, seed)
    if transfer is not None and not grid:
        raise ToposentryError("transfer needs an attack to run on the other model; name one")
    plan = Plan(
        grid,
        count,
        batch_sizes=tuple(batch_sizes),
        shares=tuple(shares),
        trials=trials,
        clean_trials=trials,
        training=0,
        alpha=alpha,
    )
    with TemporaryDirectory() as temporary:
        folder = Path(cache or temporary).expanduser()
        dataset = as_dataset(images, folder / "datasets")
        outside = {
            title: read_attacked(title, given, model, folder) for title, given in (attacked or {}).items()
        }
        splits = _splits(dataset, holdout, pool, seed)
        barred = (
            Originals(np.concatenate([one.pixels for one in outside.values()])).recognise if outside else None
        )
        study = Study(model, dataset, Cache(folder), splits, is_barred=barred, progress=progress)
        unmeasured = list[str]()

        def image_sets() -> Iterator[ImageSet]:
            for settings in grid:
                try:
                    yield study.image_set(settings, count, transfer)
                except TooFewSuccessesError as error:
                    unmeasured.append(str(error))
            for title, one in outside.items():
                yield ImageSet(
                    title, False, one.tried, {}, study.group("Attacked", one.pixels, -len(one.pixels))
                )
            yield from harmless_sets(study, plan, at_input_size)

        fitted = study.mixed(at_input_size) if mixed else study.holdout
        evaluation, calibrated = examine(study, plan, made, image_sets(), fitted)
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


def _attacks(
    attacks: Sequence[str | AttackSettings],
    eps: Sequence[float | str] | float | str,
    steps: int | None,
    at_input_size: bool,
    seed: int,
) -> tuple[AttackSettings, ...]:
    budgets = [eps] if isinstance(eps, str | float | int) else eps
    grids = (
        attack_grid([attack], budgets, steps, at_input_size=at_input_size, seed=seed)
        if isinstance(attack, str)
        else [attack]
        for attack in attacks
    )
    return tuple(dict.fromkeys(settings for grid in grids for settings in grid))


def _detectors(given: Detectors, model: Model, seed: int) -> dict[str, Detector]:
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        given = {one if isinstance(one, str) else type(one).__name__: one for one in listed}
        if len(given) < len(set(listed)):
            raise ToposentryError("two detectors have one name; give a dict from names to detectors")
    if not given:
        raise ToposentryError("no detectors were given; name at least one")
    return {name: _detector(one, model, seed) for name, one in given.items()}


def _detector(given: str | ImageDetector, model: Model, seed: int) -> Detector:
    detector = make_detector(given.lower() if is_built_in(given) else given, {})
    detector.prepare(model, seed)
    return detector
