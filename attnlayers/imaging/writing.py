"""Writing image files that keep their source's depth, channels and metadata."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyvips
import tifffile
from PIL import Image
from torch import Tensor

from ..storage import atomic
from . import png
from .metadata import IPTC_TAG, TEXT_TAGS, XMP_TAG, Metadata
from .pixels import from_float
from .reading import Header, explained

_JPEG_SEGMENT_BYTES = 65_000
_TIFF_STRIP_BYTES = 1_000_000
_CLASSIC_TIFF_BYTES = 2**31


class Format(NamedTuple):
    name: str
    max_side: int
    channels: tuple[int, ...]
    deep: bool  # holds 16 bits
    encoder_bytes: int  # the memory that its encoder takes for each pixel
    write: Callable[[pyvips.Image, Metadata, BinaryIO], list[str]]  # returns what it could not hold


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: the output's name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def check_fits(path: Path, like: Header, metadata: Metadata) -> None:
    """Refuse a format that cannot hold an image of this size, depth, channels and colour space."""
    kind = format_of(path)
    if like.channels not in kind.channels:
        lacks = "a grey image" if 1 not in kind.channels else "transparency"
    elif like.dtype == np.uint16 and not kind.deep:
        lacks = "16 bits"
    elif max(like.width, like.height) > kind.max_side:
        lacks = f"{like.width}x{like.height} pixels, only {kind.max_side:,} a side"
    elif kind.name != "PNG" and not png.means_srgb(metadata.colour_chunks, bool(metadata.get("icc-profile-data"))):
        lacks = "the gamma or the primaries that the input declares"
    else:
        return
    raise ValueError(f"{path}: {kind.name} cannot hold {lacks}" + ("" if kind.name == "PNG" else "; write a PNG"))


def encode(image: pyvips.Image, metadata: Metadata, file: Path, final: Path) -> list[str]:
    """Write to ``file`` in the format of the name ``final``. Returns the metadata that the format could not hold."""
    deep = image.format == "ushort"
    grey, rgb = ("grey16", "rgb16") if deep else ("b-w", "srgb")
    image = image.copy(interpretation=rgb if image.bands > 2 else grey)
    with file.open("wb+", buffering=0) as stream, explained(final, "write"):
        return format_of(final).write(image, metadata, stream)


def write_tensor(image: Tensor, path: Path, replace: bool = True) -> None:
    """Write a (C, H, W) image in [0, 1] with 8 bits, whole or not at all."""
    array = from_float(image.detach().float().cpu(), np.dtype(np.uint8))
    with atomic(path, replace) as partial:
        encode(pyvips.Image.new_from_array(array), Metadata(), partial, path)


def _write_png(image: pyvips.Image, metadata: Metadata, stream: BinaryIO) -> list[str]:
    texts = metadata.text_chunks or [png.text_chunk(*item) for item in metadata.texts.items()]
    packet = [png.text_chunk(png.XMP_KEYWORD, metadata.xmp.decode(errors="replace"))] if metadata.xmp else []
    chunks = b"".join(chunk.encode() for chunk in (*metadata.colour_chunks, *texts, *packet))
    _save(_with_fields(image, metadata), stream, len(chunks), ".png", compression=3, filter="up")
    _insert(chunks, png.HEAD_BYTES, stream)
    return _iptc_left_out(metadata)


def _write_jpeg(image: pyvips.Image, metadata: Metadata, stream: BinaryIO) -> list[str]:
    texts, segments, too_long = dict(metadata.texts), b"", []
    iptc = metadata.iptc and b"8BIM\x04\x04\0\0" + len(metadata.iptc).to_bytes(4) + metadata.iptc
    for name, marker, signature, data in (
        ("the XMP", b"\xff\xe1", b"http://ns.adobe.com/xap/1.0/\0", metadata.xmp),
        ("the IPTC", b"\xff\xed", b"Photoshop 3.0\0", iptc and iptc + b"\0" * (len(iptc) % 2)),
        ("the comment", b"\xff\xfe", b"", texts.pop("Comment", "").encode()),
    ):
        if data and len(data) > _JPEG_SEGMENT_BYTES:
            too_long.append(name)
        elif data:
            segments += marker + (2 + len(signature) + len(data)).to_bytes(2) + signature + data
    if metadata.iptc:  # it holds these texts already
        texts = {keyword: text for keyword, text in texts.items() if text.encode() not in metadata.iptc}
    image, left_out = _with_texts_as_exif(_with_fields(image, metadata), texts)
    _save(image, stream, len(segments), ".jpg", Q=95, subsample_mode="off")
    _insert(segments, _jpeg_head_bytes(stream, len(segments)), stream)
    return too_long + left_out


def _write_webp(image: pyvips.Image, metadata: Metadata, stream: BinaryIO) -> list[str]:
    image, left_out = _with_texts_as_exif(_with_fields(image, metadata), metadata.texts)
    if metadata.xmp:
        image.set_type(pyvips.GValue.blob_type, "xmp-data", metadata.xmp)
    _save(image, stream, 0, ".webp", lossless=True, exact=True)  # exact keeps the colour under an alpha of 0
    return left_out + _iptc_left_out(metadata)


def _write_tiff(image: pyvips.Image, metadata: Metadata, stream: BinaryIO) -> list[str]:
    """Write with tifffile, because libvips writes neither an author nor a copyright."""
    dtype = np.dtype("u2" if image.format == "ushort" else "u1")
    row_bytes = image.width * image.bands * dtype.itemsize
    rows = min(image.height, max(1, _TIFF_STRIP_BYTES // row_bytes))

    def strips() -> Iterator[bytes]:
        region = pyvips.Region.new(image)
        for top in range(0, image.height, rows):
            data = region.fetch(0, top, image.width, min(rows, image.height - top))
            strip = np.frombuffer(data, dtype).reshape(-1, image.width, image.bands)
            yield zlib.compress(np.diff(strip, axis=1, prepend=dtype.type(0)).tobytes(), 3)  # TIFF's predictor

    texts = metadata.exif_texts() | metadata.texts
    tags: list[Any] = [(code, "s", 0, texts[key].encode()) for key, code in TEXT_TAGS.items() if key in texts]
    blocks = {XMP_TAG: metadata.xmp, IPTC_TAG: metadata.iptc}
    tags += [(code, "B", len(block), block) for code, block in blocks.items() if block]
    tifffile.imwrite(
        stream,
        strips(),
        **tiff_layout(image.height, image.width, image.bands),
        dtype=dtype,
        bigtiff=row_bytes * image.height > _CLASSIC_TIFF_BYTES,
        rowsperstrip=rows,
        compression="zlib",
        predictor="horizontal",
        resolution=metadata.resolution and (25.4 * metadata.resolution[0], 25.4 * metadata.resolution[1]),
        iccprofile=metadata.get("icc-profile-data"),
        extratags=tags,
    )
    exif = ["the EXIF other than the credits, the camera's name and the date"] if metadata.get("exif-data") else []
    return exif + [f"the text {keyword!r}" for keyword in texts if keyword not in TEXT_TAGS]


def tiff_layout(height: int, width: int, channels: int) -> dict[str, Any]:
    """Tifffile's arguments for grey or RGB, with or without alpha, and with no description of its own."""
    return {
        "shape": (height, width, channels) if channels > 1 else (height, width),
        "photometric": "rgb" if channels > 2 else "minisblack",
        "extrasamples": ["unassalpha"] if channels in (2, 4) else None,
        "software": False,
        "metadata": None,
    }


