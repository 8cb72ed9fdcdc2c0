"""Training patches and validation pairs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...imaging.pixels import to_float, with_channels
from ..degradation_tables import RealMix
from ..schemas import Data
from .degradation import degrade, trim
from .images import Images
from .labels import Labels
from .selection import detail, edges

VALIDATION_SIDE = 512
_MARGIN = 2  # input pixels around a patch that the bicubic kernel reaches


class Patches:
    """Random pairs of patches. A sample depends on the seed, its step and its place in the batch alone."""

    def __init__(
        self, images: Images, channels: int, seed: int, mix: RealMix | None = None, labels: Labels | None = None
    ) -> None:
        self.images, self.channels, self.seed, self.mix, self.labels = images, channels, seed, mix, labels
        self.originals = list(images.training)
        sizes = (images.store.images[path] for path in self.originals)
        self.cumulative_area = np.cumsum([size.height * size.width for size in sizes])
        self.cumulative_labelled_area = np.cumsum(labels.areas if labels else [])

    def batch(self, settings: Data, step: int, samples: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs and targets for these places in one step's batch. The step decides the scale."""
        scale = int(np.random.default_rng([self.seed, step, 0, 1]).choice(self.images.scales))
        pairs = [self._sample(settings, scale, np.random.default_rng([self.seed, step, n])) for n in samples]
        return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])

    def _sample(self, settings: Data, scale: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        if self.labels and random.random() < self.labels.recipe.distillation.share:
            pairs = (self.labels.pair(_by_area(self.cumulative_labelled_area, random)) for _ in range(settings.draws))
            draws = [_paired_crops(image, label, settings.patch, scale, random) for image, label in pairs]
        else:
            draws = [self._crops(settings, scale, random) for _ in range(settings.draws)]
        worth = detail if settings.prefer == "detail" else partial(edges, scale=scale)
        crops = max(draws, key=lambda crops: worth(crops[0])) if draws[1:] else draws[0]
        turns, step = int(random.integers(4)), -1 if random.integers(2) else 1
        colours = random.permutation(3) if settings.permute_colours else np.arange(3)
        turned = (np.rot90(crop, turns)[:, ::step] for crop in crops)
        target, *supplied = (self._tensor(crop[..., colours] if crop.shape[-1] == 3 else crop) for crop in turned)
        if supplied:
            return supplied[0], target
        return degrade(target, scale, self.mix, random, _MARGIN), trim(target, _MARGIN * scale)

    def _crops(self, settings: Data, scale: int, random: np.random.Generator) -> list[np.ndarray]:
        """A square of an original and of its supplied input; or else one with a margin, to make the input from."""
        path = self.originals[_by_area(self.cumulative_area, random)]
        original, patch = self.images.store.pixels(path), settings.patch
        if supplied := self._supplied(self.images.training[path], scale):
            return _paired_crops(self.images.store.pixels(supplied), original, patch, scale, random)
        spans, padding = [], []
        for length in original.shape[:2]:  # at any pixel offset, which multiplies the inputs by scale^2
            start = random.integers(length - patch * scale + 1) - _MARGIN * scale
            stop = start + (patch + 2 * _MARGIN) * scale
            spans.append(slice(max(start, 0), stop))
            padding.append((max(-start, 0), max(stop - length, 0)))
        return [np.pad(original[tuple(spans)], [*padding, (0, 0)], mode="symmetric")]

    def validation_pairs(self, scale: int) -> list[tuple[Tensor, Tensor]]:
        """The input and the truth for the centre of each validation image, at most 512 pixels a side."""
        pairs = []
        for index, (path, inputs) in enumerate(self.images.held_out.items()):
            original = self.images.store.pixels(path)
            height, width = (min(length, VALIDATION_SIDE) // scale for length in original.shape[:2])
            box = ((original.shape[0] // scale - height) // 2, (original.shape[1] // scale - width) // 2, height, width)
            truth = self._tensor(_box(original, *box, scale))
            if supplied := self._supplied(inputs, scale):
                pairs.append((self._tensor(_box(self.images.store.pixels(supplied), *box)), truth))
            else:
                pairs.append((degrade(truth, scale, self.mix, np.random.default_rng(index)), truth))
        return pairs

    def _supplied(self, inputs: dict[int, Path], scale: int) -> Path | None:
        """The set's own input, unless a mix makes every input."""
        return inputs.get(scale) if self.mix is None else None

    def _tensor(self, array: np.ndarray) -> Tensor:
        return with_channels(to_float(array), self.channels)


def _by_area(cumulative_area: np.ndarray, random: np.random.Generator) -> int:
    """The index of an image, drawn so that every pixel is as likely as any other."""
    return int(np.searchsorted(cumulative_area, random.integers(cumulative_area[-1]), side="right"))


def _paired_crops(
    image: np.ndarray, target: np.ndarray, patch: int, scale: int, random: np.random.Generator
) -> list[np.ndarray]:
    """A random square of the target, and the same square of its input."""
    top, left = (int(random.integers(length - patch + 1)) for length in image.shape[:2])
    return [_box(target, top, left, patch, patch, scale), _box(image, top, left, patch, patch)]


def _box(image: np.ndarray, top: int, left: int, height: int, width: int, scale: int = 1) -> np.ndarray:
    return image[top * scale : (top + height) * scale, left * scale : (left + width) * scale]
