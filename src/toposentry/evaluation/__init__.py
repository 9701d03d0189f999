"""Tests any detector on any model in the same way: attacks caught, harmless changes flagged, and cost."""

from toposentry.evaluation.conclusion import Conclusion
from toposentry.evaluation.evading import Evader
from toposentry.evaluation.request import evaluate
from toposentry.evaluation.results import BatchRow, Cost, Evaluation, EvasionRow, ImageRow, ImageSetRow

__all__ = [
    "BatchRow",
    "Conclusion",
    "Cost",
    "Evader",
    "Evaluation",
    "EvasionRow",
    "ImageRow",
    "ImageSetRow",
    "evaluate",
]
