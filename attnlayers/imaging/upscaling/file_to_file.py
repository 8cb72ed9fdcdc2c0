"""Upscaling one file into another."""

import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyvips
import tifffile
from torch import nn

from ...models.image_model import Tiling
from ...storage import atomic, scratch
from ..bands import ARRAY_SUFFIXES, ArrayFile, check_bands, find_array
from ..metadata import Metadata, read_metadata
from ..pixels import check_range
from ..reading import Header, read_header, read_pixels
from ..writing import check_fits, encode, format_of, tiff_layout
from .arrays import enlarge_array
from .runner import Precision, Upscaler

MAX_OUTPUT_PIXELS = 16_000_000_000
MAX_SCALE = 64
COMPARE_SIDE = 512

_DECODER_COPIES = 4  # a decoder that does not stream holds up to this many images of four channels
_ENCODER_ROWS = 1024  # libvips works on about this many rows of the result at once


@dataclass(frozen=True)
class Size:
    """The output's size: a scale or a width, or else the model's own scale."""

    scale: float | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and self.width is not None:
            raise ValueError("give scale or width, not both")
        if self.scale is not None and not 0 < self.scale <= MAX_SCALE:
            raise ValueError(f"scale must be above 0 and at most {MAX_SCALE}, not {self.scale}")
        if self.width is not None and self.width < 1:
            raise ValueError(f"width must be at least 1, not {self.width}")

    def factor(self, header: Header, native: int) -> float:
        return self.width / header.width if self.width else self.scale or native

    def of(self, header: Header, native: int) -> Header:
        """The header of the result."""
        factor = self.factor(header, native)
        height, width = (max(1, int(length * factor + 0.5)) for length in (header.height, header.width))
        return header._replace(height=height, width=width)


@dataclass(frozen=True)
class Output:
    """A file to write. ``before_naming`` sees it complete, under a temporary name."""

    path: Path
    replace: bool = False
    before_naming: Callable[[Path], object] = lambda partial: None

    def save(self, image: pyvips.Image, metadata: Metadata) -> list[str]:
        with atomic(self.path, self.replace) as partial:
            left_out = encode(image, metadata, partial, self.path)
            self.before_naming(partial)
        return left_out


@dataclass(frozen=True)
class Dropped:
    """What the input has and the result does not."""

    location: bool
    others: list[str]


class Unsaved(NamedTuple):
    """An enlarged image that has yet to be encoded, which the host can do while a GPU enlarges the next."""

    save: Callable[[], Dropped]  # it must be called, since it also deletes a temporary file
    host_bytes: int  # the memory that it takes until it is saved


def upscale_file(
    model: nn.Module,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    scale: float | None = None,
    width: int | None = None,
    overwrite: bool = False,
    keep_location: bool = False,
    tile: int | None = None,
    memory: int | None = None,
    ensemble: bool = False,
    precision: Precision = "auto",
    keep_hidden_colour: bool = False,
    range: float | None = None,
) -> Path:
    """Enlarge an image file into another, as ``attnlayers upscale`` does, with its depth, alpha and metadata.

    The result is never in memory whole, and its file appears complete or not at all. A warning names any metadata
    that it cannot hold.

    Args:
        model: Any image-to-image module, for example from `from_pretrained`.
        source: The image file.
        output: The file to write. Its suffix gives the format: PNG, JPEG, WebP or TIFF. For an array, which is a
            ``.npy`` file or a TIFF of floats or of other bands than colours, it is TIFF or ``.npy``.
        scale: Enlarge by this factor, and not by the model's own.
        width: Enlarge to this width in pixels.
        overwrite: Replace ``output`` if it exists. The source is never replaced.
        keep_location: Keep the metadata that says where a photo was taken.
        tile: The side of a tile in input pixels, in place of the model's default.
        memory: The bytes of host memory that the work may take, with decoding and encoding.
        ensemble: Average over the eight flips and rotations: slightly better, eight times slower.
        precision: ``"float32"``, ``"bf16"``, ``"fp16"``, or ``"auto"`` for bf16 on 8-bit images where that is faster.
        keep_hidden_colour: Keep the colour of pixels whose alpha is 0, as a texture whose alpha is data needs.
        range: The value that stands for 1, such as 4095 for 12-bit data.

    Returns:
        The path of the result.

    Raises:
        ValueError: If the source is no image that we read, or the output's format cannot hold the result.
        FileExistsError: If ``output`` exists, and ``overwrite`` is False.
        MemoryError: If even the smallest tiles do not fit in memory.
    """
    source, output = Path(source).expanduser(), Path(output).expanduser()
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output}: is the input, and is never overwritten")
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output}: exists; pass overwrite=True to replace it")
    check_range(range)
    upscaler = Upscaler(model, tile, memory, ensemble, precision, keep_hidden_colour)
    unsaved = enlarge_file(
        upscaler, source, Output(output, overwrite), Size(scale, width), keep_location=keep_location, range=range
    )
    if left_out := unsaved.save().others:
        warnings.warn(f"Left out of {output}: {'; '.join(dict.fromkeys(left_out))}", stacklevel=2)
    return output


