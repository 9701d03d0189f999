"""The sequential test that raises an alarm when a stream turns `attacked` or `altered`.

The evidence is a running statistic that grows when scores are higher than those of clean images. An alarm is
raised when it reaches a limit.
"""

import numpy as np

from toposentry.arrays import Arrays, Floats
from toposentry.errors import ToposentryError, is_number
from toposentry.results import AlarmKind
from toposentry.sentry.calibration import Calibration
from toposentry.stats.sequential import add_copy, add_evidence, no_evidence

DEFAULT_RUN_LENGTH = 10_000


class Alarm:
    """Adds up the evidence in a stream of scores, separately for `attacked` and for `altered`.

    False alarms are on average at least `run_length` images apart. The two verdicts split that rate in the
    same shares as they split alpha, the false positive rate per image. Dictionaries here use the key 0 for
    `attacked` and 1 for `altered`.
    """

    def __init__(self, calibration: Calibration, run_length: float = DEFAULT_RUN_LENGTH) -> None:
        if not is_number(run_length) or not 1 < run_length <= 1e15:
            raise ToposentryError(f"the run length is {run_length!r}; give a number of images, such as 10000")
        shares = {kind: share for kind, share in enumerate(calibration.policy.shares) if share}
        self._limits = {kind: run_length / share for kind, share in shares.items()}
        self._tails = {kind: calibration.tail(kind, lenient=kind == 0) for kind in shares}
        self._evidence = {kind: no_evidence(tail) for kind, tail in self._tails.items()}
        # These thresholds are clean scores of this fit, so they show whether a saved state belongs to it.
        self._fit_id = np.concatenate([tail.thresholds[: tail.exact_depths] for tail in self._tails.values()])

    @property
    def level(self) -> float:
        """The evidence so far, as a share of what raises an alarm. It is the higher of the two verdicts'."""
        return max(self._levels().values())

    def count(self, scores: Floats, *, is_copy: bool = False) -> tuple[float, AlarmKind | None]:
        """Add one image's `scores` for `attacked` and for `altered` to the evidence.

        Set `is_copy` for a near copy or a further frame, which is not independent evidence.

        Returns:
            The level reached, and the alarm's verdict or None. The evidence for a raised alarm starts from
                zero again.
        """
        add = add_copy if is_copy else add_evidence
        for kind, tail in self._tails.items():
            self._evidence[kind] = add(self._evidence[kind], scores[kind], tail)
        levels = self._levels()
        raised = [kind for kind, level in levels.items() if level >= 1]
        for kind in raised:
            self._evidence[kind] = no_evidence(self._tails[kind])
        return max(levels.values()), "attacked" if 0 in raised else "altered" if raised else None

    def _levels(self) -> dict[int, float]:
        return {kind: float(values.mean() / self._limits[kind]) for kind, values in self._evidence.items()}

    def state(self) -> Arrays:
        """Return the evidence, and a few clean scores that identify the sentry's fit, for `restore`."""
        return {"fit": self._fit_id, **{f"evidence{kind}": values for kind, values in self._evidence.items()}}

    def restore(self, state: Arrays) -> bool:
        """Continue from a saved `state`, and return True.

        If the state comes from another fit, its evidence does not apply. Change nothing then, and return
        False.
        """
        if is_same := np.array_equal(state["fit"], self._fit_id):
            evidence = {kind: no_evidence(tail) for kind, tail in self._tails.items()}
            for kind, values in evidence.items():
                # A state of format version 1 has no rows for the thresholds above the highest clean score.
                saved = state[f"evidence{kind}"]
                values[: len(saved)] = saved
            self._evidence = evidence
        return is_same
