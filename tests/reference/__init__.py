"""Slow oracles, written equation by equation. They import nothing from the package.

Each takes a dict of parameters, by the names of the layer's ``state_dict``, and (B, C, H, W) maps.
"""
