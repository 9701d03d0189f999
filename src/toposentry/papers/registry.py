"""The papers' experiments, by the names that `reproduce` gives them."""

from collections.abc import Callable

from toposentry.evaluation.study import Study
from toposentry.papers.goibert import ablation, detection, picture, pruning
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Subject
from toposentry.papers.vu import clusters, features, monotonicity, power
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import ExperimentResult

VU: dict[str, Callable[[Study, VuSettings], ExperimentResult]] = {
    "monotonicity": monotonicity.run,
    "clusters": clusters.run,
    "features": features.run,
    "power": power.run,
}
GOIBERT: dict[str, Callable[[Subject, GoibertSettings], ExperimentResult]] = {
    "auc": detection.run,
    "ablation": ablation.run,
    "pruning": pruning.run,
    "graph": picture.run,
}
