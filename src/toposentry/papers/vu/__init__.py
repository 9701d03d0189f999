"""The experiments of Vu et al., Topological Signatures of Adversaries in Multimodal Alignments."""
