"""The denoising protocols, and the commands score and compare."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data as samples
from skimage.metrics import peak_signal_noise_ratio
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.analysis import figures
from attnlayers.imaging.bicubic import enlarge, reduce
from attnlayers.imaging.pixels import from_float, to_float

from ..helpers import read, run, write

FACE = samples.astronaut()[60:125, 170:251]  # no multiple of 2


def as_json(*arguments):
    result = run(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.fixture
def pairs(tmp_path):
    for name, original in (("face", FACE), ("cat", samples.chelsea()[80:130, 130:190])):
        write(tmp_path / f"set/HR/{name}.png", original)
        write(tmp_path / f"set/LR_bicubic/X2/{name}x2.png", from_float(reduce(to_float(original), 2), np.dtype("u1")))
    return tmp_path / "set"


@pytest.mark.parametrize("channels", [1, 3])
def test_noise_is_seeded_unclipped_and_scored_without_a_border(tmp_path, channels):
    clean = FACE[..., :channels]
    write(tmp_path / "a.png", clean)
    noisy, seen = clean / 255 + np.random.RandomState(0).normal(0, 50 / 255, clean.shape), []
    model = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(model.weight)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    scores = al.evaluate(model, tmp_path, noise=50, rgb=channels == 3)
    assert_close(seen[-1][0], to_float(noisy))
    expected = peak_signal_noise_ratio(clean, (255 * noisy.clip(0, 1)).round().astype(np.uint8))
    assert scores.psnr == pytest.approx(expected, abs=1e-3)
    assert as_json("eval", "bicubic", tmp_path, "--noise", 50, "--rgb")["psnr"] == pytest.approx(expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_inputs_are_those_of_a_saved_file(tmp_path, channels):
    write(tmp_path / "clean/a.png", FACE[..., :channels])
    Image.open(tmp_path / "clean/a.png").save(tmp_path / "a.jpg", quality=10)
    expected = peak_signal_noise_ratio(FACE[..., :channels], np.atleast_3d(Image.open(tmp_path / "a.jpg")))
    assert al.evaluate("bicubic", tmp_path / "clean", jpeg=10, rgb=True).psnr == pytest.approx(expected)


def test_a_table_has_labels_and_the_options_of_eval(near_bicubic, pairs, tmp_path):
    al.save_pretrained(al.create_model("mlaan-x2", dim=8, depth=1), odd := tmp_path / "lr=0.1")
    options = ["--noise", 5, "--jpeg", 50, "--ensemble"]
    result = run("table", f"Ours={odd}", odd, "Plain=bicubic", "--on", pairs, "--format=csv", "--size=32x32", *options)
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["Model"] for row in rows] == ["Ours", str(odd), "Plain"]
    averaged, single = (as_json("eval", odd, pairs, *each) for each in (options, options[:-1]))
    assert (rows[0]["set SSIM"], averaged["psnr"] > single["psnr"]) == (f"{averaged['ssim']:.4f}", True)
    assert averaged["sets"][0]["inputs"] == "MATLAB bicubic and Gaussian noise of 5 and JPEG at quality 50"


@pytest.mark.parametrize("options", [[], ["--rgb"]])
def test_the_scores_of_saved_results_are_those_of_eval(pairs, tmp_path, options):
    run("upscale", pairs / "LR_bicubic/X2", "-o", tmp_path / "results", "--model", "mlaan-x2", "--precision", "float32")
    expected = as_json("eval", "mlaan-x2", pairs, *options)
    for originals in (pairs, pairs / "HR"):
        actual = as_json("score", tmp_path / "results", originals, "--border", 2, *options)
        assert (actual["psnr"], actual["ssim"]) == pytest.approx((expected["psnr"], expected["ssim"]), abs=1e-5)
        assert [image["name"] for image in actual["sets"][0]["images"]] == ["cat.png", "face.png"]


def test_the_figure_has_each_crop_with_its_scores(near_bicubic, pairs, tmp_path, monkeypatch):
    drawn, draw = [], figures.draw_crops
    monkeypatch.setattr(figures, "draw_crops", lambda *arguments: (drawn.append(draw(*arguments)), drawn[0])[1])
    options = ["--image", pairs / "HR/face.png", "--box", "10,20,30,16", "-o", tmp_path / "figure.png"]
    assert run("compare", "bicubic", f"$\\nonsense$={near_bicubic}", *options).code == 0
    _, original, bicubic, ours = drawn[0].axes
    assert_close(torch.tensor(original.images[0].get_array().data), torch.tensor(FACE[20:36, 10:40]) / 255)
    enlarged = enlarge(to_float(read(pairs / "LR_bicubic/X2/facex2.png")), 2)
    assert f"(crop {al.psnr(enlarged[:, 20:36, 10:40], to_float(FACE[20:36, 10:40])):.2f})" in bicubic.get_xlabel()
    whole = al.evaluate(al.from_pretrained(near_bicubic), pairs / "HR").images["face.png"].psnr
    assert ours.get_xlabel().startswith(f"$\\nonsense$\n{whole:.2f} dB")
    assert read(tmp_path / "figure.png").std() > 20
    assert "exists; pass --overwrite" in run("compare", "bicubic", *options).err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval bicubic HR --noise -1", "noise must be a number"),
        ("eval bicubic HR --jpeg 0", "jpeg must be an integer from 1 to 100"),
        ("eval bicubic HR --noise 5 --inputs LR_bicubic", "make the inputs themselves"),
        ("eval bicubic HR --scale 1", "add --noise or --jpeg"),
        ("table =bicubic --on HR", "NAME=MODEL"),
        ("score LR_bicubic HR --border 2", "catx2.png: is 30x25, and its original is 60x50"),
        ("score HR HR", "must not hold the originals"),
        ("score absent HR", "absent: no such folder"),
        ("score LR_bicubic HR --border -1", "--border must be an integer"),
        ("compare bicubic --image HR/cat.png --box 1,2,3", "--box takes"),
        ("compare bicubic --image HR/cat.png --box 50,0,20,20", "reaches beyond"),
        ("compare bicubic --image HR/dog.png --box 0,0,9,9", "dog.png: no such file"),
        ("compare bicubic --image HR/cat.png --box 0,0,9,9 -o HR/cat.png --overwrite", "is an input"),
        ("compare mlaan-x2 mlaan-x3 --image HR/cat.png --box 0,0,9,9", "mlaan-x3: enlarges by 3"),
    ],
)
def test_mistakes_get_one_line(pairs, monkeypatch, command, message):
    monkeypatch.chdir(pairs)
    result = run(*command.split())
    assert (result.code, result.out, result.err.count("\n"), message in result.err) == (1, "", 1, True), result.err


def test_a_grey_result_in_a_set_of_colour_is_scored_on_luma_as_eval_scores_it(pairs, tmp_path):
    for path in (pairs / "HR/cat.png", pairs / "LR_bicubic/X2/catx2.png"):
        write(path, read(path)[..., :1].copy())
    run("upscale", pairs / "LR_bicubic/X2", "-o", tmp_path / "results", "--model", "mlaan-x2", "--precision", "float32")
    actual = as_json("score", tmp_path / "results", pairs, "--scale", 2)
    assert actual["psnr"] == pytest.approx(as_json("eval", "mlaan-x2", pairs)["psnr"], abs=0.02)
