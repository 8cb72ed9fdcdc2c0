"""Sets as people really keep them. Each holds the same pictures, so each must give the same pairs."""

import json

import numpy as np
import pytest
from skimage import data as samples

from attnlayers.imaging import pairing
from attnlayers.imaging.datasets import find_set

from ..helpers import noise, read, run, write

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
            write(folder / pattern.format(number, 4 - number), picture if scale == 1 else reduced(picture, scale))


def expected(folder, original, supplied):
    return {folder / original.format(n, 4 - n): folder / supplied.format(n, 4 - n) for n in (1, 2, 3)}


@pytest.mark.parametrize(
    ("original", "supplied", "others"),
    [
        ("GT/{}.png", "LR/{}.png", {}),
        ("HQ/{}.png", "LQ/{}_x4.png", {}),
        ("HR/{}.png", "LR_bicubic/x4/{}x4.png", {"LR_bicubic/x2/{}x2.png": 2, "LR_unknown/X4/{}x4.png": 4}),
        ("HR/{}.png", "LR/{}_bicLRx4.png", {}),
        ("DIV2K_valid_HR/000{}.png", "DIV2K_valid_LR_mild/000{}x4m.png", {}),
        ("trainH/{}.png", "trainL/{}.png", {}),
        ("scharf/bild {}.png", "klein/4/Bild {}.tif", {"klein/2/bild {}.png": 2}),
        ("big-{}.png", "small-{}.png", {}),
        ("a/{0}.png", "b/{1}.png", {}),
        ("sharp/clip{}/0.png", "blurry/clip{}/0.png", {}),
        ("img_00{}_SRF_4_HR.png", "img_00{}_SRF_4_LR.png", {"img_00{}_SRF_2_HR.png": 1, "img_00{}_SRF_2_LR.png": 2}),
        ("s4/{}_SRF_4_HR.png", "s4/{}_SRF_4_LR.png", {"s2/{}_SRF_2_HR.png": 1, "s2/{}_SRF_2_LR.png": 2}),
        (
            "HR/Set/x4/{}_HR_x4.png",
            "LR/BI/Set/x4/{}_BI_x4.png",
            {"HR/Set/x2/{}_HR_x2.png": 1, "LR/BI/Set/x2/{}_BI_x2.png": 2},
        ),
        ("truth_gt/{}.png", "tiny/{}.png", {"results/{}.png": 1}),
    ],
)
def test_pairs_are_found_from_the_images(tmp_path, original, supplied, others):
    make(tmp_path, {original: 1, supplied: 4, **others})
    found = find_set(tmp_path, 4)
    assert (found.supplied, found.problems) == (expected(tmp_path, original, supplied), [])
    assert len(found.left_out) == 3 * len(others)


def test_a_large_set_is_paired_by_the_names_that_a_few_twins_show(tmp_path, monkeypatch):
    for number in range(120):
        picture = samples.astronaut()[3 * number : 3 * number + 32, 200:232]
        write(tmp_path / f"one/{number}_full.png", picture)
        write(tmp_path / f"two/p{number}.png", reduced(picture, 4))
    decoded = []
    monkeypatch.setattr(pairing, "read_colours", lambda path: (decoded.append(path), read(path))[1])
    found = find_set(tmp_path, 4)
    assert found.supplied == {tmp_path / f"one/{n}_full.png": tmp_path / f"two/p{n}.png" for n in range(120)}
    assert len(decoded) < 20


def test_different_pictures_are_no_twins_whatever_their_names_and_sizes(tmp_path):
    write(tmp_path / "baby_GT.png", PICTURES[0])
    write(tmp_path / "butterfly_GT.png", reduced(PICTURES[1], 4))
    write(tmp_path / "cats/1.png", PICTURES[0][::-1].copy())
    write(tmp_path / "dogs/1.png", reduced(PICTURES[2], 4))
    found = find_set(tmp_path, 4)
    assert (list(found.supplied.values()), found.problems) == ([None] * 4, [])


def test_a_stray_thumbnail_is_left_out_and_named(tmp_path):
    make(tmp_path, {"{}.png": 1})
    for seed in range(3):
        write(tmp_path / f"noise{seed}.png", noise(50, 50, seed=seed))
    write(tmp_path / "cover.png", reduced(PICTURES[0], 4))
    (tmp_path / "phone.heic").write_text("")
    result = run("eval", "bicubic", tmp_path, "--json")
    assert len(json.loads(result.out)["sets"][0]["images"]) == 6
    assert all(words in result.err for words in ("6 inputs made by MATLAB's bicubic", "cover.png", "phone.heic"))
    assert all(words in result.err for words in ("Left out 1 image outside", "Left out 1 file in"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/{}.png": 1, "b/{}.png": 2}, "reduced by 2, not by 4"),
        ({"a/{}.png": 1, "b/{}.png": 4, "c/{}.png": 4}, "several inputs"),
    ],
)
def test_what_cannot_be_settled_is_refused_and_names_the_option(tmp_path, files, message):
    make(tmp_path, files)
    result = run("eval", "bicubic", tmp_path)
    assert (result.code, message in result.err, "--inputs" in result.err, result.err.count("\n")) == (1, True, True, 1)


def test_a_file_without_its_partner_is_named(tmp_path):
    make(tmp_path, {"a/{}.png": 1, "b/{}_small.png": 4})
    (tmp_path / "b/2_small.png").unlink()
    assert find_set(tmp_path, 4).problems == [f"{tmp_path / 'a/2.png'}: has no input of the same name"]


def test_named_folders_score_as_found_ones_do(tmp_path, monkeypatch):
    make(
        tmp_path,
        {"control/HR/{}.png": 1, "control/LR/{}.png": 4, "set/a/{}.png": 1, "set/b/{}_s.png": 4, "set/c/{}.png": 4},
    )
    monkeypatch.chdir(tmp_path)
    commands = [["control"], ["set/a", "--inputs", tmp_path / "set/b"], ["set", "--inputs", "set/c"], ["set/a"]]
    *paired, alone = (json.loads(run("eval", "bicubic", *each, "--json").out)["psnr"] for each in commands)
    assert paired == [paired[0]] * 3
    assert alone > paired[0] + 0.05
    assert "once for each" in run("eval", "bicubic", "control", "set/a", "--inputs", "set/b").err
    assert "--inputs" in run("eval", "bicubic", "set/a", "--scale", 1).err
