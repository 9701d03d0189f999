"""The public face: fit once, then scan."""

import secrets
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from toposentry.arrays import join, take
from toposentry.detectors import BatchDetector, make_detector
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images import Images, ImageStream
from toposentry.images.stream import as_stream
from toposentry.models import Model, restore_model
from toposentry.models.model import probe_images, require_model
from toposentry.results import FitSummary, ImageResult, Report, suspicion
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate
from toposentry.sentry.comparing import compare
from toposentry.sentry.file import Fitted, read_sentry, write_sentry
from toposentry.sentry.fitting import fit
from toposentry.sentry.reference import FEWEST_IN_BATCH, Reference
from toposentry.sentry.scanning import scan


class Sentry:
    """Guards one model. `summary` describes the latest `fit`.

    `seed` splits the clean images. `key` draws each image's views: leave it out, so that it is secret, except
    in experiments that must repeat. `settings` go to the detector, such as `order` or `layers`.
    """

    def __init__(
        self,
        model: Model,
        detector: str = "default",
        *,
        seed: int = 0,
        key: bytes | None = None,
        **settings: Any,
    ):
        require_model(model)
        if seed < 0:
            raise ToposentryError(f"seed is {seed}; give a whole number from 0 up")
        if key is not None and not isinstance(key, bytes):
            raise ToposentryError(f"key is a {type(key).__name__}; give bytes, or leave it out")
        # NumPy's scalars, as a sweep gives them, have no JSON.
        settings = {
            name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            for name, value in settings.items()
        }
        if isinstance(made := make_detector(detector, settings), BatchDetector):
            made.check_model(model)
        self.model = model
        self.detector = detector
        self.summary: FitSummary | None = None
        self._seed, self._key, self._settings = seed, key, settings
        self._fitted: Fitted | None = None

    def fit(
        self,
        images: Images | ImageStream,
        *,
        attacked: Images | ImageStream | None = None,
        independent: bool = False,
        screen: bool = True,
        progress: bool = False,
    ) -> Self:
        """Learn what clean images are like. Give at least 100, drawn as incoming images will be.

        The papers' detectors can also train on `attacked` examples, made from other images than these.
        Near copies count once, here and in every scan, unless the images are declared `independent`.

        The default detector sets aside images that score as attacks do, names them in `summary.set_aside`,
        and refuses the fit if there are many. `screen=False` keeps them all.
        """
        key = secrets.token_bytes(32) if self._key is None else self._key
        examples = None if attacked is None else as_stream(attacked)
        self._fitted, self.summary = fit(
            self.model,
            self.detector,
            self._settings,
            key,
            self._seed,
            as_stream(images),
            examples,
            independent=independent,
            screen=screen,
            progress=progress,
        )
        return self

    def scan(
        self, images: Images | ImageStream, *, alpha: float = DEFAULT_ALPHA, progress: bool = False
    ) -> Report:
        """Judge each image and the batch. `alpha` bounds the chance that a clean one is not called clean."""
        fitted = self.fitted
        check_rate(alpha)
        judge = scan if self.judges_images else compare
        return judge(self.model, fitted, as_stream(images), float(alpha), progress=progress)

    def check(self, image: Images, *, alpha: float = DEFAULT_ALPHA) -> ImageResult:
        """Judge one image, or the most suspicious frame of an animated file. An unreadable one raises."""
        self.fitted.per_image()
        report = self.scan(image, alpha=alpha)
        if report.unreadable:
            raise ToposentryError(f"cannot read {report.unreadable[0].path}: {report.unreadable[0].reason}")
        if (count := sum(result.frame == 0 for result in report.images)) != 1:
            raise ToposentryError(f"check takes one image and got {count}; use scan for several")
        return min(report.images, key=suspicion)

    @property
    def judges_images(self) -> bool:
        """False for a batch detector, which leaves each image's verdict, p-value and score None."""
        return not isinstance(self.fitted.detector, BatchDetector)

    @property
    def smallest_alpha(self) -> float:
        return self.fitted.calibration.smallest_alpha

    def save(self, path: PathLike) -> None:
        """Write the file atomically, readable by its owner only, since it holds the key."""
        write_sentry(path, self.fitted)

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: Model | nn.Module | PathLike | None = None,
        *,
        device: str | torch.device = "auto",
    ) -> Self:
        """Open a saved sentry, which follows the recipe in its file, precision included.

        Give `model` if it was your own module, or if its folder has moved. It must be the fitted one.
        """
        fitted = read_sentry(path)
        recipe = fitted.fingerprint.recipe
        vectors = None if fitted.class_vectors is None else torch.tensor(fitted.class_vectors)
        found = restore_model(
            recipe, vectors, model, device if device != "auto" else fitted.fingerprint.default_device()
        )
        fitted.fingerprint.verify(found)
        try:
            sentry = cls(Model(found.network, recipe, vectors), fitted.detector_name, **fitted.chosen)
            sentry._fitted = fitted
            sentry._rehearse()
        except Exception as error:  # Arrays that do not fit one another fail in many ways.
            raise ToposentryError(
                f"a trial scan with {path} failed ({type(error).__name__}: {first_line(error)}); "
                "unless that is the model's own fault, fit again"
            ) from error
        return sentry

    def _rehearse(self) -> None:
        """Find any fault in a loaded file now, and not in the middle of a scan."""
        model, fitted = self.model, self.fitted
        detector, probe = fitted.detector, probe_images(model.preprocess)[:1]
        if not isinstance(detector, BatchDetector):
            self.scan(probe, alpha=(1 + self.smallest_alpha) / 2).to_json()
            return
        assert isinstance(fitted.calibration, Reference)
        described = join([detector.describe(detector.measure(model, probe, [b""]))] * FEWEST_IN_BATCH)
        detector.test(
            take(fitted.calibration.sample, slice(FEWEST_IN_BATCH)), described, permutations=1, seed=0
        )
        if len({len(values) for values in fitted.calibration.sample.values()}) != 1:
            raise ToposentryError("its reference arrays differ in length")

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise ToposentryError("this sentry is not fitted; call fit(clean_images) or Sentry.load(path)")
        return self._fitted
