"""The results of a fit, a scan and a stream, and their JSON, CSV and Parquet forms.

Alpha is the false positive rate that the user asked for. An image or a batch is flagged if its verdict is
`attacked` or `altered`. A batch detector tests a batch as a whole, and scores no single image.
"""

import csv
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal
from unicodedata import category

from toposentry.arrays import Floats
from toposentry.errors import import_extra

Verdict = Literal["clean", "attacked", "altered"]
BatchVerdict = Verdict | Literal["incomplete"]
AlarmKind = Literal["attacked", "altered", "probing"]
_TEXT_COLUMNS = ("path", "prediction", "verdict", "reading", "reason", "recovered", "region")
# These attributes of an `ImageResult` are arrays, which reports and logs leave out.
_ARRAYS = ("outputs", "embedding")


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
            images. `lid` and `mahalanobis` give one for each layer.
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
    evidence: Mapping[str, float] = field(default_factory=dict)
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


@dataclass(frozen=True)
class ImageCard:
    """What the HTML page shows of one suspicious image.

    Attributes:
        index: The image's position in `Report.images`.
        thumbnail: The image as the model sees it, as a small JPEG file. It is empty for a clean image.
        cloud: The image's embedding in the first row, and those of its views in the others. A view is a
            harmless copy, such as a crop. Only the card of the most suspicious image has this, and only if
            the detector gives such points. Of the built-in detectors, only the default one does.
    """

    index: int
    thumbnail: bytes = field(repr=False)
    cloud: Floats | None


