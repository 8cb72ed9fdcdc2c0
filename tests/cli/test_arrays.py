"""Any bands and floats, in eval and upscale."""

import json

import numpy as np
import pytest
import tifffile
import torch

import attnlayers as al
from attnlayers.imaging.bands import read_bands
from attnlayers.imaging.bicubic import enlarge, reduce

from ..helpers import noise, read, run, small, write

BANDS = np.random.default_rng(0).uniform(-500, 6000, (24, 28, 6)).astype(np.float32)
WAYS = {
    "last.npy": np.save,
    "first.npy": lambda path, x: np.save(path, x.transpose(2, 0, 1)),
    "big-endian.npy": lambda path, x: np.save(path, np.asfortranarray(x.astype(x.dtype.newbyteorder(">")))),
    "interleaved.tif": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="contig"),
    "planar.tiff": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate", compression="zlib", metadata=None
    ),
    "without-options.tif": tifffile.imwrite,
    "pages.tif": lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), metadata=None),
    "imagej.tif": lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), imagej=True),
}


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    torch.manual_seed(0)
    al.save_pretrained(small("mlaan-x2", in_chans=6, depth=1), folder := tmp_path_factory.mktemp("six"))
    return folder


def load(path):
    return np.load(path) if path.suffix == ".npy" else tifffile.imread(path)


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_however_bands_are_saved_they_are_read_scored_and_enlarged_alike(six, tmp_path, dtype):
    bands = BANDS if dtype == "float32" else BANDS.clip(0).astype(dtype)
    (tmp_path / "in").mkdir()
    for name, save in WAYS.items():
        save(tmp_path / "in" / name, bands)
    result = run("upscale", tmp_path / "in", "-o", tmp_path / "out", "--model", six, "--range", 4000)
    assert (result.code, "imagej.tif: the OME or ImageJ metadata" in result.err) == (0, True), result.err
    expected = 4000 * al.from_pretrained(six)(torch.tensor(bands / 4000).float().permute(2, 0, 1)[None])[0].detach()
    expected = expected.permute(1, 2, 0).numpy().clip(-np.inf if dtype == "float32" else 0)
    for name in WAYS:
        enlarged, is_last = load(tmp_path / "out" / name), load(tmp_path / "in" / name).shape[-1] == 6
        assert enlarged.dtype == dtype
        assert np.abs((enlarged if is_last else enlarged.transpose(1, 2, 0)) - expected).max() < 0.51
    assert len(set(al.evaluate(al.from_pretrained(six), tmp_path / "in", range=4000).images.values())) == 1


def test_every_band_is_scored_and_floats_are_not_rounded(tmp_path):
    np.save(tmp_path / "a.npy", BANDS)
    truth = torch.tensor(BANDS).double().permute(2, 0, 1) / 4000
    error = (enlarge(reduce(truth, 2), 2) - truth)[:, 2:-2, 2:-2]
    result = json.loads(run("eval", "bicubic", tmp_path, "--scale", 2, "--range", 4000, "--json").out)
    assert result["psnr"] == pytest.approx(-10 * error.square().mean().log10().item())


def test_12_bit_data_is_scored_at_its_own_depth_and_enlarged_by_its_range(near_bicubic, tmp_path):
    scan = write(tmp_path / "set/a.png", 2000 + noise(32, 32, 1, np.uint16) % 16)
    plain, ranged = (al.evaluate("bicubic", scan.parent, scale=2, range=each).psnr for each in (None, 4095))
    assert plain - ranged == pytest.approx(20 * np.log10(65535 / 4095))
    model = al.from_pretrained(near_bicubic)
    enlarged = read(al.upscale_file(model, scan, tmp_path / "b.png", range=4095))
    assert np.abs(enlarged - 4095 * al.upscale(model, read(scan) / 4095)).max() < 0.51
    assert np.array_equal(enlarged, al.upscale(model, read(scan), range=4095))


@pytest.mark.parametrize(("bands", "photometric"), [(4, "rgb"), (3, "minisblack")])
def test_a_model_gets_every_band_that_it_has_a_channel_for(tmp_path, bands, photometric):
    image = noise(8, 9, bands, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", image, photometric=photometric, planarconfig="contig")
    assert np.array_equal(read_bands(tmp_path / "a.tif", bands), image)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (BANDS, [], "in.npy: has float32 samples from"),
        (BANDS.astype(np.int16) * 0, [], "give the value that stands for 1 as --range"),
        (BANDS * np.nan, ["--range", 1], "in.npy: holds NaN"),
        (BANDS[..., :4], ["--range", 1], "in.npy: has 4 bands, and the model takes 6"),
        (BANDS[None], [], "its shape is (1, 24, 28, 6)"),
        (BANDS > 0, [], "of type bool"),
        (np.array([[{}]]), [], "in.npy: cannot read"),
        (b"not an array", [], "in.npy: cannot read"),
        (BANDS, ["--range", 0], "above 0"),
        (BANDS, ["--range", 1, "--scale", 3], "own scale of 2"),
        (BANDS, ["--range", 1, "--compare"], "only pictures"),
        (BANDS, ["--range", 1, "-o", "out.png"], "write a .tif or .npy file"),
    ],
)
def test_mistakes_get_one_line_and_no_file(six, tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.npy").write_bytes(content) if isinstance(content, bytes) else np.save("in.npy", content)
    result = run("upscale", "in.npy", "-o", "out.npy", "--model", six, "--quiet", *options)
    assert (result.code, result.err.count("\n"), message in result.err) == (1, 1, True), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_truncated_array_is_named(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS[..., 0], compression=compression)
    path.write_bytes(path.read_bytes()[:-200])
    assert "a.tif: cannot read this image" in run("eval", "bicubic", tmp_path, "--range", 1).err
