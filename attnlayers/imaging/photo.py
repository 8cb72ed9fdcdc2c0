"""Upscaling one file into another."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyvips

from ..storage import atomic, scratch
from .files import open_image, pixels
from .upscaler import Upscaler
from .writing import check_fits, encode, format_of, with_metadata

MAX_OUTPUT_PIXELS = 16_000_000_000
COMPARE_SIDE = 512


@dataclass(frozen=True)
class Size:
    """The output's size: a scale or a width, or else the model's own scale."""

    scale: float | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and self.width is not None:
            raise ValueError("give --scale or --width, not both")
        if self.scale is not None and not 0 < self.scale <= 64:
            raise ValueError(f"--scale must be above 0 and at most 64, not {self.scale}")
        if self.width is not None and self.width < 1:
            raise ValueError(f"--width must be at least 1, not {self.width}")

    def of(self, image: pyvips.Image, native: int) -> tuple[int, int]:
        factor = self.width / image.width if self.width else self.scale or native
        return max(1, int(image.width * factor + 0.5)), max(1, int(image.height * factor + 0.5))


def comparison_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.compare.png")


def upscale_photo(
    upscaler: Upscaler,
    source: Path,
    output: Path,
    size: Size,
    *,
    compare: bool = False,
    advance: Callable[[float], object] = lambda done: None,
    before_replacing: Callable[[Path], object] | None = None,
) -> None:
    """Write ``output`` whole or not at all. ``before_replacing`` sees each file complete, under a temporary name."""
    image, scale = open_image(source), upscaler.model.scale
    width, height = size.of(image, scale)
    if max(width * height, image.width * image.height * scale**2) > MAX_OUTPUT_PIXELS:
        raise ValueError(f"{source}: enlarged, it is over the limit of {MAX_OUTPUT_PIXELS:,} pixels")
    check_fits(output, image, width, height)
    if format_of(output).name == "TIFF" and image.get_typeof("exif-data"):
        upscaler.report(f"{output}: TIFF output has no EXIF; the other formats keep it")

    # The integer canvas is a file, which libvips reads a window at a time, so its size takes no memory.
    with scratch(output) as canvas_path:
        with canvas_path.open("wb") as canvas:

            def write(row: int, band: np.ndarray) -> None:
                canvas.seek(row * band[0].nbytes)
                canvas.write(band.data)

            upscaler.run(pixels(image), write, advance)
        raw = (os.fsencode(canvas_path), image.width * scale, image.height * scale, image.bands)
        result = with_metadata(_resized(pyvips.Image.rawload(*raw, format=image.format), width, height), image)
        _save(result, output, before_replacing)
        if compare:
            _save(_side_by_side(image, result), comparison_path(output), before_replacing)
        del result  # closes the canvas, which Windows cannot delete while it is open


def _save(image: pyvips.Image, path: Path, before_replacing: Callable[[Path], object] | None) -> None:
    with atomic(path) as partial:
        encode(image, partial, path)
        if before_replacing is not None:
            before_replacing(partial)


def _resized(image: pyvips.Image, width: int, height: int) -> pyvips.Image:
    if (image.width, image.height) == (width, height):
        return image
    # In floats, because libvips's integer kernels darken strong reductions.
    return (
        image.cast("float").resize(width / image.width, vscale=height / image.height, gap=0).rint().cast(image.format)
    )


def _side_by_side(source: pyvips.Image, result: pyvips.Image) -> pyvips.Image:
    """The centre of the picture: bicubic on the left, the model on the right."""
    width, height = min(result.width, COMPARE_SIDE), min(result.height, COMPARE_SIDE)
    box = ((result.width - width) // 2, (result.height - height) // 2, width, height)
    across, down = result.width / source.width, result.height / source.height
    bicubic = source.affine(
        [across, 0, 0, down],
        interpolate=pyvips.Interpolate.new("bicubic"),
        odx=(across - 1) / 2,  # pixel centres, not corners, line up
        ody=(down - 1) / 2,
        oarea=list(box),
        extend="copy",
    )
    return with_metadata(bicubic.join(result.crop(*box), "horizontal", shim=4), source)
