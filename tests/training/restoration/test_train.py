"""The train command, from end to end."""

import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint
from attnlayers.training.recipe import load_recipe, shipped_recipes
from attnlayers.training.restoration.learner import Learner
from attnlayers.training.restoration.losses.functions import PIXEL_LOSSES
from attnlayers.training.restoration.run import RestorationRun

from ...helpers import SMALL, noise, read, run, small, write
from .runs import TINY, assert_same_run, command, interrupt_at, train


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_training_beats_bicubic(images, tmp_path, optimizer, drawn):
    settings = ["steps=100", "validate_every=50", "settings.dim=16", "data.batch=4", f"optimizer.kind={optimizer}"]
    result = train(images, tmp_path / "run", *settings)
    record = load_checkpoint(tmp_path / "run" / CHECKPOINT)[0]
    assert [score.step for score in record.scores] == [0, 50, 100]
    assert record.best().psnr > float(result.err.split("bicubic ")[1].split()[0]) + 0.3
    assert al.from_pretrained(tmp_path / "run/model").scale == 2
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("validation/psnr")] == pytest.approx([s.psnr for s in record.scores])
    assert all(read(tmp_path / "run" / name).std() > 5 for name in ("curve.png", "before-after.png"))


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if not name.startswith("lagan/")])
def test_every_shipped_recipe_runs_at_a_reduced_size(name, images, tmp_path, untrained_timm):
    recipe = load_recipe(name)
    model = (recipe.model or recipe.init).removesuffix("-real")
    sizes = [f"settings.{key}={value}" for key, value in SMALL[model.split("-")[0]].items()]
    al.save_pretrained(small(model), tmp_path / "init")
    if recipe.finish.fraction:
        sizes.append("finish.patch=12")
    if recipe.init:
        sizes.append(f"init={tmp_path / 'init'}")
    if recipe.uses("perceptual"):
        sizes += ["perceptual.model=test_resnet", "discriminator.width=4"]
    if recipe.teacher:
        sizes.append(f"teacher={tmp_path / 'init'}")
    sizes += ["steps=3", "data.patch=8", "data.batch=2", "compile=false"]
    result = train(images, tmp_path / "run", *sizes, recipe=name)
    assert result.code == 0, result.err
    assert al.from_pretrained(tmp_path / "run/model").scale == int(model[-1])


@pytest.mark.parametrize("model", ["hat-x2", "atd-x3", "carn-m-x4"])
def test_every_family_trains_and_resumes_bit_for_bit(model, images, tmp_path, monkeypatch):
    settings = "".join(f"{key} = {value}\n" for key, value in SMALL[model.split("-")[0]].items())
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(TINY.read_text().replace("mlaan-x2", model).split("[settings]")[0] + f"[settings]\n{settings}")
    assert train(images, tmp_path / "whole", recipe=recipe).code == 0
    interrupt_at(monkeypatch, 3)
    assert train(images, tmp_path / "broken", recipe=recipe).code == 130
    assert "Resuming at step 2" in train(images, tmp_path / "broken", recipe=recipe).err
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_after_kill_9_the_same_command_gives_the_same_weights(images, tmp_path):
    arguments = [sys.executable, "-m", "attnlayers", *command(images, tmp_path / "killed", "steps=60")]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 4:"))
        time.sleep(0.05)
        process.kill()
    assert "Resuming" in train(images, tmp_path / "killed", "steps=60").err
    train(images, tmp_path / "whole", "steps=60")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
    assert not list((tmp_path / "killed").rglob("*.partial"))


