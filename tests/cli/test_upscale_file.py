"""One file: what survives, and what is refused."""

import struct
import zlib

import numpy as np
import pytest
import pyvips
import torch
from PIL import Image, ImageCms
from skimage import data as samples

import attnlayers as al
from attnlayers.analysis.metrics import psnr
from attnlayers.imaging.bicubic import enlarge, reduce
from attnlayers.imaging.pixels import from_float, to_float

from ..helpers import noise, read, run, small, write


def assert_refused(result, message, folder, *remaining):
    assert result.code == 1
    assert message in result.err.splitlines()[-1]
    assert sorted(path.name for path in folder.iterdir()) == sorted(remaining)


def test_the_default_model_is_sharper_than_bicubic(tmp_path):
    truth = to_float(samples.astronaut()[:256, 128:384])
    source = write(tmp_path / "照片 é [1].png", from_float(reduce(truth, 4), np.dtype("u1")))
    result = run("upscale", source, "-o", tmp_path / "new [folder]/out[Q=1].png", "--compare")
    assert result.err.startswith("mlaan-x4-real on ")
    ours = read(tmp_path / "new [folder]/out[Q=1].png")
    bicubic = enlarge(to_float(read(source)), 4)
    assert psnr(to_float(ours), truth, 4) > psnr(bicubic, truth, 4) + 1
    both = read(tmp_path / "new [folder]/out[Q=1].png.compare.png")
    assert (both[:, -256:] == ours).all()
    assert psnr(to_float(both[:, :256]), bicubic, 4) > 50


def test_every_sample_keeps_its_size_depth_channels_and_orientation(data, upscale, tmp_path):
    assert upscale(data / "formats/pngsuite", tmp_path).code == 0
    for source in (data / "formats/pngsuite").glob("*.png"):
        before, after = read(source), read(tmp_path / source.name)
        assert (after.shape, after.dtype) == ((2 * before.shape[0], 2 * before.shape[1], before.shape[2]), before.dtype)
        expected = enlarge(to_float(before), 2).clamp(0, 1)
        compared = slice(-1, None) if before.shape[2] in (2, 4) else slice(None)  # hidden colours are replaced
        assert (to_float(after) - expected)[compared].abs().mean() < 0.02
    (tmp_path / "turned").mkdir()
    for source in (data / "formats/exif-orientation").glob("*.jpg"):
        photo = Image.open(source)
        photo.reduce(4).save(tmp_path / "turned" / source.name, exif=photo.info["exif"], quality=95)
    assert upscale(tmp_path / "turned", tmp_path, "--width", 300, "--format", "jpg").code == 0
    upright = read(tmp_path / "Landscape_1.jpg").astype(int)
    for number in range(9):
        assert np.abs(read(tmp_path / f"Landscape_{number}.jpg") - upright).mean() < 3
        assert Image.open(tmp_path / f"Landscape_{number}.jpg").getexif().get(0x0112, 1) == 1


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_dark_16_bit_image_stays_dark_and_deep(upscale, tmp_path, channels, suffix):
    source = write(tmp_path / f"in{suffix}", np.full((9, 9, channels), 200, np.uint16))
    assert upscale(source, tmp_path / f"out{suffix}").code == 0
    result = read(tmp_path / f"out{suffix}")
    assert (result.dtype, result.shape) == (np.uint16, (18, 18, channels))
    assert np.abs(result.astype(int) - 200).max() < 60


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
def test_the_profile_and_exif_survive_and_orientation_is_applied_once(upscale, tmp_path, suffix):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker"})
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><d tiff:Orientation="6"/></x:xmpmeta>'
    Image.fromarray(noise(8, 12)).save(tmp_path / "in.jpg", icc_profile=profile, exif=exif, xmp=xmp)
    result = upscale(tmp_path / "in.jpg", tmp_path / f"out{suffix}")
    image = Image.open(tmp_path / f"out{suffix}")
    assert (image.size, image.info["icc_profile"], image.getexif().get(0x0112, 1)) == ((16, 24), profile, 1)
    assert (image.getexif()[0x010F], "the EXIF other than" in result.err) == ("Maker", suffix == ".tif")
    assert b'Orientation="6"' not in (tmp_path / f"out{suffix}").read_bytes()


def test_cmyk_goes_through_its_profile(upscale, tmp_path):
    colour = pyvips.Image.new_from_array(np.full((16, 16, 3), (170, 90, 70), np.uint8), interpretation="srgb")
    colour.icc_transform("cmyk", input_profile="srgb").write_to_file(tmp_path / "in.tif")
    assert upscale(tmp_path / "in.tif", tmp_path / "out.png").code == 0
    assert np.abs(read(tmp_path / "out.png")[8, 8].astype(int) - (170, 90, 70)).max() <= 4
    assert Image.open(tmp_path / "out.png").info["icc_profile"][16:20] == b"RGB "


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (["--scale", 2.5], (33, 25)),
        (["--scale", 1.5], (20, 15)),
        (["--width", 3000], (3000, 2308)),
        (["--width", 1], (1, 1)),
    ],
)
def test_other_sizes_are_exact_and_have_no_dark_edge(upscale, tmp_path, options, size):
    assert (
        upscale(write(tmp_path / "in.png", np.full((10, 13, 3), 200, np.uint8)), tmp_path / "out.png", *options).code
        == 0
    )
    result = read(tmp_path / "out.png")
    assert (result.shape[1::-1], result.min(), result.max()) == (size, 200, 200)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
