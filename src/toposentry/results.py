"""The frozen results of a fit and a scan, and their JSON and CSV."""

import csv
import io
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal
from unicodedata import category

from toposentry.arrays import Array, Floats

Verdict = Literal["clean", "attacked", "altered"]
BatchVerdict = Verdict | Literal["incomplete"]


@dataclass(frozen=True)
class Unreadable:
    path: str
    reason: str


@dataclass(frozen=True)
class ImageResult:
    """One image, or one frame of a file.

    `verdict` is other than `clean` exactly when `p_value` is at most alpha. `score` is the evidence for
    `attacked`, or for `altered` from a detector that gives only that, and `evidence` holds the detector's
    separate measurements. A batch detector judges no single image, and leaves them None and empty.
    """

    path: str
    prediction: str
    verdict: Verdict | None = None
    p_value: float | None = None
    score: float | None = None
    frame: int = 0
    attacked_p_value: float | None = None
    altered_p_value: float | None = None
    evidence: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Exhibit:
    """Material for the HTML page on `Report.images[index]`.

    `thumbnail` is H x W x 3. `cloud` holds the image's embedding and then its views', one a row, if it has
    any.
    """

    index: int
    thumbnail: Array
    cloud: Floats | None
    view_predictions: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """A scanned batch. It is `incomplete` where it would be `clean` but some files could not be read.

    Without `tells_attacks` the detector also flags harmless changes, and so says `altered` and never
    `attacked`. An image is flagged when its score is above `threshold`. `distinct` is the number of images in
    the batch test, and `too_small` says that so few could not have been called attacked whatever their
    scores. `exhibits` covers the most suspicious images only.

    A batch detector has a `statistic` and no `threshold`, and its `clean_scores` are the permuted statistics.
    """

    verdict: BatchVerdict
    p_value: float
    alpha: float
    detector: str
    tells_attacks: bool
    threshold: float | None
    statistic: float | None
    model: str
    distinct: int
    too_small: bool
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]
    images: tuple[ImageResult, ...] = field(repr=False)
    clean_scores: Floats = field(repr=False, compare=False)
    exhibits: tuple[Exhibit, ...] = field(repr=False, compare=False)

    @property
    def judges_images(self) -> bool:
        return self.threshold is not None

    def count(self, verdict: Verdict) -> int:
        return sum(image.verdict == verdict for image in self.images)

    def flagged(self) -> list[ImageResult]:
        """The images that are `attacked` or `altered`, most suspicious first."""
        return sorted((image for image in self.images if image.verdict not in ("clean", None)), key=suspicion)

    def outcome(self, *, any_image: bool = False) -> BatchVerdict:
        """What to act on: the batch's verdict or, with `any_image`, the gravest of it and the images'.

        Unreadable files outrank everything but an attack.
        """
        verdicts = {self.verdict, *(image.verdict for image in self.images if any_image)}
        if "attacked" in verdicts:
            return "attacked"
        if self.unreadable:
            return "incomplete"
        return "altered" if "altered" in verdicts else "clean"

    def to_json(self) -> str:
        content = {
            "verdict": self.verdict,
            "p_value": self.p_value,
            "alpha": self.alpha,
            "detector": self.detector,
            "tells_attacks": self.tells_attacks,
            "threshold": self.threshold,
            "statistic": self.statistic,
            "model": self.model,
            "distinct": self.distinct,
            "too_small": self.too_small,
            "unreadable": [asdict(file) for file in self.unreadable],
            "skipped": self.skipped,
            "images": [asdict(image) for image in self.images],
        }
        return json.dumps(content, indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """A row an image, then a row an unreadable file, so that no file can be missed for being absent."""
        rows = [asdict(image) for image in self.images]
        for row in rows:
            row.update(row.pop("evidence"))
        columns = ["path", "prediction", "verdict", "p_value", "score"]
        columns = list(rows[0]) if rows else columns
        rows += [{**asdict(file), "verdict": "unreadable"} for file in self.unreadable]
        text = io.StringIO()
        writer = csv.DictWriter(text, [*columns, "reason"], lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
        return text.getvalue()


@dataclass(frozen=True)
class FitSummary:
    """How the clean images were used. `accuracy` is None unless they carried labels.

    `training` images each met one attacked example. With `keeps_pixels`, the file holds the reference images.
    """

    reference: int
    calibration: int
    holdout: int
    training: int
    unused: int
    duplicates: int
    keeps_pixels: bool
    tells_attacks: bool
    smallest_alpha: float
    accuracy: float | None
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]


def suspicion(image: ImageResult) -> tuple[int, float, float]:
    """A sort key that puts the most suspicious image first."""
    return (
        ("attacked", "altered", "clean", None).index(image.verdict),
        image.p_value or 0,
        -(image.score or 0),
    )


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelt out, as in a Python string."""
    # Spaces and joiners of any kind are ordinary in file names, and harmless.
    return "".join(
        char if char.isprintable() or category(char) == "Zs" or char in "\u200c\u200d" else ascii(char)[1:-1]
        for char in text
    )


def _inert(value: object) -> object:
    """A cell that a spreadsheet shows as text rather than runs as a formula."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)
