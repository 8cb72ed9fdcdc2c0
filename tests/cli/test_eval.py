import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from torch import nn

import attnlayers as al
from attnlayers.pretrained.catalogue import CATALOGUE

from ..helpers import noise, run, write


def scores(*arguments):
    result = run("eval", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_bicubic_on_set5(data):
    """The papers' 28.42 comes from resizing Y alone (see test_bicubic.py); RGB, like a network, gives 28.43."""
    result = scores("bicubic", data / "bench/Set5/HR", "--scale", 4)
    assert (round(result["psnr"], 2), round(result["ssim"], 3)) == (28.43, 0.811)


@pytest.mark.parametrize(("scale", "expected"), [(2, 37.678), (3, 34.058), (4, 31.883)])
def test_the_official_carn_m_scores_as_in_its_authors_code(data, scale, expected):
    result = scores(data / "weights/carn_m.pth", data / "bench/Set5", "--scale", scale)
    assert result["psnr"] == pytest.approx(expected, abs=0.001)


def test_the_bundled_weights_score_what_the_catalogue_says(data):
    set5, set14 = scores("mlaan-x4", data / "bench/Set5", data / "bench/Set14")["sets"]
    assert set5["psnr"] >= 31.5
    assert {"Set5": set5["psnr"], "Set14": set14["psnr"]} == pytest.approx(CATALOGUE["mlaan-x4"].measured, abs=0.006)
    assert (len(set5["images"]), len(set14["images"]), set14["inputs"]) == (5, 14, "supplied")


@pytest.mark.parametrize("name", ["mlaan-x2", "mlaan-x3", "mlaan-x2-real", "mlaan-x4-real"])
def test_the_other_bundled_weights_score_on_set5_what_the_catalogue_says(data, name):
    assert scores(name, data / "bench/Set5")["psnr"] == pytest.approx(CATALOGUE[name].measured["Set5"], abs=0.006)


def test_a_name_that_the_terminal_cannot_show_does_not_stop_the_scores(tmp_path):
    write(tmp_path / "照片.png", noise(40, 40))
    command, environment = (
        [sys.executable, "-m", "attnlayers", "eval", "bicubic", tmp_path],
        os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert (rb"\u7167" in printed, b"Protocol" in printed) == (True, True)


def test_the_table_has_each_image_the_mean_the_published_figure_and_the_protocol(data):
    rows = [line.split() for line in run("eval", "bicubic", data / "bench/Set5").out.splitlines()]
    assert [row[0] for row in rows[2:4]] == ["baby.png", "bird.png"]
    assert (rows[-3][0], rows[-2], rows[-1][0]) == ("mean", ["published", "28.42"], "Protocol:")


def test_a_plain_folder_of_mixed_files(tmp_path):
    write(tmp_path / "a.PNG", noise(41, 43))
    write(tmp_path / "deep/b [1].tif", noise(40, 40, 1, np.uint16))
    write(tmp_path / "flat.png", np.full((40, 40, 4), 90, np.uint8))
    (tmp_path / "._a.PNG").write_text("macOS")
    (tmp_path / "notes.txt").write_text("notes")
    images = scores("bicubic", tmp_path)["sets"][0]["images"]
    assert [image["name"] for image in images] == ["a.PNG", "deep/b [1].tif", "flat.png"]
    assert images[2]["psnr"] is None


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, [], "no images in this folder"),
        ({"a.png": 12}, [], "a.png: too small"),
        ({"a.png": 40}, ["--scale", 2], "enlarges by 4, not by 2"),
        ({"a.png": 40}, ["--device", "gpu"], "cannot use the device 'gpu'"),
        ({"HR/a.png": 40, "LR_bicubic/X4/bx4.png": 10}, [], "a.png: has no input"),
        ({"GTmod12/a.png": 48, "LRbicx4/a.png": 24}, [], "a.png: is 24x24, not 12x12"),
    ],
)
def test_mistakes_get_one_line(tmp_path, files, options, message):
    for name, side in files.items():
        write(tmp_path / name, noise(side, side))
    result = run("eval", "mlaan-x4", tmp_path, *options)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_models_lists_the_catalogue():
    lines = run("models").out.splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == list(CATALOGUE)
    assert all(word in lines[-2] for word in ("0.41M", "31.88", "bicubic", "MIT"))
    listed = json.loads(run("models", "--json").out)["models"]
    assert ([each["name"] for each in listed], listed[-1]["measured"]["Set5"]) == (list(CATALOGUE), 31.88)
    untried = [name for name in CATALOGUE if name.startswith(("hat", "swinir", "atd"))]
    assert [line.split()[0] for line in lines[1:-1] if "(untried)" in line] == untried
    assert [each["name"] for each in listed if not each["downloaded_by_us"]] == untried
    assert "Philip Hofmann" in lines[1 + list(CATALOGUE).index("atd-x4-real")]


def test_one_grey_channel_is_scored_as_it_is_and_colour_on_luma(tmp_path):
    clean, network = torch.full((1, 32, 32), 100, dtype=torch.uint8), lambda channels: nn.Conv2d(channels, channels, 1)
    plain, on_luma = 20 * math.log10(255 / 10), 20 * math.log10(255 / 10 * 255 / 219)
    assert al.psnr(clean + 10, clean) == pytest.approx(plain)
    for channels in (1, 3):
        for folder, level in (("HR", 100), ("LR", 110)):
            write(tmp_path / f"{channels}/{folder}/a.png", np.full((32, 32, channels), level, np.uint8))

    def score(model_channels, file_channels):
        model = network(model_channels)
        nn.init.dirac_(model.weight), nn.init.zeros_(model.bias)
        return al.evaluate(model, tmp_path / str(file_channels)).psnr

    assert [score(1, 1), score(3, 1), score(1, 3), score(3, 3)] == pytest.approx([plain, on_luma, on_luma, on_luma])
    assert al.evaluate("bicubic", tmp_path / "1", scale=1).psnr == pytest.approx(plain)


@pytest.mark.parametrize(("bands", "photometric"), [(8, "minisblack"), (5, "rgb")])
def test_an_image_of_more_bands_is_refused_for_a_model_of_three(bands, photometric, tmp_path):
    (folder := tmp_path / "set").mkdir()
    extra = ["unspecified"] * (bands - (3 if photometric == "rgb" else 1))
    options = {"photometric": photometric, "planarconfig": "contig", "extrasamples": extra}
    tifffile.imwrite(folder / "a.tif", noise(64, 64, bands, np.uint16), **options)
    for result in (
        run("eval", "mlaan-x2", folder),
        run("train", "finetune", "--data", folder, "--out", tmp_path / "run"),
    ):
        assert (result.code, f"a.tif: has {bands} bands" in result.err) == (1, True)
