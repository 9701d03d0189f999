"""Loads the `.sentry` file, and notices when it has been replaced."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from toposentry.errors import ToposentryError, first_line
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.file import read_sentry
from toposentry.serving.alarm import Alarm
from toposentry.serving.http.settings import Settings


@dataclass(frozen=True)
class Fit:
    """What the stream alarm needs to know of a sentry. It holds neither the model nor the secret key.

    Attributes:
        name: The first 12 digits of the file's SHA-256.
        calibration: The scores of the clean images.
        radius: The distance within which two thumbnails are near copies.
    """

    name: str
    calibration: Calibration
    radius: float


@dataclass(frozen=True, eq=False)
class Loaded:
    """A sentry that is ready to judge, and its `Fit`."""

    sentry: Sentry
    fit: Fit


def check_file(settings: Settings) -> str:
    """Check that the file suits the settings, without loading its model. Return its usual device."""
    fitted = read_sentry(settings.file, settings.detector)
    Alarm(fitted.per_image(settings.alpha)[1], settings.run_length)
    return fitted.default_device()


class SentryFile:
    """The sentry in a file that may be renamed over, overwritten, or swapped behind a symbolic link.

    Attributes:
        loaded: The latest sentry that could be used.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, Path(settings.file).expanduser()
        self._tried = self._seen = self._signature()
        check_file(settings)
        self.loaded = self._load(self._name())

    def has_changed(self) -> bool:
        """Return whether the file differs from the one last tried, and has been still since the last call."""
        before, self._seen = self._seen, self._signature()
        return before == self._seen != self._tried

    def reload(self) -> None:
        """Load the changed file in place of `loaded`, or raise a `ToposentryError` and keep the old one."""
        self._tried = self._seen
        try:
            check_file(self._settings)
            # The same content may only have been touched or copied.
            if (name := self._name()) != self.loaded.fit.name:
                loaded = self._load(name)
                # If it changed again, the name may not be the sentry's. A later call then loads it anew.
                if self._signature() == self._tried:
                    self.loaded = loaded
        except ToposentryError:
            raise
        except Exception as error:  # Loading a model can fail in many ways, and none may stop the service.
            raise ToposentryError(
                f"cannot load its model ({type(error).__name__}: {first_line(error)})"
            ) from error

    def _load(self, name: str) -> Loaded:
        settings = self._settings
        sentry = Sentry.load(
            settings.file,
            settings.model,
            second_model=settings.second_model,
            detector=settings.detector,
            device=settings.device,
        )
        return Loaded(sentry, Fit(name, sentry.fitted.per_image(settings.alpha)[1], sentry.fitted.radius))

    def _name(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:12]

    def _signature(self) -> tuple[int, ...]:
        """Return numbers that change whenever the path leads to other content. Links are followed."""
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
