"""What an image file holds besides its pixels, in one form for all formats."""

import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

import pyvips
from PIL import GifImagePlugin, Image, JpegImagePlugin

from . import png, reading, xmp

# The tags of TIFF and EXIF that hold text, by PNG's keyword for each where it has one.
TEXT_TAGS = {
    "Description": 270,
    "Make": 271,
    "Model": 272,
    "Software": 305,
    "Modification Time": 306,
    "Author": 315,
    "Copyright": 33432,
}
IPTC_TAG, XMP_TAG = 33723, 700
_EXIF_TAG, _GPS_TAG = 34665, 34853
_IPTC_RESOURCE = 0x0404
_IPTC_TEXTS = {5: "Title", 80: "Author", 116: "Copyright", 120: "Description"}
_IPTC_PLACES = {26, 27, 90, 92, 95, 100, 101}  # the codes and names of a place, its city, state and country
_EXIF_LOCATION = re.compile(r"exif-ifd3-.*")
_EXIF_MAKER_NOTE = "exif-ifd2-MakerNote"
_AVIF_HEAD_BYTES = 65_536


@dataclass
class Metadata:
    """``left_out`` names what the file has and this does not, for a notice."""

    fields: dict[str, tuple[int, object]] = field(default_factory=dict)  # libvips's profile and EXIF, with their types
    resolution: tuple[float, float] | None = None  # pixels a millimetre
    colour_chunks: list[png.Chunk] = field(default_factory=list)
    text_chunks: list[png.Chunk] = field(default_factory=list)  # a PNG's own, which `texts` also lists
    texts: dict[str, str] = field(default_factory=dict)  # outside EXIF, by PNG's keywords
    xmp: bytes | None = None
    iptc: bytes | None = None
    had_location: bool = False
    left_out: list[str] = field(default_factory=list)

    def get(self, name: str) -> bytes | None:
        value = self.fields.get(name, (0, None))[1]
        return value if isinstance(value, bytes) else None

    def colours_only(self) -> "Metadata":
        profile = {name: value for name, value in self.fields.items() if name == "icc-profile-data"}
        return Metadata(profile, colour_chunks=self.colour_chunks)

    def exif_texts(self) -> dict[str, str]:
        exif = Image.Exif()
        exif.load(self.get("exif-data") or b"")
        found = {keyword: exif.get(tag) for keyword, tag in TEXT_TAGS.items()}
        return {keyword: _text(value.encode("latin-1")) for keyword, value in found.items() if isinstance(value, str)}


def read_metadata(path: Path, header: reading.Header, keep_location: bool) -> Metadata:
    metadata, image = Metadata(), header.fields
    if header.other_channels:
        metadata.left_out.append(f"{header.other_channels} extra channels that are not declared as alpha")
    if image is not None:
        _read_fields(metadata, image, keep_location)
    readers = {"png": _read_png, "jpeg": _read_jpeg, "tiff": _read_tiff, "gif": _read_gif, "heif": _read_avif}
    if header.kind in readers:
        with reading.explained(path, "read the metadata of"):
            readers[header.kind](metadata, path, keep_location)
    if metadata.xmp:
        metadata.xmp, had_location, left_out = xmp.edit(metadata.xmp, keep_location)
        metadata.had_location |= had_location
        metadata.left_out += left_out
    return metadata


def _read_fields(metadata: Metadata, image: pyvips.Image, keep_location: bool) -> None:
    names = [name for name in image.get_fields() if re.fullmatch("icc-profile-data|exif-.*|resolution-unit", name)]
    location = [name for name in names if _EXIF_LOCATION.fullmatch(name)]
    metadata.had_location = any(not name.endswith("GPSVersionID") for name in location)
    if metadata.had_location and not keep_location:  # some cameras repeat the place in their own notes
        names = [name for name in names if name not in (*location, _EXIF_MAKER_NOTE)]
    metadata.fields = {name: (image.get_typeof(name), image.get(name)) for name in names}
    is_turned = reading.field(image, "orientation", 1) > 4
    metadata.resolution = (image.yres, image.xres) if is_turned else (image.xres, image.yres)
    metadata.xmp = reading.field(image, "xmp-data")


