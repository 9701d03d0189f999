"""Runs of the whole product: the demo."""
