"""The sequential test of a stream, for both verdicts."""

import numpy as np

from toposentry.arrays import Arrays, Floats
from toposentry.errors import ToposentryError
from toposentry.results import Verdict
from toposentry.sentry.calibration import Calibration
from toposentry.stats.sequential import add_evidence, no_evidence

DEFAULT_RUN_LENGTH = 10_000


class Alarm:
    """Each verdict has its own evidence, and the share of false alarms that it has of alpha."""

    def __init__(self, calibration: Calibration, run_length: float = DEFAULT_RUN_LENGTH) -> None:
        if not 1 < run_length <= 1e15:
            raise ToposentryError(f"the run length is {run_length:g}; give a number of images, such as 10000")
        shares = {kind: share for kind, share in enumerate(calibration.policy.shares) if share}
        self._limits = {kind: run_length / share for kind, share in shares.items()}
        self._tails = {kind: calibration.tail(kind, lenient=kind == 0) for kind in shares}
        self._evidence = {kind: no_evidence(tail) for kind, tail in self._tails.items()}
        self._fit = np.concatenate([tail.thresholds for tail in self._tails.values()])

    @property
    def level(self) -> float:
        return max(self._levels().values())

    def count(self, scores: Floats) -> tuple[float, Verdict | None]:
        """Add an independent image's two scores. Gives the level reached, and the alarm if it rings."""
        for kind, tail in self._tails.items():
            self._evidence[kind] = add_evidence(self._evidence[kind], scores[kind], tail)
        levels = self._levels()
        rung = [kind for kind, level in levels.items() if level >= 1]
        for kind in rung:
            self._evidence[kind] = no_evidence(self._tails[kind])
        return max(levels.values()), "attacked" if 0 in rung else "altered" if rung else None

    def _levels(self) -> dict[int, float]:
        return {kind: float(values.mean() / self._limits[kind]) for kind, values in self._evidence.items()}

    def state(self) -> Arrays:
        return {"fit": self._fit, **{f"evidence{kind}": values for kind, values in self._evidence.items()}}

    def restore(self, state: Arrays) -> bool:
        """False for the state of another fit, whose evidence means nothing here."""
        if is_same := np.array_equal(state["fit"], self._fit):
            self._evidence = {kind: state[f"evidence{kind}"] for kind in self._tails}
        return is_same
