"""What a crop is worth to training, so that the best of several draws can be kept."""

import numpy as np


def detail(crop: np.ndarray) -> float:
    """The total variation of one channel, at half the resolution."""
    plane = crop[::2, ::2, crop.shape[-1] // 2].astype(np.float32) / np.iinfo(crop.dtype).max
    return float(np.abs(np.diff(plane, axis=0)).sum() + np.abs(np.diff(plane, axis=1)).sum())


def edges(crop: np.ndarray, scale: int) -> float:
    """The energy that survives the reduction, over the original's total variation.

    It is high for sharp outlines, which a network can learn to restore, and low for fine texture, which is lost.
    """
    plane = crop[..., crop.shape[-1] // 2].astype(np.float32) * (255 / np.iinfo(crop.dtype).max)
    small = plane.reshape(-1, scale, plane.shape[1] // scale, scale).mean((1, 3))
    laplacian = np.diff(small, 2, axis=0)[:, 1:-1] + np.diff(small, 2, axis=1)[1:-1]
    variation = sum(np.abs(np.diff(plane, axis=axis)).sum() for axis in (0, 1)) / plane.size
    return float(np.square(laplacian).sum() / (variation + 1))
