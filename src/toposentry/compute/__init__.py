"""Threads, hardware, compiled loops and matrix products. Nothing here knows about images or models."""
