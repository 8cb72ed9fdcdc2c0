"""What a file holds besides its pixels: it comes through unchanged, or the command says that it did not."""

import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from ..helpers import noise

SUFFIXES = [".png", ".jpg", ".webp", ".tif"]
CREDITS = {"Author": "Zoë 李", "Copyright": "© 2020 Zoë (all)", "Description": "猫"}
TAGS = {"Author": Base.Artist, "Copyright": Base.Copyright, "Description": Base.ImageDescription}


def packet(attributes="", elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="r"><rdf:Description xmlns:dc="d" '
        f"{attributes}><dc:rights>© Zoë</dc:rights>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def iptc(items):
    block = b"".join(
        struct.pack(">BBBH", 0x1C, 2, code, len(text.encode())) + text.encode() for code, text in items.items()
    )
    segment = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + len(block).to_bytes(4) + block
    return b"\xff\xed" + (len(segment) + 2).to_bytes(2) + segment


def save(path, **options):
    Image.fromarray(noise(8, 12)).save(path, **options)
    return path


def png_info(chunks=(), **texts):
    info = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        info.add_text(keyword, text, zip=len(text) > 10)
    for chunk in chunks:
        info.add(*chunk)
    return info


def credits_of(path):
    """Wherever the format keeps them, as another reader finds them."""
    with Image.open(path) as image:
        exif, block = image.getexif(), IptcImagePlugin.getiptcinfo(image) or {}
        found = {keyword: exif[tag].encode("latin-1").decode() for keyword, tag in TAGS.items() if tag in exif}
        found |= {
            key: block[2, code].decode() for key, code in zip(TAGS, (80, 116, 120), strict=True) if (2, code) in block
        }
        return found | {keyword: image.info[keyword] for keyword in TAGS if keyword in image.info}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", ["png text", "exif", "tiff", "iptc"])
def test_credits_come_through_from_any_format_to_any(upscale, tmp_path, kind, suffix):
    exif = Image.Exif()
    exif.update({TAGS[keyword]: text.encode() for keyword, text in CREDITS.items()})
    source = {
        "png text": lambda: save(tmp_path / "in.png", pnginfo=png_info(**CREDITS)),
        "exif": lambda: save(tmp_path / "in.jpg", exif=exif),
        "tiff": lambda: save(tmp_path / "in.tif", exif=exif),
        "iptc": lambda: save(tmp_path / "in.jpg", extra=iptc(dict(zip((80, 116, 120), CREDITS.values(), strict=True)))),
    }[kind]()
    assert upscale(source, tmp_path / f"out{suffix}").code == 0
    assert credits_of(tmp_path / f"out{suffix}") == credits_of(source) == CREDITS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_xmp_and_the_resolution_are_written_where_other_readers_look(upscale, tmp_path, suffix):
    upscale(save(tmp_path / "in.jpg", xmp=packet(), dpi=(300, 300)), tmp_path / f"out{suffix}")
    image = Image.open(tmp_path / f"out{suffix}")
    assert image.info["xmp"] == packet()
    assert float(image.info.get("dpi", [image.getexif().get(Base.XResolution)])[0]) == pytest.approx(300, abs=0.01)


def test_other_text_is_kept_where_it_fits_and_named_where_it_does_not(upscale, tmp_path):
    source = save(tmp_path / "in.png", pnginfo=png_info(parameters="a cat, 猫, by the sea", Comment="é"))
    assert "Left out" not in upscale(source, tmp_path / "out.png").err
    assert Image.open(tmp_path / "out.png").text == Image.open(source).text
    assert "the text 'parameters'" in upscale(source, tmp_path / "out.jpg", "--quiet").err
    upscale(tmp_path / "out.jpg", tmp_path / "back.png")
    assert Image.open(tmp_path / "back.png").text == {"Comment": "é"}


@pytest.mark.parametrize(
    ("chunk", "is_srgb"),
    [
        ((b"gAMA", (100_000).to_bytes(4)), False),
        ((b"gAMA", (45_455).to_bytes(4)), True),
        ((b"cHRM", np.array([31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000], ">u4").tobytes()), False),
        ((b"cICP", bytes([9, 16, 0, 1])), False),
    ],
)
def test_a_pngs_colour_space_is_kept_or_the_format_is_refused(upscale, tmp_path, chunk, is_srgb):
    source = save(tmp_path / "in.png", pnginfo=png_info([chunk]))
    upscale(source, tmp_path / "out.png", "--compare")
    for name in ("out.png", "out.png.compare.png"):
        written = (tmp_path / name).read_bytes()
        assert written.index(b"".join(chunk)) < written.index(b"IDAT")
    assert ("JPEG cannot hold the gamma" in upscale(source, tmp_path / "out.jpg").err) != is_srgb


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_location_is_left_out_unless_asked_for_and_never_in_a_comparison(upscale, tmp_path, suffix):
    exif = Image.Exif()
    exif[Base.Make] = "Phone"
    exif.get_ifd(IFD.GPSInfo).update(
        {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 51.0, 29.0), GPS.GPSMapDatum: "SECRET"}
    )
    xmp = packet('exif:GPSLatitude="SECRET"', "<photoshop:City>SECRET</photoshop:City>")
    source, output = (
        save(tmp_path / "in.jpg", exif=exif, xmp=xmp, extra=iptc({90: "SECRET"})),
        tmp_path / f"out{suffix}",
    )
    assert upscale(source, output).err.count("--keep-location") == 1
    image = Image.open(output)
    assert (b"SECRET" in output.read_bytes(), image.getexif().get_ifd(IFD.GPSInfo)) == (False, {})
    assert (image.getexif()[Base.Make], "© Zoë" in image.info["xmp"].decode()) == ("Phone", True)

    assert "--keep-location" not in upscale(source, output, "--keep-location", "--overwrite", "--compare").err
    image = Image.open(output)
    assert image.info["xmp"] == xmp
    assert suffix == ".tif" or image.getexif().get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 51, 29)
    assert b"SECRET" not in (tmp_path / f"out{suffix}.compare.png").read_bytes()


def test_a_location_in_a_pngs_text_is_left_out_too(upscale, tmp_path):
    source = save(
        tmp_path / "in.png",
        pnginfo=png_info(**{"exif:GPSLatitude": "48/1", "Raw profile type exif": "ff", "Title": "x"}),
    )
    result = upscale(source, tmp_path / "out.png")
    assert (Image.open(tmp_path / "out.png").text, result.err.count("Left out")) == ({"Title": "x"}, 2)


@pytest.mark.parametrize(
    ("tags", "notice"),
    [('GCamera:MotionPhoto="1" GCamera:MicroVideoOffset="9"', "video"), ('hdrgm:Version="1.0"', "gain map")],
)
def test_no_tag_announces_what_is_gone(upscale, tmp_path, tags, notice):
    source = save(tmp_path / "in.jpg", xmp=packet(tags, "<Container:Directory><rdf:Seq/></Container:Directory>"))
    assert notice in upscale(source, tmp_path / "out.jpg").err
    assert Image.open(tmp_path / "out.jpg").info["xmp"] == packet().replace(b'"d" >', b'"d">')


def test_a_tiffs_description_of_its_own_shape_is_not_carried_to_another_shape(upscale, tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", noise(8, 12))
    assert "own layout" in upscale(tmp_path / "in.tif", tmp_path / "out.tif").err
    assert tifffile.TiffFile(tmp_path / "out.tif").pages.first.description == ""
