"""One protocol that measures any detector on any model."""

from toposentry.evaluation.evading import Evader
from toposentry.evaluation.request import evaluate
from toposentry.evaluation.results import Evaluation

__all__ = ["Evader", "Evaluation", "evaluate"]