def enlarge_file(
    upscaler: Upscaler,
    source: Path,
    output: Output,
    size: Size,
    *,
    comparison: Output | None = None,
    keep_location: bool = False,
    range: float | None = None,
    advance: Callable[[float], object] = lambda done: None,
) -> Unsaved:
    """Enlarge ``source`` into a temporary file. Saving then writes ``output`` whole or not at all.

    An image that is too large for the memory or the disk is refused from its header.
    """
    if (array := find_array(source, upscaler.model.in_chans)) is not None:
        if comparison is not None:
            raise ValueError(f"{source}: is an array, and only pictures can be compared with bicubic")
        return _enlarge_array_file(upscaler, array, output, size, range, advance)
    header, scale = read_header(source), upscaler.model.scale
    metadata = read_metadata(source, header, keep_location)
    final, enlarged = size.of(header, scale), Size().of(header, scale)
    _check_limit(source, final, enlarged)
    needless_alpha = header.channels in (2, 4) and format_of(output.path).name == "JPEG"  # if it proves opaque
    check_fits(output.path, final._replace(channels=header.channels - needless_alpha), metadata)
    held = _held_bytes(header, enlarged, final, output.path)
    tiling = upscaler.plan((header.height, header.width, header.channels), held, allocated=False)

    # The integer canvas is a file, so its size takes no memory.
    with ExitStack() as stack:
        canvas = stack.enter_context(scratch(output.path))
        _check_room(output.path, enlarged)
        image = read_pixels(source)
        if needless_alpha and image[..., -1].min() == np.iinfo(image.dtype).max:
            image = image[..., :-1]
        check_fits(output.path, final._replace(channels=image.shape[2]), metadata)
        _enlarge_into(canvas, upscaler, image, tiling, range, advance)
        deleting_canvas = stack.pop_all()

    def save() -> Dropped:
        with deleting_canvas:
            left_out = output.save(_read_canvas(canvas, final), metadata)
            if comparison is not None:
                comparison.save(_side_by_side(image, _read_canvas(canvas, final)), metadata.colours_only())
        return Dropped(metadata.had_location and not keep_location, metadata.left_out + left_out)

    return Unsaved(save, held)


def _enlarge_array_file(
    upscaler: Upscaler,
    source: ArrayFile,
    output: Output,
    size: Size,
    range: float | None,
    advance: Callable[[float], object],
) -> Unsaved:
    """An array needs no encoder, so its result is saved at once."""
    header, scale = source.header, upscaler.model.scale
    check_bands(source.path, header.channels, upscaler.model.in_chans)
    if output.path.suffix.lower() not in ARRAY_SUFFIXES:
        raise ValueError(f"{output.path}: cannot hold the array {source.path}; write a .tif or .npy file")
    if size.factor(header, scale) != scale:
        raise ValueError(f"{source.path}: is an array, which is enlarged by the model's own scale of {scale} alone")
    _check_limit(source.path, enlarged := size.of(header, scale))
    with atomic(output.path, output.replace) as partial:
        _check_room(output.path, enlarged)
        enlarge_array(upscaler, source, partial, output.path.suffix, range, advance)
        output.before_naming(partial)
    return Unsaved(lambda: Dropped(False, list(source.tags)), host_bytes=0)


