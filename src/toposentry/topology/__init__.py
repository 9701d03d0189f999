"""Persistent homology of point clouds. Functions take NumPy arrays or tensors, and return tensors."""

from toposentry.topology.insertion import Insertion, ReferenceCloud
from toposentry.topology.rips import rips_diagrams

__all__ = ["Insertion", "ReferenceCloud", "rips_diagrams"]
