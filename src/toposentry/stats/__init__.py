"""Statistical tests whose false positive rates hold in finite samples.

The functions take NumPy arrays or tensors.
"""

from toposentry.stats.clusters import ClusterModel, dirichlet_variances, fit_dirichlet
from toposentry.stats.conformal import conformal_p_values
from toposentry.stats.mmd import mmd_test
from toposentry.stats.permutation import TwoSampleTest
from toposentry.stats.tail import TailDepth, TailTest, tail_test

__all__ = [
    "ClusterModel",
    "TailDepth",
    "TailTest",
    "TwoSampleTest",
    "conformal_p_values",
    "dirichlet_variances",
    "fit_dirichlet",
    "mmd_test",
    "tail_test",
]
