"""The chunks of a PNG file that libvips does not carry: text, colour spaces and animation."""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SIGNATURE_BYTES = 8
HEAD_BYTES = 33  # the signature and the IHDR chunk, after which any other chunk may stand
TEXT = (b"tEXt", b"zTXt", b"iTXt")
COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
XMP_KEYWORD = "XML:com.adobe.xmp"
MAX_TEXT_BYTES = 64_000_000

_SRGB_GAMMA = 45_455
_SRGB_CHROMATICITIES = (31_270, 32_900, 64_000, 33_000, 30_000, 60_000, 15_000, 6_000)
_SRGB_CODE_POINTS = b"\x01\x0d"  # the primaries of BT.709, and sRGB's transfer function
_TOLERANCE = 1_000  # of 100,000


class Chunk(NamedTuple):
    kind: bytes
    data: bytes

    def encode(self) -> bytes:
        return len(self.data).to_bytes(4) + self.kind + self.data + zlib.crc32(self.kind + self.data).to_bytes(4)


def read_chunks(path: Path, kinds: tuple[bytes, ...]) -> Iterator[Chunk]:
    """The chunks of these kinds, wherever they stand. The pixels are skipped, not read."""
    with path.open("rb") as file:
        file.seek(SIGNATURE_BYTES)
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            length, kind = int.from_bytes(head[:4]), head[4:]
            if kind in kinds:
                yield Chunk(kind, file.read(length))
                length = 0
            file.seek(length + 4, os.SEEK_CUR)  # past the checksum


def text_of(chunk: Chunk) -> tuple[str, str]:
    """The keyword and the text of a text chunk. Raises a ValueError if it is damaged or too long."""
    keyword, rest = chunk.data.split(b"\0", 1)
    if chunk.kind == b"iTXt":
        _language, _translated_keyword, text = rest[2:].split(b"\0", 2)
        return keyword.decode("latin-1"), (_inflate(text) if rest[0] else text).decode()
    return keyword.decode("latin-1"), (_inflate(rest[1:]) if chunk.kind == b"zTXt" else rest).decode("latin-1")


def text_chunk(keyword: str, text: str) -> Chunk:
    no_compression_or_language = b"\0\0\0\0"
    return Chunk(b"iTXt", keyword.encode("latin-1") + b"\0" + no_compression_or_language + text.encode())


def means_srgb(chunks: list[Chunk], has_profile: bool) -> bool:
    """Whether the colours stay the same without these colour chunks."""
    data = dict(chunks)
    if has_profile or b"cICP" in data or b"sRGB" in data:  # each of these overrides gAMA and cHRM
        is_high_dynamic_range = data.get(b"cICP", b"")[1:2] in (b"\x10", b"\x12")
        return (
            not is_high_dynamic_range
            if has_profile
            else data.get(b"cICP", _SRGB_CODE_POINTS).startswith(_SRGB_CODE_POINTS)
        )
    for kind, usual in ((b"gAMA", (_SRGB_GAMMA,)), (b"cHRM", _SRGB_CHROMATICITIES)):
        if len(data.get(kind, b"")) == 4 * len(usual):
            values = struct.unpack(f">{len(usual)}I", data[kind])
            if any(abs(value - each) > _TOLERANCE for value, each in zip(values, usual, strict=True)):
                return False
    return True


def _inflate(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        text = stream.decompress(data, MAX_TEXT_BYTES)
    except zlib.error as error:
        raise ValueError(error) from None
    if not stream.eof:
        raise ValueError("the text is cut short or too long")
    return text
