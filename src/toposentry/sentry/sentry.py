"""Defines `Sentry`, which users fit once and then scan with."""

import secrets
from typing import Any, Self

import numpy as np
import torch

from toposentry.arrays import join, take
from toposentry.detectors import BatchDetector, DefaultDetector, ImageDetector, is_built_in, make_detector
from toposentry.detectors.default.detector import second_model_of
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images import Images, ImageStream
from toposentry.images.stream import as_stream
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel
from toposentry.models.model import require_model
from toposentry.models.protected import Protect, protected_classes
from toposentry.models.wrapping import Wrappable
from toposentry.results import FitSummary, ImageResult, Report, suspicion
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate
from toposentry.sentry.comparing import compare
from toposentry.sentry.extending import extend
from toposentry.sentry.file import FittedSentry, read_sentry, write_sentry
from toposentry.sentry.fitting import FitPlan, fit
from toposentry.sentry.own_detector import check_restored
from toposentry.sentry.reference import MIN_BATCH_SIZE, Reference
from toposentry.sentry.scanning import judge, scan
from toposentry.sentry.second_record import second_model_for


class Sentry:
    """Guards one model. Fit it on clean images, and it gives a verdict on each new one.

    A sentry wraps a detector, which gives each image a score. The sentry compares that score with those of
    clean images to reach a verdict: `clean`, `attacked` (crafted to fool the model) or `altered` (unlike the
    clean images in another way). A batch detector instead tests a whole batch, and scores no single image.

    Several threads can scan with one sentry. They take turns to run the model.

    Args:
        model: The model to guard, from `load_model` or `wrap`.
        detector: The name of a built-in detector, or your own `ImageDetector`. Yours may be an instance,
            which the sentry copies before fitting, or the text `package.module:Class`.
        protect: The classes that matter, by name or index, such as "unsafe". The default detector then flags
            only images that may have been pushed out of them, and catches more of those. An image that the
            model still puts in a protected class is always `clean`. For a multi-label model, it looks for
            these labels being turned off.
        second_model: Another model, whose opinion of each image the default detector compares with the
            guarded model's. Give anything that `load_model` or `wrap` takes or returns. A model that
            attackers lack is the real defence against one who knows this library. `"default"` downloads a
            small public model, unless the variable `TOPOSENTRY_SECOND_MODEL` names another. None or `"none"`
            turns it off. A module or an exported file that is not wrapped gets the guarded model's
            preprocessing.
        seed: Decides how the clean images are split. The detector learns from some, and the scores of the
            others are kept to compare new scores with.
        key: The secret that seeds each image's views, which are random harmless variations such as a crop. An
            attacker who knew the key could predict the views, and tune an attack to survive them. Leave it
            out, so that a random key is made, except in experiments that must be repeatable.
        **settings: Options of a built-in detector, such as `order` or `layers`.

    Attributes:
        model: The guarded model.
        second_model: The second model, or None without one.
        detector: The detector's name.
        summary: How the latest `fit` used its images, or None before the first.

    Example:
        >>> from toposentry import attack
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(250)
        >>> sentry = Sentry(digits.model, key=b"example").fit(digits.images[:200])
        >>> sentry.scan(digits.images[200:230]).verdict
        'clean'
        >>> attacked = attack(digits.model, digits.images[230:], eps="32/255")
        >>> sentry.scan([one.image for one in attacked if one.success]).verdict
        'attacked'
    """

    def __init__(
        self,
        model: Model,
        detector: str | ImageDetector = "default",
        *,
        protect: Protect = None,
        second_model: SecondModel = "default",
        seed: int = 0,
        key: bytes | None = None,
        **settings: Any,
    ):
        require_model(model)
        if seed < 0:
            raise ToposentryError(f"seed is {seed}; give a whole number from 0 up")
        if key is not None and not isinstance(key, bytes):
            raise ToposentryError(f"key is a {type(key).__name__}; give bytes, or leave it out")
        # The settings are saved as JSON, which cannot hold the NumPy scalars that a parameter sweep gives.
        settings = {
            name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            for name, value in settings.items()
        }
        if isinstance(built := make_detector(detector, settings), BatchDetector):
            built.prepare(model, seed)
        self._protected = protected_classes(model.recipe, protect)
        if self._protected and not isinstance(built, DefaultDetector):
            raise ToposentryError(
                "only the default detector can protect classes; leave protect or the detector out"
            )
        self.model, self.second_model = model, second_model_for(built, second_model, model)
        self.detector = detector if is_built_in(detector) else type(built).__name__
        self.summary: FitSummary | None = None
        self._given_detector, self._seed, self._key, self._settings = detector, seed, key, settings
        self._fitted: FittedSentry | None = None

    def fit(
        self,
        images: Images | ImageStream,
        *,
        attacked: Images | ImageStream | None = None,
        independent: bool = False,
        screen: bool = True,
        progress: bool = False,
    ) -> Self:
        """Learn what clean images are like.

        Args:
            images: Images that you know to be clean, from the same source as those you will scan. More images
                support a lower false positive rate: the default detector needs 100 for 0.05, and reaches
                0.001 with 1,000. Give paths, folders, PIL images, arrays, tensors, or any list or loader of
                them.
            attacked: Attacked examples, for a detector that can train on them, such as `lid` or `mmd`. They
                must be made from other images than the clean ones. The default detector takes none.
            independent: Whether to count near copies as separate images, here and in every scan. By default a
                group of near copies, such as a burst of photographs, counts once.
            screen: Whether the default detector leaves out images that score far above the rest. They may be
                attacked, and keeping them would let similar attacks pass. `summary.set_aside` names them, and
                the fit raises an error if there are many.
            progress: Whether to show a progress bar on standard error.

        Returns:
            The sentry itself.

        Example:
            >>> from toposentry.demo.digits import digit_setup
            >>> digits = digit_setup(120)
            >>> Sentry(digits.model).fit(digits.images).smallest_alpha < 0.05
            True
        """
        key = secrets.token_bytes(32) if self._key is None else self._key
        clean, examples = as_stream(images), None if attacked is None else as_stream(attacked)
        options = {"independent": independent, "screen": screen, "progress": progress}
        plan = FitPlan(
            self._given_detector, self._settings, key, self._seed, self._protected, self.second_model
        )
        self._fitted, self.summary = fit(self.model, plan, clean, examples, **options)
        return self

    def extend(self, images: Images | ImageStream, *, screen: bool = True, progress: bool = False) -> Self:
        """Add clean images to a fitted sentry. The images of the first fit are not needed.

        The new images join those that set the p-values. The false positive rate then holds for a source that
        is like all the clean images together, and `smallest_alpha` falls. Add unflagged images as well as
        cleared ones: flagged images alone raise the threshold, so that more weak attacks pass.

        Args:
            images: Images that you know to be clean, in any form that `fit` takes. Those that the sentry
                already has are left out.
            screen: Whether to leave out images that score far above the rest, as for `fit`.
            progress: Whether to show a progress bar on standard error.

        Returns:
            The sentry itself. Its `summary.extension` says how far the threshold moved.

        Example:
            >>> from toposentry.demo.digits import digit_setup
            >>> digits = digit_setup(400)
            >>> sentry = Sentry(digits.model, key=b"example").fit(digits.images[:120])
            >>> sentry.smallest_alpha > 0.02 > sentry.extend(digits.images[120:]).smallest_alpha
            True
        """
        if not self.judges_images:
            raise ToposentryError(
                f"{self.detector} tests whole batches, and cannot be extended; fit it again"
            )
        stream = as_stream(images)
        self._fitted, self.summary = extend(self.model, self.fitted, stream, screen=screen, progress=progress)
        return self

    def scan(
        self, images: Images | ImageStream, *, alpha: float = DEFAULT_ALPHA, progress: bool = False
    ) -> Report:
        """Give a verdict on each image, and one on the whole batch.

        Args:
            images: The images, in any form that `fit` takes.
            alpha: The false positive rate. A clean image, or a clean batch, gets another verdict than `clean`
                with at most this probability.
            progress: Whether to show a progress bar on standard error.

        Returns:
            The batch's verdict, a row for each image, and a list of the files that could not be read.

        Example:
            >>> from toposentry.demo.digits import digit_setup
            >>> digits = digit_setup(130)
            >>> report = Sentry(digits.model).fit(digits.images[:120]).scan(digits.images[120:])
            >>> len(report.images)
            10
        """
        fitted = self.fitted
        check_rate(alpha)
        run = scan if self.judges_images else compare
        return run(self.model, fitted, as_stream(images), float(alpha), progress=progress)

    def check(self, image: Images, *, alpha: float = DEFAULT_ALPHA) -> ImageResult:
        """Give a verdict on one image, together with the model's own output for it.

        Args:
            image: The bytes of an image file, a binary file, a path, a PIL image, an array or a tensor.
            alpha: The false positive rate, as for `scan`.

        Returns:
            The image's result. It has the model's `outputs` and `embedding`, so a service needs no forward
            pass of its own. For an animated file it is that of the most suspicious frame.

        Raises:
            ToposentryError: If the image cannot be read.

        Example:
            >>> from toposentry.demo.digits import digit_setup
            >>> digits = digit_setup(121)
            >>> result = Sentry(digits.model).fit(digits.images[:120]).check(digits.images[120])
            >>> (result.verdict == "clean") == (result.p_value > 0.05)
            True
        """
        stream = as_stream(image)
        parts = judge(self.model, self.fitted, stream, alpha, progress=False, with_outputs=True)
        results = [result for part in parts for result in part.images]
        if stream.unreadable:
            raise ToposentryError(f"cannot read {stream.unreadable[0].path}: {stream.unreadable[0].reason}")
        if (count := sum(result.frame == 0 for result in results)) != 1:
            raise ToposentryError(f"check takes one image and got {count}; use scan for several")
        return min(results, key=suspicion)

    @property
    def protect(self) -> tuple[str, ...]:
        """The names of the protected classes. Without any, every change of the prediction counts."""
        return tuple(dict.fromkeys(self.model.labels[index] for index in self._protected))

    @property
    def judges_images(self) -> bool:
        """Whether each image gets a verdict. A batch detector leaves an image's verdict and scores None."""
        return not isinstance(self.fitted.detector, BatchDetector)

    @property
    def smallest_alpha(self) -> float:
        """The lowest `alpha` that `scan` accepts.

        More clean images lower it. For a batch detector, it depends only on the number of permutations in the
        test.
        """
        return self.fitted.calibration.smallest_alpha

    @property
    def fitted(self) -> FittedSentry:
        """Everything that the fit learnt, which is what `save` writes."""
        if self._fitted is None:
            raise ToposentryError("this sentry is not fitted; call fit(clean_images) or Sentry.load(path)")
        return self._fitted

    def save(self, path: PathLike) -> None:
        """Write the sentry to a file. Only its owner can read the file, because it contains the secret `key`.

        An attacker who had the key could predict the detector's random choices, and tune an attack to them.

        Args:
            path: Where to write. An existing file is replaced in one step, so a failure leaves it whole.
        """
        if (expected := self.fitted.probe_scores) is not None:
            detector, calibration = self.fitted.per_image()
            if isinstance(restored := detector.restore(*detector.state()), DefaultDetector):
                restored.second_model = self.second_model
            check_restored(self.model, restored, calibration, expected)
        write_sentry(path, self.fitted)

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: Model | Wrappable | PathLike | None = None,
        *,
        second_model: SecondModel = None,
        detector: type[ImageDetector] | str | None = None,
        device: str | torch.device = "auto",
    ) -> Self:
        """Open a saved sentry, and load the model that it was fitted on.

        The model runs as it did during the fit, with the same preprocessing and the same dtype (float32 or
        bfloat16).

        So that a file cannot run code, loading never imports a module that the file names. If the model or
        the detector is your own code, you must therefore pass it again.

        Args:
            path: The file that `save` wrote.
            model: The model that the sentry was fitted on. It is needed only if the model is your own code,
                or its files have moved. A model with other weights, preprocessing or outputs raises an error,
                because the saved scores of clean images would not apply to it.
            second_model: The same for the second model.
            detector: The class of your own detector, or the text `package.module:Class`.
            device: Where to run the model. By default that is CUDA, if it is available. A sentry that was
                fitted in bfloat16 or int8 on a CPU stays on the CPU, because other devices round differently.

        Returns:
            The sentry, ready to scan.

        Example:
            >>> from tempfile import TemporaryDirectory
            >>> from toposentry.demo.digits import digit_setup
            >>> digits = digit_setup(120)
            >>> with TemporaryDirectory() as folder:
            ...     Sentry(digits.model).fit(digits.images).save(f"{folder}/digits.sentry")
            ...     Sentry.load(f"{folder}/digits.sentry", digits.model).detector
            'default'
        """
        fitted = read_sentry(path, detector)
        device = fitted.default_device() if device == "auto" else device
        restored, given = fitted.fingerprint.restore(fitted.class_vectors, model, device), None
        if fitted.second is not None and isinstance(fitted.detector, DefaultDetector):
            fitted.detector.second_model = fitted.second.restore(second_model, restored.device)
        elif second_model not in (None, "none"):
            raise ToposentryError(f"{path} was fitted without a second model; leave that out, or fit again")
        if fitted.probe_scores is not None:
            given, calibration = fitted.per_image()
            check_restored(restored, given, calibration, fitted.probe_scores)
        try:
            detector_or_name = fitted.detector_name if given is None else given
            sentry = cls(
                restored,
                detector_or_name,
                protect=fitted.protected,
                second_model=second_model_of(fitted.detector),
                **fitted.chosen,
            )
            sentry._fitted = fitted
            sentry._trial_scan()
        except Exception as error:  # Arrays that do not fit one another fail in many ways.
            raise ToposentryError(
                f"a trial scan with {path} failed ({type(error).__name__}: {first_line(error)}); "
                "unless that is the model's own fault, fit again"
            ) from error
        return sentry

    def _trial_scan(self) -> None:
        """Scan a test image, so that any fault in a loaded file shows now and not in the middle of a scan."""
        model, fitted = self.model, self.fitted
        detector, probe = fitted.detector, model.preprocess.probe_images()[:1]
        if not isinstance(detector, BatchDetector):
            self.scan(probe, alpha=(1 + self.smallest_alpha) / 2).to_json()
            return
        assert isinstance(fitted.calibration, Reference)
        sample = fitted.calibration.sample
        batch = join([detector.describe(detector.measure(model, probe, [b""]))] * MIN_BATCH_SIZE)
        detector.test(take(sample, slice(MIN_BATCH_SIZE)), batch, permutations=1, seed=0)
        if len({len(values) for values in sample.values()}) != 1:
            raise ToposentryError("its reference arrays differ in length")
