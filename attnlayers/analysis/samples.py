"""Scoring files of generated images against the real ones."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from torch import Tensor

from ..imaging.files import find_images
from ..imaging.pixels import to_float
from ..imaging.reading import read_colours, read_header
from ..imaging.sheets import SHEET
from .sifid import check_size, diversity, frechet_distance, statistics


class Comparison:
    """Two files, two folders paired by name without the suffix, or one image and a folder of its samples.

    Every file's header is checked at once. Contact sheets are left out.
    """

    def __init__(self, real: Path, fake: Path) -> None:
        self.real, self.pairs = real, _pairs(real, fake)
        self.sizes = {path: _size(path) for pair in self.pairs.values() for path in pair}
        areas = {path: math.prod(size) for path, size in self.sizes.items()}
        self.resized = sum(not 0.9 < areas[a] / areas[b] < 1.1 for a, b in self.pairs.values())

    def scores(self) -> Iterator[tuple[str, float]]:
        of_file = lru_cache(2)(lambda path: statistics(_read(path)))
        for name, (real, fake) in self.pairs.items():
            yield name, frechet_distance(of_file(real), of_file(fake))

    def diversity(self) -> float | None:
        """``None`` unless there are several samples, all of one size, of one image that is not flat."""
        samples = [fake for _, fake in self.pairs.values()]
        if self.real.is_dir() or len(samples) < 2 or len({self.sizes[path] for path in samples}) > 1:
            return None
        value = diversity(_read(self.real), map(_read, samples))
        return value if math.isfinite(value) else None


def _pairs(real: Path, fake: Path) -> dict[str, tuple[Path, Path]]:
    for path in (real, fake):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
    if not fake.is_dir():
        if real.is_dir():
            raise ValueError(f"{real}: is a folder, so the generated images must be one too")
        return {fake.name: (real, fake)}
    fakes = _by_name(fake, real)
    if not real.is_dir():
        return {name: (real, path) for name, path in fakes.items()}
    reals = _by_name(real, None)
    if lonely := [(reals | fakes)[name] for name in sorted(reals.keys() ^ fakes.keys())]:
        message = f"{lonely[0]}: has no namesake in the other folder"
        if len(lonely) > 1:
            message += f", nor have {len(lonely) - 1} more"
        raise ValueError(message)
    return {name: (path, fakes[name]) for name, path in reals.items()}


def _by_name(folder: Path, real: Path | None) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in find_images(folder):
        if path.name.startswith(SHEET) or (real is not None and path.resolve() == real.resolve()):
            continue
        name = normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())
        if named.setdefault(name, path) != path:
            raise ValueError(f"{named[name]} and {path} have the same name; keep one")
    if not named:
        raise ValueError(f"{folder}: holds no samples; draw some with attnlayers sample")
    return named


def _size(path: Path) -> tuple[int, int]:
    header = read_header(path)
    try:
        check_size(header.height, header.width)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return header.height, header.width


def _read(path: Path) -> Tensor:
    return to_float(read_colours(path))
