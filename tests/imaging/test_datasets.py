"""Sets as people really keep them. Each holds the same pictures, so each must give the same pairs."""

import json

import numpy as np
import pytest
from skimage import data as samples

from attnlayers.imaging.datasets import find_set

from ..helpers import noise, run, write

PICTURES = [samples.astronaut()[top : top + 64, left : left + 96] for top, left in ((60, 170), (300, 100), (380, 330))]


def reduced(picture, scale):
    """Not bicubic, and noisy, so that a score tells whether it was used."""
    height, width = (length // scale for length in picture.shape[:2])
    small = picture[: height * scale, : width * scale].reshape(height, scale, width, scale, 3).mean((1, 3))
    return (small + noise(height, width) / 10 - 12).clip(0, 255).astype(np.uint8)


def make(folder, files):
    """``files`` has a pattern for the names of each series, and its reduction."""
    for pattern, scale in files.items():
        for number, picture in enumerate(PICTURES, 1):
            write(folder / pattern.format(number), picture if scale == 1 else reduced(picture, scale))


def expected(folder, original, supplied):
    return {folder / original.format(n): folder / supplied.format(n) for n in (1, 2, 3)}


@pytest.mark.parametrize("inside", ["", "one/"])
@pytest.mark.parametrize(
    ("original", "supplied", "others"),
    [
        ("GT/{}.png", "LR/{}.png", {}),
        ("HQ/{}.png", "LQ/{}_x4.png", {}),
        ("HR/{}.png", "LR/X4/{}.png", {"LR/X2/{}.png": 2}),
        ("HR/{}.png", "LR_bicubic/x4/{}x4.png", {"LR_bicubic/x2/{}x2.png": 2, "LR_unknown/X4/{}x4.png": 4}),
        ("HR/{}.png", "LR/{}_bicLRx4.png", {}),
        ("HR/clip{}/0.png", "LR/clip{}/0.png", {}),
        ("GTmod12/{}.png", "LRbicx4/{}.png", {"original/{}.png": 1, "LRbicx2/{}.png": 2}),
        ("DIV2K_train_HR/000{}.png", "DIV2K_train_LR_bicubic/X4/000{}x4.png", {"DIV2K_valid_HR/080{}.png": 1}),
        ("trainH/{}.png", "trainL/{}.png", {}),
        ("{}_HR.png", "{}_LR.png", {}),
        ("img_00{}_SRF_4_HR.png", "img_00{}_SRF_4_LR.png", {"img_00{}_SRF_2_HR.png": 1, "img_00{}_SRF_4_Kim.png": 1}),
        ("s4/{}_SRF_4_HR.png", "s4/{}_SRF_4_LR.png", {"s2/{}_SRF_2_HR.png": 1, "s2/{}_SRF_2_LR.png": 2}),
        (
            "HR/Set/x4/{}_HR_x4.png",
            "LR/LRBI/Set/x4/{}_LRBI_x4.png",
            {"HR/Set/x2/{}_HR_x2.png": 1, "LR/LRBI/Set/x2/{}_LRBI_x2.png": 2},
        ),
    ],
)
def test_published_layouts_give_their_pairs(tmp_path, inside, original, supplied, others):
    make(tmp_path / inside, {original: 1, supplied: 4, **others})
    found = find_set(tmp_path, 4)
    assert (found.supplied, found.problems) == (expected(tmp_path / inside, original, supplied), [])
    assert len(found.left_out) == 3 * len(others)


def test_layouts_side_by_side_are_all_used(tmp_path):
    make(tmp_path, {"a/HR/{}.png": 1, "a/LR/{}.png": 4, "b/GT/{}.png": 1})
    alone = {tmp_path / f"b/GT/{n}.png": None for n in (1, 2, 3)}
    assert find_set(tmp_path, 4).supplied == expected(tmp_path, "a/HR/{}.png", "a/LR/{}.png") | alone


@pytest.mark.parametrize(
    ("original", "supplied"),
    [
        ("000{}.png", "000{}x4m.png"),
        ("bild {}.png", "Bild {}.tif"),
        ("big-{}.png", "small-{}.png"),
        ("{}_full.png", "p{}.png"),
    ],
)
def test_named_folders_are_paired_by_their_names(tmp_path, original, supplied):
    make(tmp_path, {f"a/{original}": 1, f"b/{supplied}": 4})
    found = find_set(tmp_path / "a", 4, tmp_path / "b")
    assert (found.supplied, found.problems) == (expected(tmp_path, f"a/{original}", f"b/{supplied}"), [])


@pytest.mark.parametrize(
    "files",
    [
        {"best/{}.png": 1, "rest/a{}.png": 1, "rest/b{}.png": 1, "for the web/{}.png": 2},
        {"slides/talk-{}.png": 1, "slides/poster-{}.png": 4},
        {"clip1/{}.png": 1, "clip2/{}.png": 1},
        {"{}.png": 1, "sunset{}_hr.png": 1},
    ],
)
def test_all_of_a_collection_is_used_and_none_of_it_decoded(tmp_path, files, monkeypatch):
    make(tmp_path, files)
    monkeypatch.delattr("attnlayers.imaging.reading.pixels")
    found = find_set(tmp_path, 2)
    assert (list(found.supplied.values()), found.problems, found.left_out) == ([None] * 3 * len(files), [], [])


def test_a_file_that_is_no_image_is_left_out_and_named(tmp_path):
    make(tmp_path, {"{}.png": 1})
    (tmp_path / "phone.heic").write_text("")
    result = run("eval", "bicubic", tmp_path)
    assert all(
        words in result.err for words in ("3 inputs made by MATLAB's bicubic", "Left out 1 file in", "phone.heic")
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/{}.png": 1, "b/{}.png": 2}, "looks like pairs"),
        ({"a/{}.png": 1, "b/{}_x4.png": 4, "c/other{}.png": 1}, "looks like pairs"),
        ({"deep/down/HR/{}.png": 1, "deep/down/LR/{}.png": 4}, "looks like pairs"),
        ({"HR/{}.png": 1, "LR_unknown/X2/{}x2.png": 2}, "layout"),
        ({"HR/{}.png": 1, "holiday/a{}.png": 1}, "layout"),
        ({"HR/{}.png": 1, "LR/{}.png": 4, "results/{}.png": 1}, "layout"),
    ],
)
def test_what_names_do_not_settle_is_refused_with_the_option_that_does(tmp_path, files, message):
    make(tmp_path, files)
    result = run("eval", "bicubic", tmp_path, "--scale=2")
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert all(words in result.err for words in (message, "--inputs FOLDER", "--inputs none"))
    settled = run("eval", "bicubic", tmp_path, "--scale=2", "--inputs=none", "--json")
    assert len(json.loads(settled.out)["sets"][0]["images"]) == 3 * len(files)


