"""Distillation: a teacher's enlargements of whole inputs, computed once and kept on disk as training targets."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .....imaging.pixels import Depth, from_float, to_float, with_channels
from .....imaging.upscaling.in_memory import upscale
from .....models.base import fingerprint
from .....models.image_model import ImageModel
from .....storage import atomic
from ....schemas import RestorationRecipe
from .degradation import degrade_image
from .image_table import Entry, ImageTable
from .images import Images
from .selection import detail

_CROP_DRAWS = 4


class InputSource(NamedTuple):
    """What one input is made from."""

    path: Path
    reduction: int | None  # None for a file that is an input already


class Labels:
    """Pairs of an input and its label: in 16 bits, or as floats if values can lie beyond [0, 1].

    A pair depends on the teacher's weights and the image's content, not on the run's seed or on the file's name.
    Inputs that would be smaller than a patch are left out, and counted in ``too_small``.
    """

    def __init__(
        self, teacher: ImageModel, channels: int, recipe: RestorationRecipe, images: Images, cache: Path
    ) -> None:
        self.teacher, self.channels, self.recipe = teacher, channels, recipe
        self.store, self.cache = images.store, cache
        self.fingerprint = fingerprint(teacher, channels, recipe.mix, recipe.distillation.crop)
        has_floats = self.store.range or any(self.store.depth(path).is_float for path in self.store.images)
        self.range = 1 if has_floats or (recipe.mix and not recipe.mix.clips) else None
        self.dtype = np.dtype("float32" if self.range else "uint16")
        sources = [InputSource(path, None) for path in images.unpaired]
        for original, supplied in images.training.items():
            for reduction in recipe.distillation.reductions or [teacher.scale]:
                is_supplied = reduction in supplied and recipe.mix is None
                sources.append(
                    InputSource(supplied[reduction], None) if is_supplied else InputSource(original, reduction)
                )
        self.sources = [source for source in sources if min(self._size(source)) >= recipe.largest_patch]
        self.too_small = len(sources) - len(self.sources)
        if not self.sources:
            raise ValueError(f"every input for the teacher is smaller than a patch of {recipe.largest_patch} pixels")

    def missing(self) -> Sequence[InputSource]:
        return [source for source in self.sources if not self._file(source, "label").exists()]

    def make(self, source: InputSource) -> None:
        image = self._input(source)
        label = upscale(self.teacher, image, precision="float32", range=self.range)
        for role, pixels in (("input", image), ("label", label)):  # once the label exists, both do
            with atomic(self._file(source, role)) as partial, partial.open("wb") as file:
                np.save(file, from_float(pixels, self.dtype, self.range))

    def tables(self) -> tuple[ImageTable, ImageTable]:
        """The labels and their inputs, in the same order."""

        def table(role: str, scale: int) -> ImageTable:
            files = ((self._file(source, role), *self._size(source)) for source in self.sources)
            samples = (self.channels, self.dtype.itemsize, Depth.of(self.dtype))
            return ImageTable([Entry(file, True, h * scale, w * scale, *samples) for file, h, w in files])

        return table("label", self.teacher.scale), table("input", 1)

    def _input(self, source: InputSource) -> Tensor:
        """The whole image, or the most detailed of a few crops, reduced."""
        pixels, reduction = self.store.pixels(source.path), source.reduction or 1
        random = np.random.default_rng([int(self.store.images[source.path].digest, 16), reduction])
        height, width = (length * reduction for length in self._size(source))
        corners = random.integers([pixels.shape[0] - height + 1, pixels.shape[1] - width + 1], size=(_CROP_DRAWS, 2))
        corners -= corners % (1 if (align := self.recipe.data.align) == 1 else align * reduction)
        crops = (to_float(pixels[y : y + height, x : x + width], range=self.store.range) for y, x in corners)
        image = with_channels(max(crops, key=lambda crop: float(detail(crop[None]))), self.channels)
        if source.reduction is None:
            return image
        return degrade_image(image, reduction, self.recipe.mix, random, self.store.depth(source.path))

    def _size(self, source: InputSource) -> tuple[int, int]:
        stored, reduction, crop = self.store.images[source.path], source.reduction or 1, self.recipe.distillation.crop
        height, width = stored.height // reduction, stored.width // reduction
        return (height, width) if crop is None else (min(height, crop), min(width, crop))

    def _file(self, source: InputSource, role: str) -> Path:
        key = f"{self.fingerprint} {self.store.images[source.path].digest} {source.reduction}"
        if self.range or self.recipe.data.align > 1:
            key += f" {self.store.range} {self.recipe.data.align}"
        return self.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}-{role}.npy"
