"""Image files as programs and cameras really write them: their pixels."""

import json

import numpy as np
import pytest
import pyvips
import tifffile
from PIL import Image, ImageOps
from skimage import data as samples

from attnlayers.imaging.files import FORMATS
from attnlayers.imaging.reading import read_header, read_pixels

from ..helpers import noise, read, run, write

FACE = samples.astronaut()[60:124, 180:260]


def assert_enlarged(path, original, levels=6):
    assert np.abs(read(path)[::2, ::2].astype(int) - original).mean() < levels


def test_every_command_reads_every_format(upscale, tmp_path):
    suffixes = [suffix for each in FORMATS.values() for suffix in each if suffix != ".npy"]
    (tmp_path / "in").mkdir()
    for suffix in suffixes:
        Image.fromarray(FACE).save(tmp_path / f"in/{suffix[1:]}{suffix.upper()}")
    assert upscale(tmp_path / "in", tmp_path / "out").code == 0
    for suffix in suffixes:
        assert_enlarged(tmp_path / f"out/{suffix[1:]}.png", FACE, 8)
    assert len(json.loads(run("eval", "bicubic", tmp_path / "in", "--json").out)["sets"][0]["images"]) == len(suffixes)


@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_a_16_bit_ppm_keeps_its_depth(tmp_path, magic, channels):
    deep = noise(5, 7, channels, np.uint16)
    (tmp_path / "a.ppm").write_bytes(magic + b"\n7 5\n65535\n" + deep.astype(">u2").tobytes())
    assert np.array_equal(read_pixels(tmp_path / "a.ppm"), deep)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(3, 5)).save(tmp_path / "a.png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert np.array_equal(read_pixels(tmp_path / "a.png"), expected)
    assert read_header(tmp_path / "a.png")[:3] == expected.shape


@pytest.mark.parametrize(
    ("uses", "channels"), [(["unspecified"], 3), (["unassalpha"], 4), (["unspecified", "unassalpha"], 4)]
)
def test_only_a_declared_alpha_is_transparency(upscale, tmp_path, uses, channels):
    extras = [np.full((64, 80, 1), 200 if use == "unassalpha" else 0, np.uint8) for use in uses]
    tifffile.imwrite(
        tmp_path / "in.tif", np.dstack([FACE, *extras]), photometric="rgb", extrasamples=uses, metadata=None
    )
    result = upscale(tmp_path / "in.tif", tmp_path / "out.png")
    assert_enlarged(tmp_path / "out.png", np.dstack([FACE, extras[-1]])[..., :channels])
    assert ("not declared as alpha" in result.err) == ("unspecified" in uses)


def test_a_tga_has_alpha_if_its_header_says_so(tmp_path):
    Image.fromarray(noise(4, 4, 4)).save(file := tmp_path / "a.tga")
    assert np.array_equal(read_pixels(file), noise(4, 4, 4))
    file.write_bytes(file.read_bytes()[:17] + b"\0" + file.read_bytes()[18:])
    assert np.array_equal(read_pixels(file), noise(4, 4, 4)[..., :3])


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
def test_an_option_keeps_the_colour_under_an_alpha_of_0(upscale, tmp_path, suffix):
    texture = np.dstack([FACE, np.arange(80, dtype=np.uint8) // 60 * np.full((64, 1), 255, np.uint8)])
    upscale(write(tmp_path / "in.png", texture), tmp_path / f"out{suffix}", "--keep-hidden-colour")
    assert_enlarged(tmp_path / f"out{suffix}", texture)


def test_an_opaque_alpha_does_not_stand_in_the_way_of_jpeg(upscale, tmp_path):
    upscale(write(tmp_path / "in.png", np.dstack([FACE, np.full((64, 80), 255, np.uint8)])), tmp_path / "out.jpg")
    assert_enlarged(tmp_path / "out.jpg", FACE)


@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_a_scans_thumbnail_is_no_second_page(upscale, tmp_path, thumbnail_first):
    with tifffile.TiffWriter(tmp_path / "in.tif") as file:
        for is_thumbnail in (thumbnail_first, not thumbnail_first):
            file.write(FACE[::4, ::4] if is_thumbnail else FACE, subfiletype=int(is_thumbnail), metadata=None)
    assert upscale(tmp_path / "in.tif", tmp_path / "out.png").code == 0
    assert_enlarged(tmp_path / "out.png", FACE)


@pytest.mark.parametrize("coding", ["lab", "labq"])
def test_lab_becomes_srgb(upscale, tmp_path, coding):
    lab = pyvips.Image.new_from_array(FACE, interpretation="srgb").icc_import(input_profile="srgb")
    lab.colourspace(coding).tiffsave(tmp_path / "in.tif", keep="none")
    assert upscale(tmp_path / "in.tif", tmp_path / "out.png").code == 0
    assert_enlarged(tmp_path / "out.png", FACE)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("is_flawed", "is_cut"), [(True, False), (False, True), (True, True)])
def test_a_damaged_jpeg_is_refused_and_a_harmless_flaw_is_not(upscale, tmp_path, is_flawed, is_cut, progressive):
    data = write(tmp_path / "in.jpg", FACE, Q=95, interlace=progressive).read_bytes()
    data = data.replace(b"\xff\xdb", b"junk\xff\xdb", 1) if is_flawed else data
    (tmp_path / "in.jpg").write_bytes(data[: len(data) * 2 // 3] + b"\xff\xd9" if is_cut else data)
    result = upscale(tmp_path / "in.jpg", tmp_path / "out.png")
    assert (result.code, "cannot read" in result.err, (tmp_path / "out.png").exists()) == (is_cut, is_cut, not is_cut)


@pytest.mark.parametrize("suffix", [".bmp", ".ppm", ".tga", ".gif", ".avif"])
def test_a_truncated_file_of_the_rarer_formats_is_an_error(upscale, tmp_path, suffix):
    Image.fromarray(FACE).save(source := tmp_path / f"in{suffix}")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    result = upscale(source, tmp_path / "out.png")
    assert (result.code, f"in{suffix}: cannot read" in result.err) == (1, True)


def test_heic_gets_one_line_that_says_what_to_do(upscale, tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    result = upscale(tmp_path / "IMG_1.HEIC", tmp_path / "out.png")
    assert (result.code, result.err.count("\n"), "export it as JPEG" in result.err) == (1, 1, True)