def _read_png(metadata: Metadata, path: Path, keep_location: bool) -> None:
    metadata.colour_chunks = list(png.read_chunks(path, png.COLOUR))
    for chunk in png.read_chunks(path, png.TEXT):
        try:
            keyword, text = png.text_of(chunk)
        except ValueError:
            metadata.left_out.append("a damaged text chunk")
            continue
        if keyword == png.XMP_KEYWORD:
            metadata.xmp = text.encode("utf-8" if chunk.kind == b"iTXt" else "latin-1")
        elif keyword.startswith("Raw profile type") and not keep_location:
            metadata.left_out.append(f"the text {keyword!r}, which may hold a location")
        elif xmp.LOCATION.search(keyword) and not keep_location:
            metadata.had_location = True
        else:
            metadata.text_chunks.append(chunk)
            metadata.texts[keyword] = text


def _read_jpeg(metadata: Metadata, path: Path, keep_location: bool) -> None:
    with JpegImagePlugin.JpegImageFile(path) as image:
        if comments := [data for name, data in image.applist if name == "COM"]:
            metadata.texts["Comment"] = "\n".join(map(_text, comments))
        _read_iptc(metadata, image.info.get("photoshop", {}).get(_IPTC_RESOURCE, b""), keep_location)


def _read_tiff(metadata: Metadata, path: Path, keep_location: bool) -> None:
    tags = reading.main_page(path).tags
    with path.open("rb") as file:

        def raw(code: int) -> bytes:
            file.seek(tags[code].valueoffset)
            return file.read(tags[code].valuebytecount)

        metadata.texts |= {keyword: _text(raw(code)) for keyword, code in TEXT_TAGS.items() if code in tags}
        if metadata.texts.get("Description", "").startswith(('{"shape":', "ImageJ=", "<?xml")):
            del metadata.texts["Description"]  # scientific readers would take the old size from it
            metadata.left_out.append("the description of the file's own layout")
        metadata.xmp = raw(XMP_TAG) if XMP_TAG in tags else None
        _read_iptc(metadata, raw(IPTC_TAG) if IPTC_TAG in tags else b"", keep_location)
        if _EXIF_TAG in tags or _GPS_TAG in tags:
            metadata.left_out.append("the camera's settings and any GPS position, which are not read from TIFF")


def _read_gif(metadata: Metadata, path: Path, keep_location: bool) -> None:
    with GifImagePlugin.GifImageFile(path) as image:
        if comment := image.info.get("comment"):
            metadata.texts["Comment"] = _text(comment)


def _read_avif(metadata: Metadata, path: Path, keep_location: bool) -> None:
    """AVIF names its colour space by the same code points as PNG's cICP chunk, where 2 means unspecified."""
    with path.open("rb") as file:
        found = re.search(b"colrnclx\0(.)\0(.)", file.read(_AVIF_HEAD_BYTES), re.DOTALL)
    if found and b"\x02" not in found.groups() and not metadata.get("icc-profile-data"):
        rgb_in_full_range = b"\x00\x01"
        metadata.colour_chunks = [png.Chunk(b"cICP", b"".join(found.groups()) + rgb_in_full_range)]


def _read_iptc(metadata: Metadata, block: bytes, keep_location: bool) -> None:
    """Each item of an IPTC block is a marker, its record and data set, a length and a value."""
    kept = b""
    while len(block) >= 5 and block[0] == 0x1C:
        record, data_set, length = struct.unpack(">xBBH", block[:5])
        item, block = block[: 5 + length], block[5 + length :]
        is_place = record == 2 and data_set in _IPTC_PLACES
        metadata.had_location |= is_place
        if keep_location or not is_place:
            kept += item
        if record == 2 and data_set in _IPTC_TEXTS:
            metadata.texts.setdefault(_IPTC_TEXTS[data_set], _text(item[5:]))
    metadata.iptc = kept or None


def _text(data: bytes) -> str:
    """These formats declare no encoding. Today's programs write UTF-8, and older ones Latin-1."""
    try:
        return data.rstrip(b"\0").decode()
    except UnicodeDecodeError:
        return data.rstrip(b"\0").decode("latin-1")
