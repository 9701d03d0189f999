"""One protocol that measures any detector on any model."""

from toposentry.experiments.evaluation.evading import Evader
from toposentry.experiments.evaluation.request import evaluate
from toposentry.experiments.evaluation.results import Evaluation

__all__ = ["Evader", "Evaluation", "evaluate"]