def _check_limit(source: Path, *results: Header) -> None:
    if any(result.width * result.height > MAX_OUTPUT_PIXELS for result in results):
        raise ValueError(f"{source}: enlarged, it is over the limit of {MAX_OUTPUT_PIXELS:,} pixels")


def _check_room(output: Path, enlarged: Header) -> None:
    if enlarged.nbytes > (free := shutil.disk_usage(output.parent).free):
        needs = f"{enlarged.nbytes / 1e6:,.0f} MB for a temporary file, and has {free / 1e6:,.0f} MB free"
        raise OSError(f"{output}: its disk needs {needs}")


def _held_bytes(header: Header, enlarged: Header, final: Header, output: Path) -> int:
    """The memory of the input, its decoder and the encoder together, since the allocator may keep what each frees."""
    decoder = 0 if header.streams else _DECODER_COPIES * header._replace(channels=4).nbytes
    encoder = format_of(output).encoder_bytes * final.width * final.height
    rows = enlarged._replace(height=min(enlarged.height, _ENCODER_ROWS), width=max(enlarged.width, final.width)).nbytes
    if (final.height, final.width) != (enlarged.height, enlarged.width):
        rows *= 4  # they are resampled as floats
    return header.nbytes + decoder + encoder + rows


def _enlarge_into(
    canvas: Path,
    upscaler: Upscaler,
    image: np.ndarray,
    tiling: Tiling,
    range: float | None,
    advance: Callable[[float], object],
) -> None:
    """The canvas is an uncompressed TIFF, which libvips streams. A raw file it would map into memory whole."""
    (height, width, channels), scale = image.shape, upscaler.model.scale
    layout = tiff_layout(height * scale, width * scale, channels)
    start, _ = tifffile.imwrite(
        canvas, **layout, dtype=image.dtype, rowsperstrip=1, bigtiff=True, returnoffset=True
    ) or (0, 0)
    with canvas.open("rb+") as file:

        def write(row: int, band: np.ndarray) -> None:
            file.seek(start + row * band[0].nbytes)
            file.write(band.data)

        upscaler.run(image, write, advance, tiling, range)


def _read_canvas(canvas: Path, final: Header) -> pyvips.Image:
    """The result at its final size, to be read once from top to bottom."""
    source, width, height = pyvips.Source.new_from_file(os.fsencode(canvas)), final.width, final.height
    image = pyvips.Image.tiffload_source(source, access="sequential")
    if (image.width, image.height) == (width, height):
        return image
    # Resize in floats, because libvips's integer filters darken strong reductions.
    return (
        image.cast("float").resize(width / image.width, vscale=height / image.height, gap=0).rint().cast(image.format)
    )


def _side_by_side(source: np.ndarray, result: pyvips.Image) -> pyvips.Image:
    """The centre of the picture: bicubic on the left, the model on the right."""
    width, height = min(result.width, COMPARE_SIDE), min(result.height, COMPARE_SIDE)
    left, top = (result.width - width) // 2, (result.height - height) // 2
    across, down = result.width / source.shape[1], result.height / source.shape[0]
    reach = 3  # of the bicubic filter, rounded up
    columns = slice(max(int(left / across) - reach, 0), int((left + width) / across) + reach)
    rows = slice(max(int(top / down) - reach, 0), int((top + height) / down) + reach)
    bicubic = pyvips.Image.new_from_array(np.ascontiguousarray(source[rows, columns])).affine(
        [across, 0, 0, down],
        interpolate=pyvips.Interpolate.new("bicubic"),
        odx=(across - 1) / 2 + columns.start * across,  # pixel centres, not corners, line up
        ody=(down - 1) / 2 + rows.start * down,
        oarea=[left, top, width, height],
        extend="copy",
        premultiplied=True,
    )
    return bicubic.join(result.crop(left, top, width, height), "horizontal", shim=4)
