"""Checked training images, kept so that a patch is cheap and no set has to fit in memory."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256 as hash_of
from os import fsencode
from pathlib import Path

import msgspec
import numpy as np

from .....imaging.bands import read_bands
from .....imaging.pixels import Depth
from .....storage import atomic, sha256
from .image_table import Entry, ImageTable

_SMALL_PIXELS = 1_000_000
_FEW_FILES = 20_000


class Stored(msgspec.Struct, frozen=True):
    height: int
    width: int
    channels: int
    dtype: str  # of the file's samples
    digest: str  # of the file
    is_decoded: bool  # whether the cache holds its pixels


class Store:
    """Images decoded once into files that are read by memory map.

    They are read for a model of these ``channels``, and ``range`` is the value that stands for 1. In a set of very
    many files, such as ImageNet, the small ones are decoded on each use instead.
    """

    def __init__(self, cache: Path, channels: int = 3, range: float | None = None) -> None:
        self.cache, self.channels, self.range = cache, channels, range
        self.images: dict[Path, Stored] = {}

    def add(self, paths: Iterable[Path]) -> list[str]:
        """Decode every file that this cache has not yet seen as it is now. Returns the unreadable ones' errors."""
        paths, index = list(dict.fromkeys(paths)), self.cache / f"index-{self.channels}-{self.range}.json"
        known = msgspec.json.decode(index.read_bytes(), type=dict[str, Stored]) if index.exists() else {}
        seen, problems = len(known), []

        def check(path: Path) -> None:
            try:
                status = path.stat()
                key = hash_of(fsencode(f"{path.absolute()} {status.st_size} {status.st_mtime_ns}")).hexdigest()[:32]
                if key not in known:
                    known[key] = self._decode(path, keep_small=len(paths) <= _FEW_FILES)
                self.images[path] = known[key]
            except (ValueError, FileNotFoundError, PermissionError) as error:
                problems.append(str(error))

        with ThreadPoolExecutor() as pool:
            for start in range(0, len(paths), 256):  # in portions, so that Ctrl-C need not wait for all
                list(pool.map(check, paths[start : start + 256]))
        if len(known) > seen:
            with atomic(index) as partial:
                partial.write_bytes(msgspec.json.encode(known))
        return sorted(problems)

    def pixels(self, path: Path) -> np.ndarray:
        """(H, W, C) samples. Of a kept image, only what is sliced is read."""
        entry = self._entry(path)
        return np.load(entry.file, mmap_mode="r") if entry.is_decoded else self._read(path)

    def depth(self, path: Path) -> Depth:
        return Depth.of(np.dtype(self.images[path].dtype), self.range)

    def table(self, paths: Iterable[Path]) -> ImageTable:
        return ImageTable([self._entry(path) for path in paths], self._read)

    def _read(self, path: Path) -> np.ndarray:
        return read_bands(path, self.channels, self.range)

    def _entry(self, path: Path) -> Entry:
        image = self.images[path]
        file, itemsize = self._file(image.digest) if image.is_decoded else path, _kept_type(image.dtype).itemsize
        return Entry(file, image.is_decoded, image.height, image.width, image.channels, itemsize, self.depth(path))

    def _file(self, digest: str) -> Path:
        return self.cache / f"{digest}-{self.channels}.npy"

    def _decode(self, path: Path, keep_small: bool) -> Stored:
        image, digest = self._read(path), sha256(path)
        height, width, channels = image.shape
        if is_kept := keep_small or height * width > _SMALL_PIXELS:
            with atomic(self._file(digest)) as partial, partial.open("wb") as file:
                np.save(file, np.ascontiguousarray(image, _kept_type(image.dtype.name)))
        return Stored(height, width, channels, image.dtype.name, digest, is_kept)


def _kept_type(name: str) -> np.dtype:
    return np.dtype(name if name in ("uint8", "uint16") else "float32")
