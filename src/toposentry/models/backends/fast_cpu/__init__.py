"""A faster engine for transformer checkpoints on x86 processors."""
