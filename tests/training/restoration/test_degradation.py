"""The real degradation, and which degradation a run takes."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from skimage import data as samples
from torch.testing import assert_close

import attnlayers as al
from attnlayers.imaging.bicubic import quantise, reduce
from attnlayers.imaging.pixels import from_float, to_float
from attnlayers.models.image_model import degradation_of
from attnlayers.pretrained.tensors import read_safetensors, write_safetensors
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint, save_checkpoint
from attnlayers.training.degradation_schemas import RealMix
from attnlayers.training.overrides import parse_overrides
from attnlayers.training.recipe import load_recipe
from attnlayers.training.restoration.sources.folder.compression import through_jpeg
from attnlayers.training.restoration.sources.folder.degradation import degrade_image

from ...helpers import read, write
from .runs import TINY, interrupt_at, train

CLEAN = RealMix(resampling={"bicubic": 1}, blur=0, noise=0, jpeg=0, webp=0)


def face(channels=3):
    return to_float(samples.astronaut()[:128, 160:288, :channels])


def mix_of(run):
    return load_checkpoint(run / CHECKPOINT)[0].recipe.mix


@pytest.mark.parametrize("channels", [1, 3])
def test_the_default_mix_ranges_from_poor_to_clean_and_many_inputs_are_clean(channels):
    original = face(channels)
    inputs = [degrade_image(original, 4, RealMix(), np.random.default_rng(seed)) for seed in range(100)]
    scores = sorted(al.psnr(image, quantise(reduce(original, 4))) for image in inputs)
    assert 22 < scores[0] < 30 < scores[50]
    assert 8 <= scores.count(np.inf) <= 25


@pytest.mark.parametrize("name", ["box", "bilinear", "lanczos"])
def test_the_reductions_are_pillows(name):
    original = face(1)
    expected = Image.fromarray(original[0].numpy()).resize((32, 32), Image.Resampling[name.upper()])
    actual = degrade_image(original, 4, replace(CLEAN, resampling={name: 1}), np.random.default_rng(0))
    assert_close(actual[0], torch.tensor(np.asarray(expected)).clamp(0, 1), rtol=0, atol=0.501 / 255)


@pytest.mark.parametrize(("channels", "subsampling"), [(3, "4:2:0"), (3, "4:4:4"), (1, "4:4:4")])
def test_jpeg_on_tensors_is_close_to_libjpeg(channels, subsampling):
    original, qualities = face(channels)[:, :101, :77], np.array([10, 50, 85])
    options = (qualities, np.full(3, subsampling == "4:2:0"), np.zeros((3, 2), int))
    for actual, quality in zip(through_jpeg(original.expand(3, -1, -1, -1), *options), qualities, strict=True):
        picture = Image.fromarray(from_float(original, np.dtype(np.uint8)).squeeze())
        picture.save(file := io.BytesIO(), "JPEG", quality=int(quality), subsampling=subsampling)
        expected = to_float(np.atleast_3d(Image.open(file)))
        harm = al.psnr(expected, original, rgb=True)
        assert al.psnr(actual, original, rgb=True) == pytest.approx(harm, abs=0.1)
        assert al.psnr(actual, expected, rgb=True) > harm + 8


@pytest.mark.parametrize(
    ("mild", "strong"),
    [
        ({"blur": 1, "blur_sigma": (0.2, 0.2)}, {"blur": 1, "blur_sigma": (1, 1)}),
        ({"noise": 1, "noise_level": (2, 2)}, {"noise": 1, "noise_level": (12, 12), "grain": 1}),
        ({"jpeg": 1, "jpeg_quality": ((98, 98),)}, {"jpeg": 1, "jpeg_quality": ((20, 20),)}),
        ({"webp": 1, "webp_quality": (98, 98)}, {"webp": 1, "webp_quality": (10, 10)}),
    ],
)
def test_each_fault_follows_its_keys_and_stays_in_place(mild, strong):
    for seed in range(4):
        clean, *faulty = (
            degrade_image(face(), 4, replace(CLEAN, **x), np.random.default_rng(seed)) for x in ({}, mild, strong)
        )
        assert 20 < al.psnr(faulty[1], clean) < 35 < al.psnr(faulty[0], clean) < 70


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("real.jpg=0.5", "did you mean 'real.jpeg'"),
        ("real.resampling.lanczos3=1", "did you mean 'lanczos'"),
        ("real.resampling={box=0}", "weight above 0"),
        ("real.jpeg=1", "sum cannot be above 1"),
        ("real.noise_level=[9, 2]", "lower end first"),
        ("distillation.share=0.5", "needs a teacher"),
    ],
)
def test_mistakes_in_the_mix_are_named(override, message):
    with pytest.raises(ValueError, match=message):
        load_recipe("finetune", parse_overrides(["data.degradation=real", override]))


def test_fine_tuning_inherits_the_mix_unless_the_recipe_or_the_set_says_otherwise(images, tmp_path):
    train(images, tmp_path / "first", "data.degradation=real", "real.noise=0.9")
    al.save_pretrained(al.from_pretrained(tmp_path / "first/model"), tmp_path / "copy")
    start = f"init={tmp_path / 'copy'}"
    assert "made by the real degradation" in train(images, tmp_path / "second", start).err
    assert mix_of(tmp_path / "second") == RealMix(noise=0.9)
    assert "Resuming" in train(images, tmp_path / "second", start).err

    train(images, tmp_path / "told", start, "data.degradation=bicubic")
    shutil.copytree(images, tmp_path / "pairs/HR")
    for path in images.iterdir():
        write(tmp_path / "pairs/LR" / path.name, read(path)[::2, ::2].copy())
    assert "3 inputs from LR" in train(tmp_path / "pairs", tmp_path / "paired", start).err
    assert mix_of(tmp_path / "told") is mix_of(tmp_path / "paired") is None
    assert degradation_of(al.from_pretrained(tmp_path / "told/model")) is None


@pytest.mark.parametrize(
    ("name", "expected"), [("mlaan-x4-real", load_recipe("mlaan/x4-real-bundled").real), ("mlaan-x4", None)]
)
def test_fine_tuning_the_bundled_weights_keeps_what_they_are_for(images, tmp_path, name, expected):
    train(images, tmp_path / "run", f"init={name}", "steps=1", "data.patch=8", recipe="finetune")
    assert mix_of(tmp_path / "run") == expected


def test_a_checkpoint_from_before_the_mix_had_keys_goes_on_with_the_mix_that_it_had(tmp_path):
    shutil.copytree(TINY.parent, tmp_path / "run")
    state, header = read_safetensors(tmp_path / "run" / CHECKPOINT)
    record = json.loads(header["record"])
    record["recipe"]["data"]["degradation"] = "real"
    write_safetensors(tmp_path / "run" / CHECKPOINT, state, header | {"record": json.dumps(record)})
    result = train(TINY.parent / "images", tmp_path / "run", "data.degradation=real")
    assert (result.code, "Resuming at step 2" in result.err) == (0, True)
    assert (mix_of(tmp_path / "run").jpeg, mix_of(tmp_path / "run").webp) == (0.85, 0)


def test_scores_stay_comparable_when_a_release_changes_the_validation_inputs(images, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 3)
    train(images, tmp_path / "run", "data.degradation=real")
    record, state = load_checkpoint(tmp_path / "run" / CHECKPOINT)
    true_scores = [score.psnr for score in record.scores]
    easier = [replace(score, psnr=score.psnr + 5) for score in record.scores]
    save_checkpoint(tmp_path / "run" / CHECKPOINT, replace(record, scores=easier, validation_inputs=""), state)
    assert "move by -5.000 dB" in train(images, tmp_path / "run", "data.degradation=real").err
    scores = load_checkpoint(tmp_path / "run" / CHECKPOINT)[0].scores
    assert [score.psnr for score in scores[:2]] == pytest.approx(true_scores)
