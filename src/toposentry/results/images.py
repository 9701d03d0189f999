"""The result for one image or one file, and its place in a stream."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from toposentry.arrays import Floats

Verdict = Literal["clean", "attacked", "altered"]
AlarmKind = Literal["attacked", "altered", "probing"]
# These attributes of an `ImageResult` are arrays, which reports and logs leave out.
ARRAYS = ("outputs", "embedding")


@dataclass(frozen=True)
class Unreadable:
    """A file that could not be read, and so has no verdict.

    Attributes:
        path: The file's path.
        reason: Why it could not be read, in one line.
    """

    path: str
    reason: str


@dataclass(frozen=True)
class Skipped(Unreadable):
    """A file in a watched folder that is clearly not an image, such as a text file."""


@dataclass(frozen=True)
class ImageResult:
    """The verdict on one image, or on one frame of an animated file.

    A batch detector judges no single image. It fills in only `path`, `frame` and `prediction`.

    Attributes:
        path: The image's file, or a name made from its position if it was given in memory.
        prediction: The model's class for the image. For a multi-label model it lists the labels that reach
            their thresholds, or is `no label`. For a model that gives only an embedding it is empty.
        verdict: `attacked` if the image looks crafted to fool the model, `altered` if it is unlike the clean
            images in another way, and otherwise `clean`.
        p_value: The smaller of `attacked_p_value` and `altered_p_value`. The verdict is `attacked` or
            `altered` exactly when this is at most alpha, the false positive rate of the scan.
        score: The evidence for `attacked`, or for `altered` if the detector gives only that verdict. Higher
            means more suspicious.
        frame: The index of the frame in an animated file, and otherwise 0.
        attacked_p_value: The p-value for `attacked`, divided by that verdict's share of alpha so that it
            compares directly with alpha.
        altered_p_value: The p-value for `altered`, scaled in the same way.
        evidence: The detector's separate measurements by name, in standard deviations from the mean of clean
            images. `lid` and `mahalanobis` give one for each layer. A value is None if the default detector
            skipped that measurement, because its first two passes cleared the image.
        reading: None, unless the image was flagged for another reading than its usual one. A reading is one
            way to decode a file, such as with or without its EXIF orientation. `prediction` and `evidence`
            then belong to that reading.
        trusted: Whether the image is a copy of a clean image that was blank or very common in the fit, such
            as a placeholder. A trusted image is `clean` whatever its score.
        reason: Why the image was flagged, or None if it is clean. `perturbed` means that the model's answer
            does not survive harmless edits, such as a crop. `disputed` means that a second classifier gives
            another answer. `rescaled` means that a resize without antialiasing turns the image into another
            picture. `pasted` means that the answer hangs on one small region, such as a sticker or written
            words. `noisy` means that coloured noise covers the image. `unfamiliar` means that the image is
            unlike the clean ones. `too-stable` means that harmless edits change the model's answer less than
            is natural. `unusual` means that a detector gave a high score without saying why.
        recovered: For an `attacked` image, the prediction that it most likely had before the attack. It is
            None for other images, and for a model that gives only an embedding.
        region: For an image that is `attacked` because of one part of it, a box around that part. It is the
            left, top, right and bottom in the pixels of the upright original, as Pillow's `crop` takes them.
        outputs: The model's own output for the image, such as its logits or probabilities, as a float32
            vector. `Sentry.check` fills it in. A scan leaves it None, to save memory.
        embedding: The image's embedding, as a float32 vector of unit length. It is filled in with `outputs`.

    Example:
        >>> from toposentry import Sentry
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(121)
        >>> sentry = Sentry(digits.model, key=b"example").fit(digits.images[:120])
        >>> result = sentry.check(digits.images[120])
        >>> result.verdict, result.p_value > 0.05, "view_insertion" in result.evidence
        ('clean', True, True)
    """

    path: str
    prediction: str
    verdict: Verdict | None = None
    p_value: float | None = None
    score: float | None = None
    frame: int = 0
    attacked_p_value: float | None = None
    altered_p_value: float | None = None
    evidence: Mapping[str, float | None] = field(default_factory=dict)
    reading: str | None = None
    trusted: bool = False
    reason: str | None = None
    recovered: str | None = None
    outputs: Floats | None = field(default=None, repr=False, compare=False)
    embedding: Floats | None = field(default=None, repr=False, compare=False)
    region: tuple[int, int, int, int] | None = None


@dataclass(frozen=True)
class Arrival:
    """One image of a stream, or one file that could not be read, with the state of the alarm after it.

    Attributes:
        number: The position in the stream, counted from 1.
        result: The image's own result, or why the file could not be read.
        counted: Whether the image counts as independent evidence. A near copy of a recent image does not, and
            nor does any frame after a file's first. Those add evidence only if they score above every clean
            image.
        level: The evidence that the stream's high scores have built up, scaled so that 1 raises the alarm.
        alarm: `attacked` or `altered` if this image brought `level` to 1, `probing` if it is one of many near
            copies that look like an attacker's queries, and otherwise None. The evidence for that alarm then
            starts again from zero, so the alarm repeats while its cause lasts.

    Example:
        >>> arrival = Arrival(1, ImageResult("cat.png", "cat", "clean"), counted=True, level=0.0, alarm=None)
        >>> arrival.verdict
        'clean'
        >>> Arrival.from_json(arrival.to_json().encode()) == arrival
        True
    """

    number: int
    result: ImageResult | Unreadable
    counted: bool
    level: float
    alarm: AlarmKind | None

    @property
    def verdict(self) -> str:
        """The image's verdict, or `unreadable` or `skipped` for a file that was not scored."""
        if isinstance(self.result, Skipped):
            return "skipped"
        return "unreadable" if isinstance(self.result, Unreadable) else str(self.result.verdict)

    @classmethod
    def from_json(cls, line: bytes) -> Arrival:
        """Return the arrival that `to_json` wrote.

        Args:
            line: One line of JSON, such as a line of the log of `toposentry watch`.
        """
        content = json.loads(line)
        kind = {"unreadable": Unreadable, "skipped": Skipped}.get(content["verdict"], ImageResult)
        names = {column.name for column in fields(kind)} & content.keys()
        content["region"] = content.get("region") and tuple(content["region"])
        result = kind(**{name: content[name] for name in names})
        return cls(content["number"], result, content["counted"], content["level"], content["alarm"])

    def to_json(self) -> str:
        """Return one line of ASCII JSON, with the fields of `result` beside the arrival's own."""
        content = {"number": self.number, **as_row(self.result), "verdict": self.verdict}
        stream = {"counted": self.counted, "level": self.level, "alarm": self.alarm}
        return json.dumps(content | stream, allow_nan=False) + "\n"


def as_row(result: ImageResult | Unreadable) -> dict[str, Any]:
    """Return a result's attributes as values that JSON can hold, without `outputs` and `embedding`."""
    return {name: value for name, value in vars(result).items() if name not in ARRAYS}


def suspicion(image: ImageResult) -> tuple[int, float, float]:
    """Return a sort key that puts the most suspicious image first."""
    rank = ("attacked", "altered", "clean", None).index(image.verdict)
    return rank, image.p_value or 0, -(image.score or 0)
