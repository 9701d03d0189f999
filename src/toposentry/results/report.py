"""The result of a scan, and its JSON, CSV and Parquet forms."""

import csv
import io
import json
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Literal
from unicodedata import category

from toposentry.arrays import Floats
from toposentry.errors import import_extra
from toposentry.results.images import ARRAYS, ImageResult, Unreadable, Verdict, as_row, suspicion

BatchVerdict = Verdict | Literal["incomplete"]
_TEXT_COLUMNS = ("path", "prediction", "verdict", "reading", "reason", "recovered", "region")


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
        own = [column.name for column in fields(ImageResult) if column.name not in (*ARRAYS, "reason")]
        cut = own.index("evidence")
        names = [*own[:cut], *(self.images[0].evidence if self.images else ()), "reason", *own[cut + 1 :]]
        return {name: [row.get(name) for row in rows] for name in names}


def outcome(verdicts: Collection[str | None]) -> BatchVerdict:
    """Return the most serious of `verdicts`. Unreadable files outrank everything but an attack."""
    ranked: tuple[BatchVerdict, ...] = ("attacked", "incomplete", "altered")
    return next((verdict for verdict in ranked if verdict in verdicts), "clean")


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
