"""Reading image files: through libvips, or through Pillow for the formats that libvips's wheel lacks."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyvips
import tifffile
from PIL import BmpImagePlugin, ImageFile, PpmImagePlugin, TgaImagePlugin, TiffImagePlugin

from . import png
from .files import FORMATS

MAX_PIXELS = 1_000_000_000

_PILLOW_READERS: dict[str, type[ImageFile.ImageFile]] = {
    ".bmp": BmpImagePlugin.BmpImageFile,
    ".tga": TgaImagePlugin.TgaImageFile,
    **dict.fromkeys(FORMATS["PPM"], PpmImagePlugin.PpmImageFile),
    **dict.fromkeys(FORMATS["TIFF"], TiffImagePlugin.TiffImageFile),  # for Lab of 8 bits alone
}
_HARMLESS_JPEG_FLAWS = re.compile("extraneous bytes|Invalid SOS parameters|unknown JFIF revision|Unknown Adobe color")
_MANY_STRIPS = 64
_JPEG_FILLER = 128  # what the decoder gives where the data has run out
_TGA_ALPHA_BITS_AT = 17


class Header(NamedTuple):
    """What `read_pixels` will give, known without decoding."""

    height: int
    width: int
    channels: int  # grey or RGB, and perhaps a last one of alpha
    dtype: np.dtype
    kind: str  # the decoder, such as "png" or "jpeg". It goes by the file's content
    other_channels: int  # those that are neither colour nor declared as alpha, and are left out
    streams: bool  # whether the decoder needs next to no memory besides its result
    fields: pyvips.Image | None  # holds the metadata that libvips has read

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.channels * self.dtype.itemsize


def read_header(path: Path) -> Header:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    with explained(path, "read"):
        header = _pillow_header(path) if _needs_pillow(path) else _open_with_vips(path)[0]
    check_size(path, header)
    return header


def check_size(path: Path, header: Header) -> None:
    if header.width * header.height > MAX_PIXELS:
        raise ValueError(f"{path}: {header.width}x{header.height} is over the limit of {MAX_PIXELS:,} pixels")


def read_pixels(path: Path) -> np.ndarray:
    """The upright image as (H, W, channels) integers of 8 or 16 bits. They are held in memory once."""
    return _decode(path, read_header(path))


def _decode(path: Path, header: Header) -> np.ndarray:
    with explained(path, "read"):
        if header.fields is None:
            return _decode_with_pillow(path, header)
        stored = _decode_jpeg(path) if header.kind == "jpeg" else pixels(_open_with_vips(path)[1])
    orientation = _orientation(header.fields)
    stored = stored.swapaxes(0, 1) if orientation > 4 else stored
    return stored[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def read_colours(path: Path) -> np.ndarray:
    """An image's (H, W, 1 or 3) integer pixels, without alpha."""
    if (header := read_header(path)).kind == "tiff" and header.other_channels:
        bands = header.channels + header.other_channels
        raise ValueError(
            f"{path}: has {bands} bands; only grey and RGB images, with or without alpha, can be used here"
        )
    array = _decode(path, header)
    return array[..., : 3 if array.shape[-1] >= 3 else 1]


def pixels(image: pyvips.Image) -> np.ndarray:
    """An image of 8 or 16 bits as an array of shape (H, W, channels)."""
    return np.frombuffer(image.write_to_memory(), _dtype(image)).reshape(image.height, image.width, image.bands)


def field(image: pyvips.Image | None, name: str, default: Any = None) -> Any:
    """An item of the metadata that libvips has read."""
    return image.get(name) if image is not None and image.get_typeof(name) else default


@contextmanager
def explained(path: Path, action: str) -> Iterator[None]:
    """Turn an error of one of the image libraries into one line that names the file."""
    pyvips.vips_lib.vips_error_clear()  # it keeps the warnings about earlier files
    try:
        yield
    except pyvips.Error as error:
        cause = (error.detail.strip() or error.message).splitlines()[0]
        raise ValueError(f"{path}: cannot {action} this image ({cause})") from None
    except (OSError, SyntaxError, ValueError, struct.error, zlib.error) as error:
        if isinstance(error, OSError) and error.errno:  # the system's error, not the image's
            raise
        raise ValueError(f"{path}: cannot {action} this image ({error})") from None


def _open_with_vips(path: Path, fail_on: str = "error") -> tuple[Header, pyvips.Image]:
    """The header, and the image as grey or RGB with any declared alpha: not yet decoded, and not yet upright."""

    def load(**options: int) -> pyvips.Image:
        # A source, because libvips reads square brackets in a file name as options.
        source = pyvips.Source.new_from_file(os.fsencode(path))
        return pyvips.Image.new_from_source(source, "", access="sequential", fail_on=fail_on, **options)

    if path.suffix.lower() in FORMATS["NPY"]:
        raise ValueError("only a picture can be used here, and not an array")
    if path.suffix.lower() in (".heic", ".heif"):
        raise _heic_error()
    image = load()
    kind = image.get("vips-loader").partition("load")[0].replace("uhdr", "jpeg")  # a JPEG with a gain map
    if field(image, "heif-compression") == "hevc":
        raise _heic_error()
    frames, bands = field(image, "n-pages", 1), list(range(image.bands))
    streams = kind in ("png", "jpeg") and not field(image, "interlaced")
    if kind == "png":  # libvips would read an animated PNG's first frame alone
        frames = next((int.from_bytes(chunk.data[:4]) for chunk in png.read_chunks(path, (b"acTL",))), 1)
    if kind == "tiff":
        page = main_page(path)
        frames, image = 1, load(page=page.index)
        bands = _colour_and_alpha(page, image.bands)
        streams = len(page.dataoffsets) > _MANY_STRIPS and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
    _check_single(frames)
    other_channels = image.bands - len(bands)
    image = _as_grey_or_rgb(image[bands] if other_channels else image)
    height, width = (image.width, image.height) if _orientation(image) > 4 else (image.height, image.width)
    return Header(height, width, image.bands, _dtype(image), kind, other_channels, streams, image), image


