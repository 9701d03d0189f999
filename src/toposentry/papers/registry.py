"""The papers' results, by name."""

from collections.abc import Callable

from toposentry.evaluation.plan import Plan
from toposentry.evaluation.study import Study
from toposentry.papers.goibert import ablation, detection, picture, pruning
from toposentry.papers.goibert.subject import Subject
from toposentry.papers.vu import clusters, features, monotonicity, power
from toposentry.report.tables import ExperimentResult

VU: dict[str, Callable[[Study, Plan], ExperimentResult]] = {
    "monotonicity": monotonicity.run,
    "clusters": clusters.run,
    "features": features.run,
    "power": power.run,
}
GOIBERT: dict[str, Callable[[Subject, Plan], ExperimentResult]] = {
    "auc": detection.run,
    "ablation": ablation.run,
    "pruning": pruning.run,
    "graph": picture.run,
}
