"""Training patches and validation pairs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...imaging.files import to_float, with_channels
from ..schemas import Data
from .degradation import degrade
from .images import Images

VALIDATION_SIDE = 512
_MARGIN = 2  # input pixels around a patch that the bicubic kernel reaches


class Patches:
    """Random pairs of patches. A sample depends on the seed, its step and its place in the batch alone."""

    def __init__(self, images: Images, channels: int, seed: int) -> None:
        self.images, self.channels, self.seed = images, channels, seed
        self.originals = list(images.training)
        sizes = (images.store.images[path] for path in self.originals)
        self.cumulative_area = np.cumsum([size.height * size.width for size in sizes])

    def batch(self, settings: Data, step: int, samples: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs and targets for these places in one step's batch. The step decides the scale."""
        scale = int(np.random.default_rng([self.seed, step, 0, 1]).choice(self.images.scales))
        pairs = [self._sample(settings, scale, np.random.default_rng([self.seed, step, n])) for n in samples]
        return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])

    def _sample(self, settings: Data, scale: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        draws = [self._crops(settings, scale, random) for _ in range(settings.draws)]
        worth = _detail if settings.prefer == "detail" else partial(_edges, scale=scale)
        crops = max(draws, key=lambda crops: worth(crops[0])) if draws[1:] else draws[0]
        turns, step = int(random.integers(4)), -1 if random.integers(2) else 1
        colours = random.permutation(3) if settings.permute_colours else np.arange(3)
        turned = (np.rot90(crop, turns)[:, ::step] for crop in crops)
        target, *supplied = (self._tensor(crop[..., colours] if crop.shape[-1] == 3 else crop) for crop in turned)
        if supplied:
            return supplied[0], target
        return _trim(degrade(settings.degradation, target, scale, random), _MARGIN), _trim(target, _MARGIN * scale)

    def _crops(self, settings: Data, scale: int, random: np.random.Generator) -> list[np.ndarray]:
        """A square of an original and of its supplied input; or else one with a margin, to make the input from."""
        place = random.integers(self.cumulative_area[-1])
        path = self.originals[np.searchsorted(self.cumulative_area, place, side="right")]
        original, patch = self.images.store.pixels(path), settings.patch
        if supplied := _supplied(self.images.training[path], scale, settings):
            small = self.images.store.pixels(supplied)
            top, left = (int(random.integers(length - patch + 1)) for length in small.shape[:2])
            return [_box(original, top, left, patch, patch, scale), _box(small, top, left, patch, patch)]
        spans, padding = [], []
        for length in original.shape[:2]:  # at any pixel offset, which multiplies the inputs by scale^2
            start = random.integers(length - patch * scale + 1) - _MARGIN * scale
            stop = start + (patch + 2 * _MARGIN) * scale
            spans.append(slice(max(start, 0), stop))
            padding.append((max(-start, 0), max(stop - length, 0)))
        return [np.pad(original[tuple(spans)], [*padding, (0, 0)], mode="symmetric")]

    def validation_pairs(self, settings: Data, scale: int) -> list[tuple[Tensor, Tensor]]:
        """The input and the truth for the centre of each validation image, at most 512 pixels a side."""
        pairs = []
        for index, (path, inputs) in enumerate(self.images.held_out.items()):
            original = self.images.store.pixels(path)
            height, width = (min(length, VALIDATION_SIDE) // scale for length in original.shape[:2])
            box = ((original.shape[0] // scale - height) // 2, (original.shape[1] // scale - width) // 2, height, width)
            truth = self._tensor(_box(original, *box, scale))
            if supplied := _supplied(inputs, scale, settings):
                pairs.append((self._tensor(_box(self.images.store.pixels(supplied), *box)), truth))
            else:
                pairs.append((degrade(settings.degradation, truth, scale, np.random.default_rng(index)), truth))
        return pairs

    def _tensor(self, array: np.ndarray) -> Tensor:
        return with_channels(to_float(array), self.channels)


def _supplied(inputs: dict[int, Path], scale: int, settings: Data) -> Path | None:
    return None if settings.degradation == "real" else inputs.get(scale)


def _box(image: np.ndarray, top: int, left: int, height: int, width: int, scale: int = 1) -> np.ndarray:
    return image[top * scale : (top + height) * scale, left * scale : (left + width) * scale]


def _detail(crop: np.ndarray) -> float:
    plane = crop[::2, ::2, crop.shape[-1] // 2].astype(np.float32) / np.iinfo(crop.dtype).max
    return float(np.abs(np.diff(plane, axis=0)).sum() + np.abs(np.diff(plane, axis=1)).sum())


def _edges(crop: np.ndarray, scale: int) -> float:
    """The energy that survives the reduction, over the original's total variation.

    It is high for sharp outlines, which a network can learn to restore, and low for fine texture, which is lost.
    """
    plane = crop[..., crop.shape[-1] // 2].astype(np.float32) * (255 / np.iinfo(crop.dtype).max)
    small = plane.reshape(-1, scale, plane.shape[1] // scale, scale).mean((1, 3))
    laplacian = np.diff(small, 2, axis=0)[:, 1:-1] + np.diff(small, 2, axis=1)[1:-1]
    variation = sum(np.abs(np.diff(plane, axis=axis)).sum() for axis in (0, 1)) / plane.size
    return float(np.square(laplacian).sum() / (variation + 1))


def _trim(image: Tensor, margin: int) -> Tensor:
    return image[..., margin:-margin, margin:-margin]
