"""The sequential test of a stream, for both verdicts."""

import numpy as np

from toposentry.arrays import Arrays, Floats
from toposentry.errors import ToposentryError, is_number
from toposentry.results import Verdict
from toposentry.sentry.calibration import Calibration
from toposentry.stats.sequential import add_copy, add_evidence, no_evidence

DEFAULT_RUN_LENGTH = 10_000


class Alarm:
    """Each verdict has its own evidence, and the share of false alarms that it has of alpha."""

    def __init__(self, calibration: Calibration, run_length: float = DEFAULT_RUN_LENGTH) -> None:
        if not is_number(run_length) or not 1 < run_length <= 1e15:
            raise ToposentryError(f"the run length is {run_length!r}; give a number of images, such as 10000")
        shares = {kind: share for kind, share in enumerate(calibration.policy.shares) if share}
        self._limits = {kind: run_length / share for kind, share in shares.items()}
        self._tails = {kind: calibration.tail(kind, lenient=kind == 0) for kind in shares}
        self._evidence = {kind: no_evidence(tail) for kind, tail in self._tails.items()}
        # The thresholds among the clean scores tell one fit from another.
        self._fit = np.concatenate([tail.thresholds[: tail.exact_depths] for tail in self._tails.values()])

    @property
    def level(self) -> float:
        return max(self._levels().values())

    def count(self, scores: Floats, *, is_copy: bool = False) -> tuple[float, Verdict | None]:
        """Add an image's two scores. Gives the level reached, and the alarm if it rings."""
        add = add_copy if is_copy else add_evidence
        for kind, tail in self._tails.items():
            self._evidence[kind] = add(self._evidence[kind], scores[kind], tail)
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
            evidence = {kind: no_evidence(tail) for kind, tail in self._tails.items()}
            for kind, values in evidence.items():
                # A state of format version 1 has no rows for the fitted depths.
                saved = state[f"evidence{kind}"]
                values[: len(saved)] = saved
            self._evidence = evidence
        return is_same