def _with_fields(image: pyvips.Image, metadata: Metadata) -> pyvips.Image:
    """The image with the profile, the resolution and the EXIF of its source, which is upright by now."""
    image = image.copy(**dict(zip(("xres", "yres"), metadata.resolution or (), strict=False)))
    for name, (kind, value) in metadata.fields.items():
        image.set_type(kind, name, value)
    # Setting the EXIF block has made a field of each of its tags, and libvips writes those that remain.
    for name in image.get_fields():
        if name == "jpeg-thumbnail-data" or (name.startswith("exif-") and name not in metadata.fields):
            image.remove(name)
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)
    return image


def _with_texts_as_exif(image: pyvips.Image, texts: dict[str, str]) -> tuple[pyvips.Image, list[str]]:
    """Give an image that has no EXIF the texts that EXIF has tags for, and name the others."""
    fitting = [] if image.get_typeof("exif-data") else [keyword for keyword in texts if keyword in TEXT_TAGS]
    if fitting:
        exif = Image.Exif()  # libvips's own fields would reduce the texts to ASCII
        exif.update({TEXT_TAGS[keyword]: texts[keyword].encode() for keyword in fitting})
        image.set_type(pyvips.GValue.blob_type, "exif-data", exif.tobytes())
    return image, [f"the text {keyword!r}" for keyword in texts if keyword not in fitting]


def _iptc_left_out(metadata: Metadata) -> list[str]:
    return ["the IPTC other than the credits"] if metadata.iptc else []


def _save(image: pyvips.Image, stream: BinaryIO, gap: int, suffix: str, **options: Any) -> None:
    """Have libvips write the file after a gap of this many bytes, which `_insert` then uses."""
    stream.seek(gap)
    image.write_to_target(pyvips.Target.new_to_descriptor(stream.fileno()), suffix, **options)


def _insert(data: bytes, head_bytes: int, stream: BinaryIO) -> None:
    """Move the head of the file into the gap before it, and put ``data`` after that head."""
    stream.seek(len(data))
    head = stream.read(head_bytes)
    stream.seek(0)
    stream.write(head + data)


def _jpeg_head_bytes(stream: BinaryIO, start: int) -> int:
    """The length of the start marker and the application segments, which must come first."""
    end = stream.seek(start + 2)
    while 0xE0 <= (segment := stream.read(4))[1] <= 0xEF:
        end = stream.seek(end + 2 + int.from_bytes(segment[2:]))
    return end - start


_JPEG = Format("JPEG", 65_500, (1, 3), False, 0, _write_jpeg)
_TIFF = Format("TIFF", 10_000_000, (1, 2, 3, 4), True, 0, _write_tiff)
FORMATS = {
    ".png": Format("PNG", 1_000_000, (1, 2, 3, 4), True, 0, _write_png),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format("WebP", 16_383, (3, 4), False, 64, _write_webp),
    ".tif": _TIFF,
    ".tiff": _TIFF,
}