def main_page(path: Path) -> tifffile.TiffPage:
    """The one picture of a TIFF file. A thumbnail is no page of its own."""
    with tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
    pages = [page for page in pages if not page.is_reduced] or pages[:1]
    _check_single(len(pages))
    return pages[0]


def _check_single(frames: int) -> None:
    if frames != 1:
        raise ValueError(
            f"it has {frames} frames or pages; save each as a file of its own" if frames else "it is empty"
        )


def _colour_and_alpha(page: tifffile.TiffPage, bands: int) -> list[int]:
    """Which of the bands that libvips gives for a TIFF page are colours, and which one is declared as alpha."""
    stored_colours = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "SEPARATED": 4}
    colours = bands - max(page.samplesperpixel - stored_colours.get(getattr(page.photometric, "name", ""), 3), 0)
    declared = [colours + n for n, use in enumerate(page.extrasamples) if use != tifffile.EXTRASAMPLE.UNSPECIFIED]
    return [*range(colours), *declared[:1]]


def _as_grey_or_rgb(image: pyvips.Image) -> pyvips.Image:
    if image.interpretation == "cmyk":
        depth = 16 if image.format == "ushort" else 8
        return image.icc_transform("srgb", embedded=True, input_profile="cmyk", depth=depth)
    if image.interpretation in ("lab", "labs"):
        depth = 16 if image.interpretation == "labs" else 8
        return image.colourspace("lab").icc_export(output_profile="srgb", depth=depth)
    if image.format not in ("uchar", "ushort"):
        raise ValueError(f"its samples are of type {image.format}; only 8 and 16 bits are supported")
    if image.interpretation not in ("b-w", "grey16", "srgb", "rgb", "rgb16") or image.bands > 4:
        raise ValueError(f"{image.bands} channels of {image.interpretation} are not supported")
    return image


def _decode_jpeg(path: Path) -> np.ndarray:
    """The decoder only warns of damaged data, as it does of the harmless flaws that many cameras write."""
    try:
        return pixels(_open_with_vips(path, fail_on="warning")[1])
    except pyvips.Error as error:
        if not _HARMLESS_JPEG_FLAWS.search(error.detail):
            raise
    array = pixels(_open_with_vips(path)[1])
    if (array[-1, -8:] == _JPEG_FILLER).all():  # only the first warning is reported, and it may be a harmless one
        raise ValueError("its data ends before the picture does")
    return array


def _needs_pillow(path: Path) -> bool:
    if path.suffix.lower() not in FORMATS["TIFF"]:
        return path.suffix.lower() in _PILLOW_READERS
    with suppress(tifffile.TiffFileError):  # libvips reads a misnamed file, and explains a damaged one
        page = main_page(path)
        return page.photometric == tifffile.PHOTOMETRIC.CIELAB and page.bitspersample == 8
    return False


def _pillow_header(path: Path) -> Header:
    with _PILLOW_READERS[path.suffix.lower()](path) as image:
        if image.mode == "F":
            raise ValueError("its samples are of type float; only 8 and 16 bits are supported")
        has_fourth = image.has_transparency_data
        is_alpha = has_fourth and (image.format != "TGA" or image.mode == "P" or _tga_declares_alpha(path))
        colours = 1 if image.mode in ("1", "L", "LA", "I") else 3
        dtype = np.dtype("u2" if image.mode == "I" or _ppm_peak(image) > 255 else "u1")
        others = int(has_fourth and not is_alpha)
        return Header(
            image.height, image.width, colours + is_alpha, dtype, str(image.format).lower(), others, False, None
        )


def _decode_with_pillow(path: Path, header: Header) -> np.ndarray:
    shape = (header.height, header.width, header.channels)
    with _PILLOW_READERS[path.suffix.lower()](path) as image:
        if image.mode == "I":
            return np.asarray(image).astype(np.uint16).reshape(shape)
        if header.dtype == np.uint8:
            return np.asarray(image.convert(["L", "LA", "RGB", "RGBA"][header.channels - 1])).reshape(shape)
        if image.tile[0].codec_name == "ppm_plain":
            raise ValueError("colour of over 8 bits is read from binary PPM alone")
        # Pillow would cut these samples to 8 bits.
        levels = np.fromfile(path, ">u2", header.nbytes // 2, offset=image.tile[0].offset).reshape(shape)
        return (levels * np.float32(65535 / _ppm_peak(image))).round().astype(np.uint16)


def _ppm_peak(image: ImageFile.ImageFile) -> int:
    arguments = image.tile[0].args
    return arguments[-1] if image.tile[0].codec_name.startswith("ppm") and isinstance(arguments, tuple) else 255


def _tga_declares_alpha(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_TGA_ALPHA_BITS_AT + 1)[-1] & 0x0F > 0


def _heic_error() -> ValueError:
    return ValueError("HEIC is not supported; export it as JPEG or PNG first, for example with heif-convert")


def _orientation(image: pyvips.Image) -> int:
    return field(image, "orientation", 1)


def _dtype(image: pyvips.Image) -> np.dtype:
    return np.dtype("u2" if image.format == "ushort" else "u1")