@pytest.mark.parametrize(
    ("launcher", "more"),
    [
        ("torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port", "data.degradation=real"),
        (
            "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1 --main_process_port",
            "loss={l1=1, adversarial=0.1}",
        ),
    ],
    ids=["torchrun", "accelerate"],
)
def test_two_processes_match_one(images, tmp_path, launcher, more):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = [sys.executable, "-m", *launcher.split(), str(free.getsockname()[1])]
    settings = ["optimizer.kind=adam", "optimizer.lr=1e-4", more]
    if "adversarial" in more:
        settings.append("discriminator.width=4")
    arguments = [*launch, "-m", "attnlayers", *command(images, tmp_path / "two", *settings)]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr.count("Validation PSNR")) == (0, 1), done.stderr
    assert "2 processes" in done.stderr
    train(images, tmp_path / "one", *settings)
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-5)


@pytest.mark.parametrize("setting", ["accumulate=2", "accumulate=5", "checkpointing=true", "workers=1"])
def test_settings_for_the_machine_change_only_rounding(images, tmp_path, setting):
    common = ["optimizer.kind=adam", "optimizer.lr=1e-4", "data.batch=3", "data.degradation=real"]
    assert (
        train(images, tmp_path / "plain", *common).code == train(images, tmp_path / "other", *common, setting).code == 0
    )
    assert_same_run(tmp_path / "plain", tmp_path / "other", 1e-5)
    assert "Resuming" in train(images, tmp_path / "plain", *common, setting).err


def test_one_run_trains_all_of_carns_scales(images, tmp_path):
    train(
        images,
        tmp_path / "run",
        "steps=12",
        "settings.dim=8",
        "data.patch=8",
        "data.batch=1",
        recipe="carn/m-multi-scale",
    )
    state = load_file(tmp_path / "run" / CHECKPOINT)
    steps = [int(state[f"optimizer/upsamplers.x{scale}.0.weight/step"]) for scale in (2, 3, 4)]
    assert sum(steps) == 12


def test_finetune_starts_from_bundled_weights_that_had_no_teacher(images, tmp_path):
    result = train(images, tmp_path / "run", "steps=1", "data.patch=8", recipe="finetune")
    assert (result.code, "Starting from mlaan-x4-real; new tensors: none" in result.err) == (0, True)


def test_a_time_budget_becomes_steps_once(images, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "attnlayers.training.restoration.run._seconds", lambda function, *rest: (function(*rest), 0.4)[1]
    )
    interrupt_at(monkeypatch, 7)
    assert "10 steps" in train(images, tmp_path / "timed", "minutes=0.101").err  # 0.4 s a step, and 0.2 to validate
    monkeypatch.delattr(RestorationRun, "_steps_within")
    assert "Resuming at step 6 of 10" in train(images, tmp_path / "timed", "minutes=0.101").err
    train(images, tmp_path / "counted", "steps=10")
    assert_same_run(tmp_path / "timed", tmp_path / "counted")


def test_a_version_1_checkpoint_opens_whole_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(TINY.parent, tmp_path / "run")
    step, states = Learner.step, []

    def watched(self, *arguments):
        states.append({key: value.clone() for key, value in self.state().items()})
        return step(self, *arguments)

    monkeypatch.setattr(Learner, "step", watched)
    result = train(TINY.parent / "images", tmp_path / "run")
    assert (result.code, "Resuming at step 2 of 6" in result.err, len(states)) == (0, True, 4)
    assert_close(states[0], load_file(TINY.parent / CHECKPOINT), rtol=0, atol=0)
    assert [score.step for score in load_checkpoint(tmp_path / "run" / CHECKPOINT)[0].scores] == [0, 2, 4, 6]


@pytest.mark.parametrize(("in_chans", "scale"), [(1, 2), (3, 1)])
def test_grey_deep_and_transparent_images_train(tmp_path, in_chans, scale):
    for channels in (1, 2, 3, 4):
        write(tmp_path / f"images/{channels}.png", noise(31, 33, channels, np.uint16 if channels % 2 else np.uint8))
    settings = [f"settings.in_chans={in_chans}", f"settings.scale={scale}", "data.degradation=real"]
    assert train(tmp_path / "images", tmp_path / "run", *settings).code == 0
    assert al.from_pretrained(tmp_path / "run/model").in_chans == in_chans


