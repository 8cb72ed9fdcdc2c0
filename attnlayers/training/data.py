"""Training patches, cut from a folder of originals."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..imaging.bicubic import crop_to_multiple, quantise, reduce
from ..imaging.files import find_images, read_colours, to_float, with_channels
from .recipe import Data

MAX_HELD_OUT = 8
VALIDATION_SIDE = 512
_MARGIN = 2  # input pixels around a patch that the bicubic kernel reaches


def split_images(data: Path, validation: Path | None) -> tuple[list[Path], list[Path]]:
    """The training and the validation files.

    Without a validation folder, a tenth of the images are held out, at most eight. A set too small to spare
    one is validated on itself.
    """
    files = find_images(data)
    if validation is None:
        count = min(len(files) // 10, MAX_HELD_OUT)
        held = [files[index * len(files) // count] for index in range(count)]
        if not held:
            return files, files
    else:
        held = find_images(validation)
    excluded = {path.resolve() for path in held}
    training = [path for path in files if path.resolve() not in excluded]
    if not training:
        raise ValueError(f"{data}: all its images are in the validation folder; none is left to train on")
    return training, held


class Originals:
    """Images decoded once into a temporary file, so that they need not fit in memory.

    Every file that is unreadable or has a side under ``smallest`` is named in ``problems``.
    """

    def __init__(self, files: Sequence[Path], smallest: int, scratch: Path) -> None:
        self.problems: list[str] = []
        digest, places = hashlib.sha256(), []
        with tempfile.TemporaryFile(dir=scratch) as store:
            for path in files:
                try:
                    image = read_colours(path)
                except (ValueError, OSError) as error:
                    self.problems.append(str(error))
                    continue
                if min(image.shape[:2]) < smallest:
                    size = f"{image.shape[1]}x{image.shape[0]}"
                    self.problems.append(f"{path}: {size} is too small; each side needs {smallest} pixels")
                    continue
                raw = image.tobytes()
                places.append((image.shape, image.dtype, store.tell()))
                store.write(raw + bytes(len(raw) % 2))
                digest.update(raw)
            store.flush()
            mapped = np.memmap(store, mode="r") if places else b""
        self.images = [np.ndarray(shape, dtype, mapped, offset) for shape, dtype, offset in places]
        self.fingerprint = digest.hexdigest()


class Patches:
    """Random pairs of patches. A sample depends on the seed, its step and its place in the batch alone."""

    def __init__(self, images: Sequence[np.ndarray], scale: int, channels: int, seed: int) -> None:
        self.images, self.scale, self.channels, self.seed = images, scale, channels, seed
        self.cumulative_area = np.cumsum([image.shape[0] * image.shape[1] for image in images])

    def batch(self, settings: Data, step: int, samples: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs and targets for these places in one step's batch."""
        wide = torch.stack([self._sample(settings, np.random.default_rng([self.seed, step, n])) for n in samples])
        inputs = quantise(_trim(reduce(wide, self.scale), _MARGIN))
        return inputs, _trim(wide, _MARGIN * self.scale)

    def _sample(self, settings: Data, random: np.random.Generator) -> Tensor:
        crops = [self._crop(settings.patch * self.scale, random) for _ in range(settings.draws)]
        crop = np.rot90(max(crops, key=_detail), int(random.integers(4)))
        if random.integers(2):
            crop = crop[:, ::-1]
        if settings.permute_colours:
            crop = crop[..., random.permutation(crop.shape[-1])]
        return with_channels(to_float(crop), self.channels)

    def _crop(self, side: int, random: np.random.Generator) -> np.ndarray:
        """A square at any pixel offset, with the margin that makes its reduction the whole image's."""
        place = random.integers(self.cumulative_area[-1])
        image = self.images[np.searchsorted(self.cumulative_area, place, side="right")]
        spans, padding = [], []
        for length in image.shape[:2]:
            start = random.integers(length - side + 1) - _MARGIN * self.scale
            stop = start + side + 2 * _MARGIN * self.scale
            spans.append(slice(max(start, 0), stop))
            padding.append((max(-start, 0), max(stop - length, 0)))
        return np.pad(image[tuple(spans)], [*padding, (0, 0)], mode="symmetric")


def validation_pair(image: np.ndarray, scale: int, channels: int) -> tuple[Tensor, Tensor]:
    """The input and the truth for the centre of an image, at most 512 pixels a side."""
    top, left = (max(length - VALIDATION_SIDE, 0) // 2 for length in image.shape[:2])
    centre = to_float(image[top : top + VALIDATION_SIDE, left : left + VALIDATION_SIDE])
    truth = crop_to_multiple(with_channels(centre, channels), scale)
    return quantise(reduce(truth, scale)), truth


def _detail(crop: np.ndarray) -> float:
    plane = crop[::2, ::2, crop.shape[-1] // 2].astype(np.float32) / np.iinfo(crop.dtype).max
    return float(np.abs(np.diff(plane, axis=0)).sum() + np.abs(np.diff(plane, axis=1)).sum())


def _trim(images: Tensor, margin: int) -> Tensor:
    return images[..., margin:-margin, margin:-margin].contiguous()
