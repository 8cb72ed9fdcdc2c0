"""A faster training step for the bundled weights, on Intel processors with AMX."""
