"""The train command on one image."""

import shutil

import numpy as np
import pytest
import pyvips
import torch
from safetensors.torch import load_file
from skimage import data as samples
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint
from attnlayers.training.gan import run as gan_run
from attnlayers.training.gan.learner import GanLearner
from attnlayers.training.gan.pyramid import read_pyramid, stage_sizes
from attnlayers.training.recipe import load_recipe, shipped_recipes
from attnlayers.training.schemas import Pyramid

from ...helpers import FIXTURES, noise, read, run, write

STORED = FIXTURES / "gan-checkpoint-v1"
NOISE = FIXTURES / "checkpoint-v1/images/noise.png"
# All of lagan/cpu's parts in a few steps. The second stage has crops, and draws from two pools.
TINY = ["steps=[2,10]", "settings.dim=4", "pyramid.stages=2", "pyramid.max_side=30", "crops.size=12"]
TINY += ["optimizer.frozen_reuse=1"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gan") / "photo.png", samples.coffee()[::8, ::8])


@pytest.fixture(scope="module")
def plain_sample(image):
    assert train(image, image.with_name("plain")).code == 0
    return al.from_pretrained(image.with_name("plain") / "model").sample(seed=0)


def train(image, out, *overrides, recipe=STORED / "recipe.toml"):
    return run("train", recipe, "--data", image, "--out", out, *(f"--set={each}" for each in overrides))


def interrupt(monkeypatch, owner, name, at_call):
    function, calls = getattr(owner, name), []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == at_call:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def test_it_learns_the_picture(image, tmp_path):
    settings = ["settings.dim=16", "optimizer.lr=3e-3", "pyramid.max_side=30"]
    scores = {}
    for steps in (1, 80):
        assert train(image, tmp_path / f"{steps}", f"steps={steps}", *settings).code == 0
        real = torch.from_numpy(read(tmp_path / f"{steps}/real.png")).permute(2, 0, 1) / 255
        drawn = al.from_pretrained(tmp_path / f"{steps}/model").sample(8, seed=0)
        colour_error = (drawn.mean((0, 2, 3)) - real.mean((1, 2))).abs().max()
        scores[steps] = load_checkpoint(tmp_path / f"{steps}" / CHECKPOINT)[0].scores[-1].psnr, colour_error
    assert scores[80][0] > scores[1][0] + 3  # half the square error
    assert scores[80][1] < scores[1][1] / 2


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name.startswith("lagan/")])
def test_every_shipped_recipe_leaves_a_model_and_a_sheet_for_each_stage(name, image, tmp_path):
    assert train(image, tmp_path / "run", "steps=1", "settings.dim=8", recipe=name).code == 0
    stages = sorted((tmp_path / "run").glob("stage-*"))
    assert [len(al.from_pretrained(stage).stages) for stage in stages] == [
        *range(1, load_recipe(name).pyramid.stages + 1)
    ]
    assert all(read(stage / "contact-sheet.png").std() > 5 for stage in stages)
    assert al.from_pretrained(tmp_path / "run/model").size == (50, 75)


@pytest.mark.parametrize(
    "setting",
    [
        "settings.attention=self",
        "settings.attention=none",
        "settings.instance_norm=false",
        "settings.gain=0",
        "loss.kind=hinge",
        "loss.penalty=5",
        "optimizer.discriminator_steps=2",
        "optimizer.stage_factor=0.5",
        "optimizer.trained_stages=1",
        "optimizer.kind=muon",
        "loss.penalty_every=2",
        "loss.reconstruction_every=2",
        "loss.reconstruction_noise=false",
        "loss.statistics=1",
        "loss.patches=1",
        "crops.size=11",
        "crops.mirror=2",
        "steps=[3,2]",
    ],
)
def test_each_setting_trains_and_matters(setting, plain_sample, image, tmp_path):
    assert train(image, tmp_path / "other", setting).code == 0
    assert not al.from_pretrained(tmp_path / "other/model").sample(seed=0).equal(plain_sample)


