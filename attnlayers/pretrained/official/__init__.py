"""Checkpoints in the key layouts of the official HAT, ATD and CARN code."""