@dataclass(frozen=True)
class Report:
    """The result of a scan: a verdict on the whole batch, and a result for each image.

    Attributes:
        verdict: `attacked` if the batch holds images that look crafted to fool the model, and `altered` if it
            is unlike the clean images in another way. Otherwise it is `clean`, or `incomplete` if some files
            could not be read.
        p_value: The batch's p-value. The batch is `attacked` or `altered` when this is at most `alpha`.
        alpha: The false positive rate that the scan was asked for.
        detector: The name of the fitted detector.
        tells_attacks: Whether the detector can tell an attack from a harmless change. If not, it says
            `altered` for both, and `threshold`, `too_small` and the images' scores are about `altered`.
        threshold: The score above which an image is `attacked`, unless `ImageResult.trusted` exempts it. It
            is None for a batch detector.
        statistic: The test statistic of a batch detector, and otherwise None.
        model: The name of the guarded model.
        distinct: The number of scenes in the batch. A scene is an image together with its near copies and
            further frames, and counts as one independent observation.
        flagged_scenes: The number of scenes that have a flagged image.
        too_small: Whether the batch has so few images that it could not be called `attacked`, whatever their
            scores. Go by each image's own verdict then.
        unreadable: The files that could not be read, each with the reason.
        skipped: The paths of the files that are not images.
        images: The result for each image or frame, in input order.
        clean_scores: The scores of the clean images that the fit kept for computing p-values. For a batch
            detector, these are the values of its statistic under random permutations.
        cards: The material for the HTML page, on the most suspicious images only.
        protect: The classes that the sentry alone watches over, so that it looks only for attacks that move
            an image out of them. It is empty if the sentry watches over every class.

    Example:
        >>> from toposentry import Sentry, attack
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(220)
        >>> sentry = Sentry(digits.model, key=b"example").fit(digits.images[:200])
        >>> attacked = attack(digits.model, digits.images[200:], eps="32/255")
        >>> report = sentry.scan([one.image for one in attacked])
        >>> report.verdict, report.flagged()[0].verdict
        ('attacked', 'attacked')
        >>> len(report.to_csv().splitlines())  # The header, and a row for each image.
        21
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
    protect: tuple[str, ...] = ()

    @property
    def judges_images(self) -> bool:
        """Whether each image has its own verdict, which a batch detector does not give."""
        return self.threshold is not None

    def count(self, verdict: Verdict) -> int:
        """Return the number of images whose verdict is `verdict`.

        Args:
            verdict: The verdict to count: `clean`, `attacked` or `altered`.
        """
        return sum(image.verdict == verdict for image in self.images)

    def flagged(self) -> list[ImageResult]:
        """Return the images that are `attacked` or `altered`, most suspicious first."""
        return sorted((image for image in self.images if image.verdict not in ("clean", None)), key=suspicion)

    def outcome(self, *, any_image: bool = False) -> BatchVerdict:
        """Return the verdict to act on, which decides the exit status of `toposentry scan`.

        It is the most serious one that applies, in the order `attacked`, `incomplete`, `altered`, `clean`.

        Args:
            any_image: Whether a single image's verdict counts as much as the batch's.
        """
        verdicts = {self.verdict, *(image.verdict for image in self.images if any_image)}
        return outcome(verdicts | {"incomplete" if self.unreadable else None})

    def to_json(self) -> str:
        """Return the report as JSON, with every attribute but `clean_scores` and `cards`."""
        content = {name: value for name, value in vars(self).items() if name not in ("clean_scores", "cards")}
        content["unreadable"] = [vars(file) for file in self.unreadable]
        content["images"] = [as_row(image) for image in self.images]
        return json.dumps(content, indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """Return a CSV table with a row for each image, and then one for each unreadable file.

        The columns are the attributes of `ImageResult`, with one for each kind of evidence. `region`
        is four numbers with spaces between them. An unreadable file has the verdict `unreadable` and a
        `reason`. Text that a spreadsheet would run as a formula gets a leading apostrophe, and control
        characters are spelt out.
        """
        columns, text = self._columns(), io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_safe_cell, columns))
        writer.writerows(map(_safe_cell, row) for row in zip(*columns.values(), strict=True))
        return text.getvalue()

    def to_parquet(self) -> bytes:
        """Return the table of `to_csv` as a Parquet file. This needs the extra `parquet`.

        Names are kept exactly, except that bytes which are not UTF-8 are spelt out.
        """
        pyarrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
        arrays = {}
        for name, values in self._columns().items():
            if name in _TEXT_COLUMNS:
                texts = [value and value.encode(errors="backslashreplace") for value in values]
                arrays[name] = pyarrow.array(texts, "string")
            else:
                dtype = {"frame": "int32", "trusted": "bool"}.get(name, "float64")
                arrays[name] = pyarrow.array(values, dtype)
        parquet.write_table(pyarrow.table(arrays), content := io.BytesIO())
        return content.getvalue()

    def _columns(self) -> dict[str, list[Any]]:
        """Return the table by column. Unreadable files have rows too, so that no reader overlooks them."""
        rows = [{**image.evidence, **as_row(image)} for image in self.images]
        rows = [row | {"region": row["region"] and " ".join(map(str, row["region"]))} for row in rows]
        rows += [{**vars(file), "verdict": "unreadable"} for file in self.unreadable]
        own = [column.name for column in fields(ImageResult) if column.name not in (*_ARRAYS, "reason")]
        cut = own.index("evidence")
        names = [*own[:cut], *(self.images[0].evidence if self.images else ()), "reason", *own[cut + 1 :]]
        return {name: [row.get(name) for row in rows] for name in names}


@dataclass(frozen=True)
class Extension:
    """What `Sentry.extend` changed.

    Attributes:
        added: The number of independent images that joined the calibration.
        were_flagged: How many of them the sentry flagged before, at `alpha`.
        alpha: The false positive rate that these figures are for. It is 0.05 if the old sentry supported
            that.
        old_alpha: The false positive rate at which the old sentry had the threshold that `alpha` now gives.
            If it is far below `alpha`, the new images score higher than the first ones, and more attacks
            pass.
    """

    added: int
    were_flagged: int
    alpha: float
    old_alpha: float


@dataclass(frozen=True)
class SecondModelSummary:
    """How well the second model agrees with the guarded model on the clean images.

    Attributes:
        name: The second model's name.
        is_public: Whether it is one of toposentry's own choices, which any attacker can aim at.
        compares: What is compared: `classes`, `labels` or `embeddings`.
        agreement: The share of clean images on which the two models give the same class or the same labels.
            For embeddings, it is the share of their variance that the second model predicts. Each image is
            judged by a head that was fitted without it.
    """

    name: str
    is_public: bool
    compares: str
    agreement: float


@dataclass(frozen=True)
class FitSummary:
    """How `Sentry.fit` used the clean images. A fitted sentry holds one as its `summary`.

    Attributes:
        reference: The number of images that the detector learnt from, or that a batch is compared with.
        calibration: The number of images whose scores set the p-values.
        holdout: The number of images that `tpsammd` or `mksammd` keeps as a fixed set of embeddings. A new
            image's topological features come from adding its embedding to that set.
        training: The number of images that a batch detector trained on, each against one attacked example.
        unused: The number of distinct images that the detector did not need.
        duplicates: The number of images that were left out as copies or near copies of others.
        set_aside: The names of the images that were left out because they score far above the rest, and so
            may be attacked.
        trusted: The names of the images that are blank or came so often that scans will not flag their
            copies.
        keeps_pixels: Whether the saved file holds the pixels of the reference images.
        tells_attacks: Whether the detector can tell an attack from a harmless change. If not, it says
            `altered` for both.
        smallest_alpha: The lowest false positive rate that a scan accepts. More clean images lower it, except
            for a batch detector, where it depends on the number of permutations in the test.
        smallest_exact_alpha: The lowest alpha that rests on the ranks of the clean scores alone. Below it,
            images are called `attacked` by a fitted tail, and none is called `altered`.
        accuracy: The model's accuracy on the images, or None if their true classes were not given, or do not
            match the model's classes.
        unreadable: The files that could not be read, each with the reason.
        skipped: The paths of the files that are not images.
        missing: A sentence for each thing that the sentry lacks, such as the model's hidden layers.
        second_model: How well the second model agrees with the guarded one, or None without one.
        extension: What changed, if this summary is of `Sentry.extend`.

    Example:
        >>> from toposentry import Sentry
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(120)
        >>> summary = Sentry(digits.model, key=b"example").fit(digits.images).summary
        >>> summary.reference < summary.calibration, summary.unreadable
        (True, ())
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
    smallest_exact_alpha: float
    accuracy: float | None
    unreadable: tuple[Unreadable, ...]
    skipped: tuple[str, ...]
    missing: tuple[str, ...] = ()
    second_model: SecondModelSummary | None = None
    extension: Extension | None = None


