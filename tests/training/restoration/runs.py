"""Training at a tiny size."""

import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint
from attnlayers.training.restoration.learner import Learner

from ...helpers import FIXTURES, run

TINY = FIXTURES / "checkpoint-v1" / "recipe.toml"


def command(images, out, *overrides, recipe=TINY):
    return ["train", recipe, "--data", images, "--out", out, *(f"--set={each}" for each in overrides)]


def train(*arguments, **options):
    return run(*command(*arguments, **options))


def tiny(seed=0, channels=3, kind=nn.Sequential):
    """An x2 network of one convolution."""
    torch.manual_seed(seed)
    return kind(nn.Conv2d(channels, 4 * channels, 3, padding=1), nn.PixelShuffle(2))


def fit(model, data, out, overrides=None, **arguments):
    """Six steps with batches of four, and a validation after every second."""
    settings = {"steps": 6, "validate_every": 2} | ({} if "optimizer" in arguments else {"optimizer.lr": 0.01})
    return al.train("finetune", data, out, model=model, overrides=settings | (overrides or {}), **arguments)


def assert_resumes_exactly(run, tmp_path, monkeypatch):
    """``run`` trains in the folder that it is given."""
    run(tmp_path / "whole")
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken")
    assert load_checkpoint(tmp_path / "broken" / CHECKPOINT)[0].step == 2
    run(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def scores_of(run):
    return [score.psnr for score in load_checkpoint(run / CHECKPOINT)[0].scores]


def on_two_processes(script, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", *options, script]
    done = subprocess.run(launch, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def interrupt_at(monkeypatch, stop):
    step = Learner.step

    def interrupted(self, inputs, targets, loss, index, rate):
        if index == stop:
            monkeypatch.setattr(Learner, "step", step)
            raise KeyboardInterrupt
        return step(self, inputs, targets, loss, index, rate)

    monkeypatch.setattr(Learner, "step", interrupted)


def assert_same_run(first, second, tolerance=0):
    for name in (CHECKPOINT, "model/model.safetensors"):
        assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=tolerance)
