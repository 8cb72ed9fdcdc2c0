"""Upscaling: the two public calls, the runner that fits a network into memory, and its tiles."""
