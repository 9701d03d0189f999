"""The experiments of Vu et al. and of Goibert et al., which `reproduce` runs."""
