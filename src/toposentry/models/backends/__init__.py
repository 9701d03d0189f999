"""Backends, which turn pixels into a model's outputs and features."""
