"""Persistent homology of point clouds and weighted graphs.

Persistent homology tracks the components and loops that appear and vanish as edges are added one by one. A
persistence diagram lists them as bars, each a pair (birth, death) of the edge values at which that happens. A
bar of degree 0 stands for a connected component, and a bar of degree 1 for a loop. The functions take NumPy
arrays or tensors, and return tensors.
"""

from toposentry.topology.features import Loss, TopologicalFeatures
from toposentry.topology.graphs import graph_diagram, graph_diagrams
from toposentry.topology.insertion import Insertion, ReferenceCloud
from toposentry.topology.losses import multiscale_kernel_loss, total_persistence_loss
from toposentry.topology.rips import rips_diagrams
from toposentry.topology.sliced import sliced_wasserstein, sliced_wasserstein_kernel

__all__ = [
    "Insertion",
    "Loss",
    "ReferenceCloud",
    "TopologicalFeatures",
    "graph_diagram",
    "graph_diagrams",
    "multiscale_kernel_loss",
    "rips_diagrams",
    "sliced_wasserstein",
    "sliced_wasserstein_kernel",
    "total_persistence_loss",
]
