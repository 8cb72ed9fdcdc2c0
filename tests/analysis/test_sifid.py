"""These download Inception's weights, once."""

import json

import numpy as np
import pytest
import torch
from skimage import data as samples

import attnlayers as al
from attnlayers.analysis.sifid import Statistics, frechet_distance

from ..helpers import noise, run, write


def scores(*arguments):
    result = run("sifid", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("method", "expected"), [("ConSinGAN", 0.0667), ("SinGAN", 0.1230)])
def test_the_published_samples(data, method, expected):
    result = scores(data / "sifid/Real", data / "sifid" / method)
    assert (result["sifid"], len(result["images"])) == (pytest.approx(expected, abs=0.0002), 50)


def test_the_same_pixels_score_the_same_in_any_format(tmp_path):
    real, fake = write(tmp_path / "real.png", samples.coffee()[:40, :50]), samples.coffee()[200:240, 200:250]
    write(tmp_path / "fake/a.png", fake)
    write(tmp_path / "fake/b.tif", fake.astype(np.uint16) * 257)
    write(tmp_path / "fake/c.webp", np.dstack([fake, np.full((40, 50), 9, np.uint8)]), lossless=True)
    write(tmp_path / "fake/contact-sheet-seed0.png", noise(99, 99))
    result, alone = scores(real, tmp_path / "fake"), scores(real, tmp_path / "fake/a.png")
    assert [image["sifid"] for image in result["images"]] == pytest.approx([alone["sifid"]] * 3)
    assert (alone["sifid"] > 0.1, alone["diversity"], result["diversity"]) == (True, None, pytest.approx(0, abs=1e-6))
    assert scores(real, real)["sifid"] == pytest.approx(0, abs=1e-6)


def test_the_distance_between_known_gaussians_even_singular_ones():
    first = Statistics(torch.tensor([0.0, 0, 0]), torch.tensor([4.0, 1, 0]).diag())
    second = Statistics(torch.tensor([1.0, 2, 0]), torch.tensor([9.0, 0, 0]).diag())
    assert frechet_distance(first, second) == pytest.approx(1 + 4 + (2 - 3) ** 2 + 1)


def test_diversity_is_the_mean_deviation_over_the_real_images():
    real, drawn = torch.rand(3, 8, 9), torch.rand(20, 3, 5, 6)
    assert al.diversity(real, drawn) == pytest.approx(float(drawn.mean(1).std(0).mean() / real.mean(0).std()))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"real/a.jpg": 20, "real/b.jpg": 20, "fake/a.png": 20}, "b.jpg: has no namesake"),
        ({"real/a.jpg": 20, "fake/a.jpg": 20, "fake/a.png": 20}, "have the same name"),
        ({"real/a.jpg": 20, "fake/a.png": 8}, "a.png: SIFID takes sides from 9"),
        ({"real/a.jpg": 20}, "fake: no such file or folder"),
    ],
)
def test_mistakes_get_one_line(tmp_path, files, message):
    for name, side in files.items():
        write(tmp_path / name, noise(side, side))
    result = run("sifid", tmp_path / "real", tmp_path / "fake")
    assert (result.code, result.out, result.err.count("\n"), message in result.err) == (1, "", 1, True)
