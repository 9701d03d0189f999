"""The papers' results, by name."""

from collections.abc import Callable

from toposentry.experiments.goibert import ablation, detection, picture, pruning
from toposentry.experiments.goibert.subject import Subject
from toposentry.experiments.plan import Plan
from toposentry.experiments.study import Study
from toposentry.experiments.tables import Outcome
from toposentry.experiments.vu import clusters, features, monotonicity, power

VU: dict[str, Callable[[Study, Plan], Outcome]] = {
    "monotonicity": monotonicity.run,
    "clusters": clusters.run,
    "features": features.run,
    "power": power.run,
}
GOIBERT: dict[str, Callable[[Subject, Plan], Outcome]] = {
    "auc": detection.run,
    "ablation": ablation.run,
    "pruning": pruning.run,
    "graph": picture.run,
}