@pytest.mark.parametrize("kept", [0, 0.6, 0.97])
def test_a_truncated_file_is_an_error(upscale, tmp_path, suffix, kept):
    source = write(tmp_path / f"in{suffix}", noise(64, 64))
    source.write_bytes(source.read_bytes()[: int(kept * source.stat().st_size)])
    assert_refused(upscale(source, tmp_path / "out.png"), f"in{suffix}: cannot read", tmp_path, source.name)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".gif"])
def test_frames_are_never_dropped(upscale, tmp_path, suffix):
    first, *others = (Image.fromarray(noise(8, 8, seed=seed)) for seed in range(3))
    first.save(tmp_path / f"in{suffix}", save_all=True, append_images=others)
    assert_refused(upscale(tmp_path / f"in{suffix}", tmp_path / "out.png"), "has 3 frames", tmp_path, f"in{suffix}")


@pytest.mark.parametrize(
    ("image", "output", "message"),
    [
        (noise(4, 4, 4), "out.jpg", "JPEG cannot hold transparency"),
        (noise(4, 4, 3, np.uint16), "out.webp", "WebP cannot hold 16 bits"),
        (noise(4, 4, 1), "out.webp", "WebP cannot hold a grey image"),
        (noise(1, 9000), "out.webp", "WebP cannot hold 18000x2 pixels"),
        (noise(4, 4), "out.bmp", "must end in one of"),
    ],
)
def test_a_format_that_cannot_hold_the_image_is_refused_before_computing(
    upscale, tmp_path, image, output, message, monkeypatch
):
    monkeypatch.delattr("attnlayers.imaging.upscaling.runner.Upscaler.run")
    assert_refused(upscale(write(tmp_path / "in.png", image), tmp_path / output), message, tmp_path, "in.png")


def test_the_pixel_limit_is_checked_from_the_header(upscale, tmp_path):
    png = bytearray(write(tmp_path / "in.png", noise(4, 4)).read_bytes())
    png[16:24] = struct.pack(">II", 40_000, 40_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "in.png").write_bytes(png)
    assert_refused(upscale(tmp_path / "in.png", tmp_path / "out.png"), "limit of 1,000,000,000", tmp_path, "in.png")


def test_an_existing_output_needs_overwrite_and_an_input_is_never_overwritten(upscale, tmp_path):
    source, output = write(tmp_path / "in.png", noise(4, 4)), write(tmp_path / "out.png", noise(1, 1))
    assert_refused(upscale(source, output), "--overwrite", tmp_path, "in.png", "out.png")
    assert_refused(upscale(source, source, "--overwrite"), "never overwritten", tmp_path, "in.png", "out.png")
    assert upscale(source, output, "--overwrite").code == 0
    assert (read(source).shape, read(output).shape) == ((4, 4, 3), (8, 8, 3))


def test_a_result_that_is_not_finite_is_never_saved(tmp_path):
    model = small("mlaan-x2")
    torch.nn.init.constant_(model.tail.weight, 3e38)
    al.save_pretrained(model, tmp_path / "model")
    result = run(
        "upscale", write(tmp_path / "in.png", noise(4, 4)), "-o", tmp_path / "out.png", "--model", tmp_path / "model"
    )
    assert_refused(result, "not finite", tmp_path, "in.png", "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memory", "3"], "such as 3GB"),
        (["--memory", "20MB"], "not enough memory"),
        (["--scale", "nan"], "scale must be"),
        (["--scale", 2, "--width", 9], "not both"),
        (["--tile", 0], "tile must be"),
        (["--format", "jpg"], "contradicts"),
        (["--model", "mlaan-4x"], "did you mean 'mlaan-x4'"),
        (["--precision", "fp8"], "'fp8' is not one of"),
        (["--modle", "x"], "--model"),
    ],
)
def test_bad_options_get_one_line(upscale, tmp_path, options, message):
    result = upscale(write(tmp_path / "in.png", noise(4, 4)), tmp_path / "out.png", *options)
    *before, last = result.err.splitlines()
    assert (result.code != 0, last.startswith("error: "), message in last) == (True, True, True)
    assert all(" on cpu in " in line for line in before)
    assert not (tmp_path / "out.png").exists()


def test_python_has_the_commands_call_from_file_to_file(tmp_path):
    source, model = write(tmp_path / "a.png", noise(20, 30, 4, np.uint16)), al.from_pretrained("mlaan-x2")
    assert run("upscale", source, "-o", tmp_path / "command.png", "--model=mlaan-x2", "--width=45").code == 0
    result = al.upscale_file(model, str(source), tmp_path / "python.png", width=45)
    assert result.read_bytes() == (tmp_path / "command.png").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        al.upscale_file(model, source, result)
    with pytest.raises(ValueError, match="never overwritten"):
        al.upscale_file(model, source, source, overwrite=True)
    assert read(al.upscale_file(model, source, result, overwrite=True)).shape == (40, 60, 4)
