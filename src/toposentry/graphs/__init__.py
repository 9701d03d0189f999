"""The graphs that a network's weights and activations induce, and pruning (Goibert et al.)."""

from toposentry.graphs.induced import InducedGraph, induced_graph
from toposentry.graphs.pruning import prune

__all__ = ["InducedGraph", "induced_graph", "prune"]