def as_row(result: ImageResult | Unreadable) -> dict[str, Any]:
    """Return a result's attributes as values that JSON can hold, without `outputs` and `embedding`."""
    return {name: value for name, value in vars(result).items() if name not in _ARRAYS}


def outcome(verdicts: Collection[str | None]) -> BatchVerdict:
    """Return the most serious of `verdicts`. Unreadable files outrank everything but an attack."""
    ranked: tuple[BatchVerdict, ...] = ("attacked", "incomplete", "altered")
    return next((verdict for verdict in ranked if verdict in verdicts), "clean")


def suspicion(image: ImageResult) -> tuple[int, float, float]:
    """Return a sort key that puts the most suspicious image first."""
    rank = ("attacked", "altered", "clean", None).index(image.verdict)
    return rank, image.p_value or 0, -(image.score or 0)


def printable(text: str) -> str:
    """Return `text` with control characters and undecodable bytes spelt out, as in a Python string."""
    # Spaces and joiners of any kind are ordinary in file names, and harmless.
    return "".join(
        char if char.isprintable() or category(char) == "Zs" or char in "\u200c\u200d" else ascii(char)[1:-1]
        for char in text
    )


def _safe_cell(value: object) -> object:
    """Return `value` in a form that a spreadsheet shows as text, and does not run as a formula."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)
