"""Which call resumes the run in a folder, and what a run never overwrites."""

import json
import shutil

import pytest
import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.tensors import read_safetensors, write_safetensors
from attnlayers.training import run as runs
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint
from attnlayers.training.restoration.learner import Learner
from attnlayers.training.restoration.results import Results
from attnlayers.training.restoration.sources.folder.images import Images

from ...helpers import FIXTURES, noise, run, small, write
from .runs import command, fit, interrupt_at, tiny, train
from .test_own_parts import Counting, Laplace

WEIGHTS = "model/model.safetensors"


def as_version_1(run):
    state, header = read_safetensors(run / CHECKPOINT)
    record = json.loads(header["record"])
    old = {key: value for key, value in record.items() if key not in ("optimizer", "origins", "is_concluded")}
    write_safetensors(run / CHECKPOINT, state, {"checkpoint_version": "1", "record": json.dumps(old)})


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_model_or_start_is_refused_and_the_same_call_resumes(images, tmp_path, monkeypatch, is_finished):
    def net(seed=1, activation=nn.ReLU):
        return nn.Sequential(*tiny(seed), activation())

    if is_finished:
        fit(net(), images, tmp_path / "run")
    else:
        interrupt_at(monkeypatch, 3)
        with pytest.raises(KeyboardInterrupt):
            fit(net(), images, tmp_path / "run")
    frozen = net()
    frozen[0].bias.requires_grad_(False)
    for other in (net(seed=2), net(activation=nn.GELU), frozen):
        with pytest.raises(ValueError, match=r"holds another run.*force_resume"):
            fit(other, images, tmp_path / "run")
    with pytest.raises(ValueError, match="another model"):
        fit(tiny(channels=1), images, tmp_path / "run", force_resume=True)
    forced = fit(net(seed=2), images, tmp_path / "run", force_resume=True)
    assert_close(forced.state_dict(), fit(net(), images, tmp_path / "run").state_dict(), rtol=0, atol=0)


def test_an_init_that_has_changed_is_refused_and_one_that_is_gone_is_not_needed(images, tmp_path):
    arguments = command(images, tmp_path / "run", f"init={tmp_path / 'init'}", "steps=2")
    for code in (0, 1):
        al.save_pretrained(small("mlaan-x2", dim=8, depth=1), tmp_path / "init")
        assert run(*arguments).code == code
    assert run(*arguments, "--force-resume").code == 0
    shutil.rmtree(tmp_path / "init")
    assert run(*arguments).code == 0


def test_another_dataset_is_refused(tmp_path):
    first, second = ([(torch.rand(3, 4, 4), torch.rand(3, 8, 8))] * 4 for _ in range(2))
    fit(tiny(), first, tmp_path / "run")
    for other, message in ((second, "other items in its Dataset"), (first * 2, "other images")):
        with pytest.raises(ValueError, match=message):
            fit(tiny(), other, tmp_path / "run")


@pytest.mark.parametrize("is_gan", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_the_lock_comes_first_and_a_finished_runs_model_is_the_users(images, tmp_path, monkeypatch, version, is_gan):
    out, load, reads = tmp_path / "run", runs.load_checkpoint, []
    arguments = command(images, out, "keep=last")
    if is_gan:
        arguments = command(images / "0.png", out, recipe=FIXTURES / "gan-checkpoint-v1/recipe.toml")
    assert run(*arguments).code == 0
    if version == 1:
        as_version_1(out)
    save_file({key: 2 * value for key, value in load_file(out / WEIGHTS).items()}, out / WEIGHTS)
    changed = (out / WEIGHTS).read_bytes()

    def watched(path):
        with pytest.raises(Timeout):
            FileLock(out / ".lock", timeout=0).acquire()
        reads.append(path)
        return load(path)

    monkeypatch.setattr(runs, "load_checkpoint", watched)
    assert "stays as it is" in run(*arguments).err
    assert (len(reads), (out / WEIGHTS).read_bytes() == changed) == (1, True)


def test_a_run_that_was_killed_just_before_it_saved_its_model_saves_it(images, tmp_path, monkeypatch):
    publish = Results.publish

    def interrupted(self):
        if self.record.step == 6:
            raise KeyboardInterrupt
        publish(self)

    monkeypatch.setattr(Results, "publish", interrupted)
    assert train(images, tmp_path / "run", "keep=last").code == 130
    monkeypatch.setattr(Results, "publish", publish)
    assert train(images, tmp_path / "run", "keep=last").code == 0
    average = load_file(tmp_path / "run" / CHECKPOINT)["average/tail.weight"]
    assert load_file(tmp_path / "run" / WEIGHTS)["tail.weight"].equal(average)


def test_a_version_1_run_that_trained_on_a_copy_of_a_validation_image_goes_on_as_it_began(tmp_path, monkeypatch):
    for index in range(10):
        write(tmp_path / f"images/{index}.png", noise(16, 16, seed=index % 9))
    with monkeypatch.context() as patch:
        patch.setattr(Images, "drop_copies", lambda images: 0)
        interrupt_at(patch, 3)
        train(tmp_path / "images", tmp_path / "old")
    as_version_1(tmp_path / "old")
    assert "Resuming at step 2" in train(tmp_path / "images", tmp_path / "old").err
    assert read_safetensors(tmp_path / "old" / CHECKPOINT)[1]["checkpoint_version"] == "2"
    assert "Not training on 1 file identical" in train(tmp_path / "images", tmp_path / "new").err


def version_2_run(out):
    """The call that began the fixture. Its numbers are exact, so that every machine builds the same."""
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.PixelShuffle(2))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.25)
    items = [(torch.full((1, 2, 2), level / 4), torch.full((1, 4, 4), level / 4)) for level in range(4)]
    recipe = FIXTURES / "checkpoint-v2/recipe.toml"
    return al.train(recipe, items, out, model=model, loss={"l1": 1, Laplace(): 0.5}, optimizer=Counting)


def test_a_version_2_checkpoint_opens_whole_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "checkpoint-v2", tmp_path / "run")
    step, states = Learner.step, []

    def watched(self, *arguments):
        states.append({key: value.clone() for key, value in self.state().items()})
        return step(self, *arguments)

    monkeypatch.setattr(Learner, "step", watched)
    version_2_run(tmp_path / "run")
    assert_close(states[0], load_file(FIXTURES / "checkpoint-v2" / CHECKPOINT), rtol=0, atol=0)
    assert [score.step for score in load_checkpoint(tmp_path / "run" / CHECKPOINT)[0].scores] == [0, 2, 4, 6]