@pytest.mark.parametrize(
    ("owner", "name", "at_call"),
    [(GanLearner, "step", n) for n in (1, 3, 4, 5)] + [(gan_run, "save_pretrained", n) for n in (1, 4)],
)
def test_it_resumes_bit_for_bit_from_any_moment(image, tmp_path, monkeypatch, owner, name, at_call):
    train(image, tmp_path / "whole")
    monkeypatch.setattr("attnlayers.training.run.CHECKPOINT_SECONDS", 0)
    interrupt(monkeypatch, owner, name, at_call)
    assert train(image, tmp_path / "broken").code == 130
    assert "Resuming" in train(image, tmp_path / "broken").err
    for file in (CHECKPOINT, *(f"{folder}/model.safetensors" for folder in ("model", "stage-1", "stage-2"))):
        assert_close(load_file(tmp_path / "broken" / file), load_file(tmp_path / "whole" / file), rtol=0, atol=0)


@pytest.mark.parametrize("at_call", [3, 6, 12])
def test_the_cpu_recipe_resumes_bit_for_bit_within_a_pool_and_between_stages(image, tmp_path, monkeypatch, at_call):
    assert train(image, tmp_path / "whole", *TINY, recipe="lagan/cpu").code == 0
    monkeypatch.setattr("attnlayers.training.run.CHECKPOINT_SECONDS", 0)
    interrupt(monkeypatch, GanLearner, "step", at_call)
    assert train(image, tmp_path / "broken", *TINY, recipe="lagan/cpu").code == 130
    assert f"Resuming at step {at_call - 1} of 12" in train(image, tmp_path / "broken", *TINY, recipe="lagan/cpu").err
    assert_close(*(load_file(tmp_path / name / CHECKPOINT) for name in ("broken", "whole")), rtol=0, atol=0)


def test_frozen_stages_stay_as_they_were_and_each_draw_serves_its_steps(image, tmp_path, monkeypatch):
    generate, starts = GanLearner._generate, []

    def watched(self, noise, start):
        if start is not self.fixed_start:
            starts.append(start.sum().item())
        return generate(self, noise, start)

    monkeypatch.setattr(GanLearner, "_generate", watched)
    overrides = [*TINY, "steps=[2,20]", "optimizer.frozen_reuse=2"]
    assert train(image, tmp_path / "run", *overrides, recipe="lagan/cpu").code == 0
    assert [starts.count(each) for each in starts] == [2] * 16 + [1] * 4
    first, second = (al.from_pretrained(tmp_path / f"run/stage-{number}") for number in (1, 2))
    for part in ("head", "stages.0"):
        assert_close(first.get_submodule(part).state_dict(), second.get_submodule(part).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "expected"), [(5, [5, 5, 5]), ([9, 4], [9, 4, 4]), ([4, 3, 2, 1], [4, 3, 2])])
def test_each_stage_has_its_steps(steps, expected):
    assert load_recipe("lagan/paper", {"steps": steps}).stage_lengths() == expected


def test_a_version_1_checkpoint_opens_whole_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "run")
    step, states = GanLearner.step, []

    def watched(self, *arguments):
        states.append({key: value.clone() for key, value in self.state().items()})
        return step(self, *arguments)

    monkeypatch.setattr(GanLearner, "step", watched)
    result = train(NOISE, tmp_path / "run")
    assert (result.code, "Resuming at step 4 of 6" in result.err, len(states)) == (0, True, 2)
    assert_close(states[0], load_file(STORED / CHECKPOINT), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((30, 30, 1), np.uint16), ((12, 12, 2), np.uint8), ((20, 30, 4), np.uint8), ((15, 600, 3), np.uint8)],
)
def test_grey_transparent_and_very_wide_images(tmp_path, shape, dtype):
    assert train(write(tmp_path / "in.png", noise(*shape, dtype)), tmp_path / "run", "steps=1").code == 0
    assert run("sample", tmp_path / "run/model", "-n", 1, "-o", tmp_path / "out").code == 0
    drawn = read(tmp_path / "out/seed0-000.png")
    assert (drawn.shape[2], drawn.shape[1] / drawn.shape[0]) == (shape[2], pytest.approx(shape[1] / shape[0], rel=0.05))


