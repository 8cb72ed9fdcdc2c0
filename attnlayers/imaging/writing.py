"""Writing image files that keep their source's depth, channels and metadata."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyvips
from torch import Tensor

from ..storage import atomic
from .files import explained, from_float


class Format(NamedTuple):
    name: str
    max_side: int
    bands: tuple[int, ...]
    deep: bool  # holds 16 bits
    options: dict[str, Any]


_JPEG = Format("JPEG", 65_500, (1, 3), False, {"Q": 95, "subsample_mode": "off"})
_TIFF = Format("TIFF", 10_000_000, (1, 2, 3, 4), True, {"compression": "deflate"})
FORMATS = {
    ".png": Format("PNG", 1_000_000, (1, 2, 3, 4), True, {"compression": 3, "filter": "up"}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format("WebP", 16_383, (3, 4), False, {"lossless": True}),
    ".tif": _TIFF,
    ".tiff": _TIFF,
}
_METADATA = re.compile(r"icc-profile-data|exif-.*|xmp-data|iptc-data|png-comment-.*|resolution-unit")
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))\d""")


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: the output's name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def check_fits(path: Path, like: pyvips.Image, width: int, height: int) -> None:
    """Refuse a format that cannot hold an image of this size with the depth and channels of ``like``."""
    kind = format_of(path)
    if like.bands not in kind.bands:
        lacks = "a grey image" if 1 not in kind.bands else "transparency"
    elif like.format == "ushort" and not kind.deep:
        lacks = "16 bits"
    elif max(width, height) > kind.max_side:
        lacks = f"{width}x{height} pixels, only {kind.max_side:,} a side"
    else:
        return
    raise ValueError(f"{path}: {kind.name} cannot hold {lacks}" + ("" if kind.name == "PNG" else "; write a PNG"))


def with_metadata(image: pyvips.Image, source: pyvips.Image) -> pyvips.Image:
    """Give new pixels the colour space, profile, EXIF and so on of their upright source."""
    image = image.copy(interpretation=source.interpretation, xres=source.xres, yres=source.yres)
    for name in filter(_METADATA.fullmatch, source.get_fields()):
        value = source.get(name)
        if name == "xmp-data":
            value = _XMP_ORIENTATION.sub(rb"\g<1>1", value)
        image.set_type(source.get_typeof(name), name, value)
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)  # copying the EXIF block brought the old one back
    image.remove("jpeg-thumbnail-data")  # and a thumbnail that was never turned
    return image


def encode(image: pyvips.Image, file: Path, final: Path) -> None:
    """Write to ``file`` in the format of the name ``final``."""
    kind = format_of(final)
    big = {"bigtiff": True} if kind is _TIFF and image.width * image.height * image.bands > 2e9 else {}
    with file.open("wb") as stream, explained(final, "write"):
        target = pyvips.Target.new_to_descriptor(stream.fileno())
        image.write_to_target(target, final.suffix.lower(), **kind.options, **big)


def write_tensor(image: Tensor, path: Path) -> None:
    """Write a (C, H, W) image in [0, 1] with 8 bits, whole or not at all."""
    array = from_float(image.detach().float().cpu(), np.dtype(np.uint8))
    with atomic(path) as partial:
        encode(pyvips.Image.new_from_array(array, interpretation="srgb" if len(image) > 2 else "b-w"), partial, path)
