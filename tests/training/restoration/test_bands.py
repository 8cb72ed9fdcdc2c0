"""Training on deep, float and many-band images, on RAW mosaics, and on unclipped noise."""

import numpy as np
import pytest
import tifffile
import torch
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.devices import CPU
from attnlayers.imaging.bicubic import reduce
from attnlayers.training.recipe import load_recipe
from attnlayers.training.restoration.arguments import Folders
from attnlayers.training.restoration.sources.folder import batches, store
from attnlayers.training.restoration.sources.folder.images import Images
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.restoration.sources.folder.source import centres
from attnlayers.training.schemas import Data

from ...helpers import noise, small, write
from .runs import fit, tiny
from .test_data import batch, checked


def seen_by(model):
    """The inputs that the model and its copies get in training, and in validation."""
    seen = {True: [], False: []}
    model.register_forward_pre_hook(lambda net, inputs: seen[net.training].append(inputs[0].clone()))
    return seen


def test_inputs_are_rounded_to_the_depth_of_their_own_original(tmp_path):
    write(tmp_path / "deep.png", noise(16, 16, 1, np.uint16) // 16)
    write(tmp_path / "shallow.png", noise(16, 16, 1) // 2 + 128)
    images = checked(tmp_path)
    inputs, targets = batch(images, Data(patch=8, batch=32, draws=2, prefer="edges"))
    inputs = torch.cat([inputs, *(each.input[None] for each in centres(images, 3, 2))])
    targets = torch.cat([targets, *(each.reference.image.expand(1, 3, -1, -1) for each in centres(images, 3, 2))])
    peaks = torch.where(targets.amax((1, 2, 3), keepdim=True) < 0.1, 65535, 255)
    assert len(peaks.unique()) == 2
    assert_close(inputs * peaks, (inputs * peaks).round(), rtol=0, atol=0.01)
    assert ((inputs - reduce(targets, 2).clamp(0, 1)) * peaks).abs().max() < 0.51


@pytest.mark.parametrize("where", ["cached", "on the device", "decoded on use"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "uint16"])
def test_every_band_and_value_reaches_the_batch(tmp_path, monkeypatch, dtype, where):
    monkeypatch.setattr(batches, "has_own_memory", lambda device: where == "on the device")
    monkeypatch.setattr(store, "_FEW_FILES", 0 if where == "decoded on use" else 9)
    bands = np.random.default_rng(0).uniform(0 if dtype == "uint16" else -900, 3000, (6, 16, 16)).astype(dtype)
    np.save(tmp_path / "a.npy", bands)
    images = Images(Folders(tmp_path), [2], store.Store(tmp_path / ".cache", 6, 1000))
    images.check(8, False)
    inputs, targets = batches.Batches(Sampler(images, 0), 6, CPU).one(Data(patch=8, batch=2, augment=False), 0)
    assert_close(targets, torch.tensor(bands / 1000).float().expand(2, -1, -1, -1))
    assert_close(inputs, reduce(targets, 2), rtol=0, atol=1e-5 if "float" in dtype else 5.1e-4)


def test_a_teacher_labels_floats_without_clamping_them(tmp_path):
    (tmp_path / "set").mkdir()
    np.save(tmp_path / "set/a.npy", np.full((16, 16, 5), 3.0))
    al.save_pretrained(teacher := small("mlaan-x2", in_chans=5, depth=1), tmp_path / "teacher")
    targets, overrides = [], {"teacher": tmp_path / "teacher", "data.range": 1, "data.patch": 8, "data.augment": False}
    fit(
        tiny(channels=5),
        tmp_path / "set",
        tmp_path / "run",
        overrides,
        loss=lambda x, y: (targets.append(y), x.sum())[1],
    )
    assert_close(targets[0][0], teacher(torch.full((1, 5, 8, 8), 3.0))[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("value", "overrides", "message"),
    [
        (4000.0, {}, r"a\.tif: has float32 samples from 4000 to 4000.*data\.range"),
        (np.nan, {"data.range": 1}, r"a\.tif: holds NaN"),
        (0.5, {"data.degradation": "real"}, "cannot hold the model's 6 channels"),
        (0.5, {"data.flat": 0.5}, "need grey or RGB"),
        (0.5, {"data.augment": False, "data.grey": 0.5}, "data.grey has no effect"),
    ],
)
def test_mistakes_are_named(tmp_path, value, overrides, message):
    (tmp_path / "set").mkdir()
    tifffile.imwrite(tmp_path / "set/a.tif", np.full((6, 64, 64), value, np.float32))
    with pytest.raises(ValueError, match=message):
        fit(tiny(channels=6), tmp_path / "set", tmp_path / "run", overrides)


@pytest.mark.parametrize("scale", [1, 2])
def test_mosaics_keep_their_colour_phase(tmp_path, scale):
    phase = np.array([[0, 60], [120, 180]], np.uint8)
    write(tmp_path / "set/HR/a.png", np.tile(phase, (259, 12))[..., None])  # its centre starts on an odd row
    if scale == 1:
        write(tmp_path / "set/LR/a.png", np.tile(phase, (259, 12))[..., None])
    model, targets = nn.Sequential(nn.Conv2d(1, scale**2, 1), nn.PixelShuffle(scale)), []
    seen, overrides = seen_by(model), {"data.patch": 7, "data.augment": False, "data.align": 2}
    fit(model, tmp_path / "set", tmp_path / "run", overrides, loss=lambda x, y: (targets.append(y), x.sum())[1])
    for images in [*targets, *([*seen[True], seen[False][-1]] if scale == 1 else [])]:
        assert ((255 * images[..., :2, :2]).round() == torch.tensor(phase)).all()


def test_identical_files_stay_on_one_side(tmp_path):
    for index in range(20):
        write(tmp_path / f"{index:02}.png", noise(16, 16, seed=index % 10))
    images = checked(tmp_path)
    images.drop_copies()
    training, held_out = ({path.read_bytes() for path in side} for side in (images.training, images.held_out))
    assert (len(training), len(held_out), training & held_out) == (9, 1, set())
    write(tmp_path / "01.png", noise(16, 16, seed=99))
    write(tmp_path / ".val/copy.png", noise(16, 16, seed=99))
    images = checked(tmp_path, validation=tmp_path / ".val")
    assert (images.drop_copies(), tmp_path / "01.png" in images.training) == (1, False)


@pytest.mark.parametrize(("clip", "expected"), [(False, 50), (True, 29.2)])
def test_unclipped_noise_has_its_level_on_black(tmp_path, clip, expected):
    write(tmp_path / "a.png", np.zeros((64, 64, 3), np.uint8))
    mix = load_recipe("finetune", {"data.degradation": "noise", "noise.level": [50, 50], "noise.clip": clip}).mix
    images = checked(tmp_path, 1)
    for inputs in (batch(images, Data(patch=16), mix)[0], centres(images, 3, 1, mix)[0].input):
        assert 255 * inputs.std().item() == pytest.approx(expected, abs=1)
