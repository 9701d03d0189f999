"""Tests whose false-alarm rates hold in finite samples. Functions take NumPy arrays or tensors."""

from toposentry.stats.conformal import conformal_p_values
from toposentry.stats.tail import TailDepth, TailTest, tail_test

__all__ = ["TailDepth", "TailTest", "conformal_p_values", "tail_test"]