@pytest.mark.parametrize(
    "pixels", [np.full((30, 30, 3), 255, np.uint8), noise(22, 22, 2), noise(22, 300, 1)], ids=["flat", "least", "strip"]
)
def test_the_cpu_recipe_takes_odd_images(tmp_path, pixels):
    overrides = [*TINY, "steps=2", "crops.size=24"]
    assert train(write(tmp_path / "in.png", pixels), tmp_path / "run", *overrides, recipe="lagan/cpu").code == 0
    assert al.from_pretrained(tmp_path / "run/model").sample(seed=0).isfinite().all()


def test_the_same_picture_saved_another_way_gives_the_same_pyramid(tmp_path):
    photo = samples.coffee()[::8, ::8]
    opaque = write(tmp_path / "opaque.png", np.dstack([photo, np.full_like(photo[..., :1], 255)]))
    wide_gamut = pyvips.Image.new_from_array(photo, interpretation="srgb").icc_transform("p3", input_profile="srgb")
    wide_gamut.write_to_file(tmp_path / "p3.png")
    expected = read_pyramid(write(tmp_path / "plain.png", photo), Pyramid())
    assert_close(read_pyramid(opaque, Pyramid()), expected, rtol=0, atol=0)
    assert np.abs(wide_gamut.numpy().astype(int) - photo).mean() > 5
    assert (read_pyramid(tmp_path / "p3.png", Pyramid())[-1] - expected[-1]).abs().mean() < 1 / 255


@pytest.mark.parametrize(
    ("size", "stages", "expected"),
    [
        ((1000, 1000), 3, [(25, 25), (79, 79), (250, 250)]),
        ((60, 90), 2, [(25, 38), (60, 90)]),
        ((60, 90), 1, [(60, 90)]),
        ((200, 4000), 2, [(25, 500), (50, 1000)]),
    ],
)
def test_stage_sizes(size, stages, expected):
    assert stage_sizes(*size, Pyramid(stages=stages)) == expected


@pytest.mark.parametrize(
    ("shape", "overrides", "message"),
    [
        ((15, 300), [], "300x15 is too small; each side needs at least 22 pixels"),
        ((25, 1300), [], "50 to 1"),
        (None, [], "learns from one image file"),
        ((40, 40), ["pyramid.stage=2"], "did you mean 'pyramid.stages'"),
        ((40, 40), ["pyramid.max_side=15"], "below min_side=22"),
        ((40, 40), ["steps=[]"], "length >= 1"),
        ((40, 40), ["loss.statistics=0", "loss.bands=2"], "loss.bands has no effect"),
        ((40, 40), ["settings.in_chans=1"], "comes from the image"),
        ((40, 40), ["settings.atention=self"], "did you mean 'attention'"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(tmp_path, shape, overrides, message):
    image = write(tmp_path / "in.png", noise(*shape)) if shape else tmp_path
    result = train(image, tmp_path / "run", *overrides, recipe="lagan/quick")
    assert (result.code, result.err.count("\n"), (tmp_path / "run").exists()) == (1, 1, False)
    assert message in result.err


def test_a_used_folder_and_the_image_itself_are_protected(image, tmp_path):
    train(image, tmp_path / "run")
    assert "steps was 3 and is now 4" in train(image, tmp_path / "run", "steps=4").err
    assert "other images" in train(NOISE, tmp_path / "run").err
    assert "model was 'lagan' and is now 'mlaan-x4'" in train(NOISE.parent, tmp_path / "run", recipe="mlaan/x4").err
    mine = write(tmp_path / "mine/real.png", noise(40, 40))
    assert "would be replaced" in train(mine, mine.parent).err
    assert (read(mine) == noise(40, 40)).all()


def test_divergence_never_reaches_a_checkpoint(image, tmp_path, monkeypatch):
    monkeypatch.setattr(
        GanLearner, "_discriminator_loss", lambda self, fake, *_: self.discriminator(fake).sum() * torch.nan
    )
    assert "diverged" in train(image, tmp_path / "run").err
    assert all(value.isfinite().all() for value in load_file(tmp_path / "run" / CHECKPOINT).values())