def test_training_takes_none_for_its_inputs(tmp_path):
    make(tmp_path / "set", {"a/{}.png": 1, "b/{}.png": 2})
    options = ["--data", tmp_path / "set", "--inputs=none", "--val", tmp_path / "val", "--out", tmp_path / "run"]
    make(tmp_path / "val", {"a/{}.png": 1, "b/{}.png": 2})
    options += ["--set=steps=1", "--set=data.patch=4", "--set=data.degradation=real"]
    assert "--val-inputs none" in run("train", "finetune", *options).err
    assert "Checking 6 images" in run("train", "finetune", *options, "--val-inputs=none").err


@pytest.mark.parametrize(
    ("names", "problems"),
    [
        (["HR/1.png", "HR/2.png", "LR/1.png"], ["2.png: has no input"]),
        (["HR/a.png", "LR/b.png"], ["a.png: has no input", "b.png: has no original"]),
        (["HR/a.png", "LR/a.png", "LR/a.tif"], ["LR/a.tif: have one name"]),
        (["HR/a.png", "HR/a.tif", "LR/a.png"], ["LR/a.png: have one name"]),
    ],
)
def test_a_file_without_one_partner_is_named(tmp_path, names, problems):
    for name in names:
        write(tmp_path / name, noise(4, 4))
    assert all(words in line for words, line in zip(problems, find_set(tmp_path, 1).problems, strict=True))


def test_named_folders_score_as_found_ones_do(tmp_path, monkeypatch):
    make(
        tmp_path,
        {"control/HR/{}.png": 1, "control/LR/{}.png": 4, "set/a/{}.png": 1, "set/b/{}_s.png": 4},
    )
    monkeypatch.chdir(tmp_path)
    commands = [["control"], ["set/a", "--inputs", tmp_path / "set/b"], ["set", "--inputs", "set/b"], ["set/a"]]
    *paired, alone = (json.loads(run("eval", "bicubic", *each, "--json").out)["psnr"] for each in commands)
    assert paired == [paired[0]] * 3
    assert alone > paired[0] + 0.05
    assert "once for each" in run("eval", "bicubic", "control", "set/a", "--inputs", "set/b").err
    assert "--inputs" in run("eval", "bicubic", "set/a", "--scale", 1).err
