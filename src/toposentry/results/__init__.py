"""The results of a fit, a scan and a stream.

Alpha is the false positive rate that the user asked for. An image or a batch is flagged if its verdict is
`attacked` or `altered`. A batch detector tests a batch as a whole, and scores no single image.
"""

from toposentry.results.images import (
    AlarmKind,
    Arrival,
    ImageResult,
    Skipped,
    Unreadable,
    Verdict,
    as_row,
    suspicion,
)
from toposentry.results.report import BatchVerdict, ImageCard, Report, outcome, printable
from toposentry.results.summary import Extension, FitSummary, SecondModelSummary

__all__ = [
    "AlarmKind",
    "Arrival",
    "BatchVerdict",
    "Extension",
    "FitSummary",
    "ImageCard",
    "ImageResult",
    "Report",
    "SecondModelSummary",
    "Skipped",
    "Unreadable",
    "Verdict",
    "as_row",
    "outcome",
    "printable",
    "suspicion",
]