def test_starting_from_another_scale_reuses_what_fits(images, tmp_path):
    source = small("mlaan-x4", dim=8, depth=1)
    al.save_pretrained(source, tmp_path / "x4")
    result = train(images, tmp_path / "run", f"init={tmp_path / 'x4'}", "optimizer.lr=1e-12")
    assert "from x4 to x2" in result.err
    model, features = al.from_pretrained(tmp_path / "run/model"), torch.randn(1, 8, 5, 6)
    assert_close(model.head.weight, source.head.weight)
    coarse, fine = (torch.pixel_shuffle(each.tail(features), each.scale) for each in (model, source))
    assert_close(coarse, torch.nn.functional.avg_pool2d(fine, 2))
    result = train(images, tmp_path / "grey", f"init={tmp_path / 'x4'}", "settings.in_chans=1")
    assert "new tensors: head.weight, tail.weight, tail.bias" in result.err


def test_a_run_that_only_gets_worse_keeps_its_start(images, tmp_path):
    assert "Nothing improved" in train(images, tmp_path / "run", "optimizer.lr=3").err


def test_divergence_never_reaches_a_checkpoint(images, tmp_path, monkeypatch):
    monkeypatch.setitem(PIXEL_LOSSES, "l1", lambda outputs, targets: outputs.sum() * torch.nan)
    monkeypatch.setitem(PIXEL_LOSSES, "l2", PIXEL_LOSSES["l1"])
    result = train(images, tmp_path / "run")
    assert (result.code, "diverged at step 1" in result.err) == (1, True)
    assert all(value.isfinite().all() for value in load_file(tmp_path / "run" / CHECKPOINT).values())


def test_every_bad_image_is_named_before_the_first_step(images, tmp_path):
    write(images / "small.png", noise(9, 90))
    (images / "broken.jpg").write_text("not an image")
    result = train(images, tmp_path / "run")
    assert (result.code, "small.png: 90x9 is too small" in result.err, "broken.jpg" in result.err) == (1, True, True)
    assert not (tmp_path / "run" / CHECKPOINT).exists()


def test_a_used_folder_is_protected(images, tmp_path):
    out = tmp_path / "run"
    train(images, out)
    before = (out / "model/model.safetensors").read_bytes()
    assert "data.batch was 2 and is now 4" in train(images, out, "data.batch=4").err
    with FileLock(out / ".lock"):
        assert "another training run" in train(images, out).err
    write(images / "0.png", noise(64, 64))
    assert "other images" in train(images, out).err
    (out / CHECKPOINT).write_bytes((out / CHECKPOINT).read_bytes()[:-5])
    assert f"{CHECKPOINT}: truncated" in train(images, out).err
    (out / CHECKPOINT).unlink()
    assert "no checkpoint to resume from" in train(images, out).err
    assert (out / "model/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["curve.png", "before-after.png", "model/config.json"])
def test_files_that_are_not_a_runs_are_never_replaced(images, tmp_path, name):
    (tmp_path / "out/model" if "/" in name else tmp_path / "out").mkdir(parents=True)
    (tmp_path / "out" / name).write_text("mine")
    result = train(images, tmp_path / "out")
    assert (result.code, "choose another --out" in result.err, (tmp_path / "out" / name).read_text()) == (
        1,
        True,
        "mine",
    )


def test_scale_1_needs_something_to_restore(images, tmp_path):
    result = train(images, tmp_path / "run", "settings.scale=1")
    assert (result.code, "data.degradation=real" in result.err, "--inputs" in result.err) == (1, True, True)
    for path in images.iterdir():
        write(tmp_path / "dark" / path.name, read(path) // 2)
    result = run(*command(images, tmp_path / "run", "settings.scale=1"), "--inputs", tmp_path / "dark")
    assert (result.code, "3 inputs from" in result.err) == (0, True)
