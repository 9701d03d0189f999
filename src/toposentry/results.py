"""The frozen results of a fit and a scan, and their JSON and CSV."""

import csv
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal
from unicodedata import category

from toposentry.arrays import Array, Floats
from toposentry.errors import import_extra

Verdict = Literal["clean", "attacked", "altered"]
BatchVerdict = Verdict | Literal["incomplete"]
_TEXT_COLUMNS = ("path", "prediction", "verdict", "reading", "reason")


@dataclass(frozen=True)
class Unreadable:
    path: str
    reason: str


@dataclass(frozen=True)
class Skipped(Unreadable):
    """A file in a watched folder that is plainly no image, such as text."""


@dataclass(frozen=True)
class ImageResult:
    """One image, or one frame of a file.

    `verdict` is other than `clean` exactly when `p_value` is at most alpha. `score` is the evidence for
    `attacked`, or for `altered` from a detector that gives only that, and `evidence` holds the detector's
    separate measurements. A batch detector judges no single image, and leaves them None and empty.

    `reading` is None unless the image was flagged for another reading than its usual one, such as the one
    that ignores its EXIF orientation. `prediction` and `evidence` are then that reading's. A `trusted` image
    made up much of the clean ones, as a placeholder does, and is clean whatever its score.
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
    reading: str | None = None
    trusted: bool = False


@dataclass(frozen=True)
class Arrival:
    """An image in a stream, or a file that could not be read, numbered from 1.

    It is `counted` as independent evidence unless it is a near copy of a recent one, or a further frame.
    Those add evidence only if they score above every clean image. The `alarm` rings when the evidence's
    `level` reaches 1, and the evidence then starts again.
    """

    number: int
    result: ImageResult | Unreadable
    counted: bool
    level: float
    alarm: Verdict | None

    @property
    def verdict(self) -> str:
        if isinstance(self.result, Skipped):
            return "skipped"
        return "unreadable" if isinstance(self.result, Unreadable) else str(self.result.verdict)

    @classmethod
    def from_json(cls, line: bytes) -> Arrival:
        content = json.loads(line)
        kind = {"unreadable": Unreadable, "skipped": Skipped}.get(content["verdict"], ImageResult)
        result = kind(
            **{column.name: content[column.name] for column in fields(kind) if column.name in content}
        )
        return cls(content["number"], result, content["counted"], content["level"], content["alarm"])

    def to_json(self) -> str:
        """One line of ASCII."""
        content = {"number": self.number, **asdict(self.result), "verdict": self.verdict}
        stream = {"counted": self.counted, "level": self.level, "alarm": self.alarm}
        return json.dumps(content | stream, allow_nan=False) + "\n"


@dataclass(frozen=True)
class ImageCard:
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
    `attacked`. An image is flagged when its score is above `threshold`. `distinct` is the number of
    independent scenes, and `flagged_scenes` of those with a flagged image. `too_small` says that so few could
    not have been called attacked whatever their scores. `cards` covers the most suspicious images only.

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
    flagged_scenes: int
    too_small: bool
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]
    images: tuple[ImageResult, ...] = field(repr=False)
    clean_scores: Floats = field(repr=False, compare=False)
    cards: tuple[ImageCard, ...] = field(repr=False, compare=False)

    @property
    def judges_images(self) -> bool:
        return self.threshold is not None

    def count(self, verdict: Verdict) -> int:
        return sum(image.verdict == verdict for image in self.images)

    def flagged(self) -> list[ImageResult]:
        """The images that are `attacked` or `altered`, most suspicious first."""
        return sorted((image for image in self.images if image.verdict not in ("clean", None)), key=suspicion)

    def outcome(self, *, any_image: bool = False) -> BatchVerdict:
        """What to act on: the batch's verdict or, with `any_image`, the gravest of it and the images'."""
        verdicts = {self.verdict, *(image.verdict for image in self.images if any_image)}
        return outcome(verdicts | {"incomplete" if self.unreadable else None})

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
            "flagged_scenes": self.flagged_scenes,
            "too_small": self.too_small,
            "unreadable": [asdict(file) for file in self.unreadable],
            "skipped": self.skipped,
            "images": [vars(image) for image in self.images],
        }
        return json.dumps(content, indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        columns, text = self._columns(), io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in zip(*columns.values(), strict=True))
        return text.getvalue()

    def to_parquet(self) -> bytes:
        """The CSV's table, with names kept exactly but for bytes that are not UTF-8."""
        pyarrow, parquet = (import_extra(name, "ray") for name in ("pyarrow", "pyarrow.parquet"))
        arrays = {}
        for name, values in self._columns().items():
            if name in _TEXT_COLUMNS:
                texts = [value and value.encode(errors="backslashreplace") for value in values]
                arrays[name] = pyarrow.array(texts, "string")
            else:
                arrays[name] = pyarrow.array(
                    values, {"frame": "int32", "trusted": "bool"}.get(name, "float64")
                )
        parquet.write_table(pyarrow.table(arrays), content := io.BytesIO())
        return content.getvalue()

    def _columns(self) -> dict[str, list[Any]]:
        """A row an image, then a row an unreadable file, so that no file can be missed for being absent."""
        rows = [{**image.evidence, **vars(image)} for image in self.images]
        rows += [{**vars(file), "verdict": "unreadable"} for file in self.unreadable]
        own = [column.name for column in fields(ImageResult)]
        cut = own.index("evidence")
        names = [*own[:cut], *(self.images[0].evidence if self.images else ()), "reason", *own[cut + 1 :]]
        return {name: [row.get(name) for row in rows] for name in names}


@dataclass(frozen=True)
class FitSummary:
    """How the clean images were used. `accuracy` is None unless they carried labels.

    `training` images each met one attacked example. With `keeps_pixels`, the file holds the reference images.
    `set_aside` names the images that were left out because they score as attacks do, and `trusted` those that
    came so often that scans will not flag them.
    """

    reference: int
    calibration: int
    holdout: int
    training: int
    unused: int
    duplicates: int
    set_aside: tuple[str, ...]
    trusted: tuple[str, ...]
    keeps_pixels: bool
    tells_attacks: bool
    smallest_alpha: float
    accuracy: float | None
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]


def outcome(verdicts: Collection[str | None]) -> BatchVerdict:
    """The gravest. Unreadable files outrank everything but an attack."""
    ranked: tuple[BatchVerdict, ...] = ("attacked", "incomplete", "altered")
    return next((verdict for verdict in ranked if verdict in verdicts), "clean")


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
