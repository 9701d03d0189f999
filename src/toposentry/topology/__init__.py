"""Persistent homology of point clouds. Functions take NumPy arrays or tensors, and return tensors."""

from toposentry.topology.features import Loss, TopologicalFeatures
from toposentry.topology.insertion import Insertion, ReferenceCloud
from toposentry.topology.losses import multiscale_kernel_loss, total_persistence_loss
from toposentry.topology.rips import rips_diagrams

__all__ = [
    "Insertion",
    "Loss",
    "ReferenceCloud",
    "TopologicalFeatures",
    "multiscale_kernel_loss",
    "rips_diagrams",
    "total_persistence_loss",
]
