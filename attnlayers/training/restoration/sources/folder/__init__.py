"""Batches from a folder: its images are checked and cached, and patches of them are cut and degraded."""
