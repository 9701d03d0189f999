"""The papers' results, by name."""

from collections.abc import Callable

from toposentry.errors import ToposentryError
from toposentry.experiments.plan import Plan
from toposentry.experiments.study import Study
from toposentry.experiments.tables import Outcome
from toposentry.experiments.vu import clusters, features, monotonicity, power

Experiment = Callable[[Study, Plan], Outcome]

EXPERIMENTS: dict[str, Experiment] = {
    "monotonicity": monotonicity.run,
    "clusters": clusters.run,
    "features": features.run,
    "power": power.run,
}


def find_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise ToposentryError(f"unknown result '{name}'; choose from: {', '.join(EXPERIMENTS)}")
    return EXPERIMENTS[name]
