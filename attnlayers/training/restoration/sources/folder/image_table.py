"""Cutting squares from a list of images, which lie either on disk or on the training device."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .....devices import send
from .....imaging.bicubic import mirrored
from .....imaging.pixels import Depth

SAMPLE_TYPES = {1: "uint8", 2: "uint16", 4: "float32"}  # by itemsize
_MAPPED_FILES = 16_384  # Linux allows a process 65,530 memory maps


class Entry(NamedTuple):
    """One image of a table."""

    file: Path
    is_decoded: bool  # whether the file is a NumPy array, and not an image file
    height: int
    width: int
    channels: int
    itemsize: int  # a key of SAMPLE_TYPES
    depth: Depth


class Squares(NamedTuple):
    """Squares to cut from a table's images. Where one reaches beyond its image, the image is mirrored."""

    table: "ImageTable"
    image: np.ndarray  # for each square, the index of its image
    top: np.ndarray
    left: np.ndarray
    side: int
    pixels: Tensor | None = None  # the result of `ImageTable.cut`, once the host has read them


class ImageTable:
    """The sizes and files of a list of images, as one array of ``rows``.

    Squares of all images have the same ``channels`` and ``itemsize``, which are the largest in the list. The samples
    keep their values, and a row's ``depth`` is an index into ``depths``. Tables of the same images have the same
    ``key``. ``read`` decodes an image file.
    """

    def __init__(self, entries: Sequence[Entry], read: Callable[[Path], np.ndarray] = np.load) -> None:
        columns = {name: np.array([getattr(entry, name) for entry in entries]) for name in Entry._fields[1:-1]}
        self.read, self.depths = read, list(dict.fromkeys(entry.depth for entry in entries))
        columns["depth"] = np.array([self.depths.index(entry.depth) for entry in entries])
        columns["file"] = np.array([os.fsencode(entry.file) for entry in entries])
        columns["cumulative_area"] = np.cumsum(columns["height"] * columns["width"])
        self.rows = np.zeros(len(entries), np.dtype([(name, x.dtype) for name, x in columns.items()], align=True))
        for name, column in columns.items():
            self.rows[name] = column
        self.channels, self.itemsize = int(columns["channels"].max()), int(columns["itemsize"].max())
        self.key = hashlib.sha256(columns["file"].tobytes()).hexdigest()
        self._mapped = lru_cache(_MAPPED_FILES)(_map_array)

    @property
    def area(self) -> int:
        return int(self.rows["cumulative_area"][-1])

    @property
    def nbytes(self) -> int:
        return self.area * self.channels * self.itemsize

    def image_at(self, fractions: np.ndarray) -> np.ndarray:
        """Turn numbers in [0, 1) into indices of images, so that every pixel is as likely as any other."""
        return np.searchsorted(self.rows["cumulative_area"], (fractions * self.area).astype(np.int64), side="right")

    def pixels(self, index: int) -> np.ndarray:
        """Return one image as (H, W, C) samples. Of a decoded image, only the part that is sliced is read."""
        row = self.rows[index]
        if not row["is_decoded"]:
            return self.read(Path(os.fsdecode(row["file"])))
        return self._mapped(row["file"], (row["height"], row["width"], row["channels"]), row["itemsize"])

    def cut(self, squares: Squares) -> Tensor:
        """Return the squares as bytes, shaped (squares, side, side, channels * itemsize)."""
        side = squares.side
        result = np.empty((len(squares.image), side, side, self.channels), SAMPLE_TYPES[self.itemsize])
        for square, index, top, left in zip(result, squares.image, squares.top, squares.left, strict=True):
            image = self.pixels(index)
            inside = image[max(top, 0) : top + side, max(left, 0) : left + side]
            if inside.shape[:2] != (side, side):
                below, right = top + side - image.shape[0], left + side - image.shape[1]
                inside = np.pad(inside, np.maximum([[-top, below], [-left, right], [0, 0]], 0), mode="symmetric")
            square[...] = inside  # which repeats grey
        return torch.from_numpy(result.view(np.uint8))


def _map_array(file: bytes, shape: tuple[int, int, int], itemsize: int) -> np.ndarray:
    """Map a ``.npy`` file. Unlike NumPy's maps, PyTorch's keep no file open, so thousands of them can stay."""
    size = Path(os.fsdecode(file)).stat().st_size
    contents = torch.from_file(bytes(file), shared=True, size=size, dtype=torch.uint8).numpy()  # type: ignore[arg-type]
    return contents[size - np.prod(shape) * itemsize :].view(SAMPLE_TYPES[itemsize]).reshape(shape)


class ResidentImages:
    """All images of a table in the device's memory, so that the host sends only the squares' positions."""

    def __init__(self, table: ImageTable, device: torch.device) -> None:
        self.rows = table.rows
        self.starts = self.rows["cumulative_area"] - self.rows["height"] * self.rows["width"]
        self.pixels = torch.empty(table.area, table.channels * table.itemsize, dtype=torch.uint8, device=device)
        for index, row in enumerate(self.rows):
            image = np.empty((row["height"], row["width"], table.channels), SAMPLE_TYPES[table.itemsize])
            image[...] = table.pixels(index)
            flat = torch.from_numpy(image.view(np.uint8)).flatten(0, 1)
            self.pixels[self.starts[index] : row["cumulative_area"]] = flat.to(device)

    def cut(self, squares: Squares) -> Tensor:
        """Return what `ImageTable.cut` returns, on the device."""
        chosen, device = self.rows[squares.image], self.pixels.device
        places = np.stack([self.starts[squares.image], chosen["height"], chosen["width"], squares.top, squares.left])
        start, height, width, top, left = send(places, device)[:, :, None, None]
        steps = torch.arange(squares.side, device=device)
        return self.pixels[start + mirrored(top + steps[:, None], height) * width + mirrored(left + steps, width)]
