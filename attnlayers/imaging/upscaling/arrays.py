"""Upscaling an array's file into another, of the same type and order of axes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..bands import ArrayFile, read_bands
from .runner import Upscaler


def enlarge_array(
    upscaler: Upscaler,
    source: ArrayFile,
    file: Path,
    suffix: str,
    range: float | None,
    advance: Callable[[float], object],
) -> None:
    """Write the result to ``file``, in the format of ``suffix``. Floats are not clamped."""
    header = source.header
    tiling = upscaler.plan((header.height, header.width, header.channels), header.nbytes, allocated=False)
    image = read_bands(source.path, upscaler.model.in_chans, range)
    canvas = source.create(file, suffix, upscaler.model.scale)

    def write(row: int, band: np.ndarray) -> None:
        source.bands_last(canvas)[row : row + len(band)] = band

    upscaler.run(image, write, advance, tiling, range or (1 if image.dtype.kind == "f" else None))
    canvas.flush()
