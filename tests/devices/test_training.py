from contextlib import nullcontext
from dataclasses import replace
from functools import partialmethod
from typing import get_args
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.devices import CPU
from attnlayers.training import run as runs
from attnlayers.training.checkpoint import Record
from attnlayers.training.degradation_schemas import RealMix
from attnlayers.training.gan.learner import GanLearner
from attnlayers.training.progress import Reporter
from attnlayers.training.recipe import load_recipe, shipped_recipes
from attnlayers.training.restoration.learner import Learner
from attnlayers.training.restoration.losses.weighted import Losses
from attnlayers.training.restoration.model import acceleration
from attnlayers.training.restoration.model.trainee import Trainee
from attnlayers.training.restoration.optimizers import Optimizers
from attnlayers.training.restoration.sources.folder import batches
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.schemas import Data, LossName

from ..helpers import FIXTURES, noise, run, small, write
from ..training.restoration.runs import TINY, assert_same_run, command, train
from ..training.restoration.test_data import checked
from .watching import Calls, Waits

CUDA = torch.device("cuda")


def learner_of(model, device=CPU, table=None, optimizer=None, dtype=torch.float32, **overrides):
    recipe = load_recipe("mlaan/x4", {"data.batch": 2, "data.patch": 8} | overrides)
    trainee, accelerator = Trainee(model, device), Accelerator()
    losses = Losses(recipe, table, 3, accelerator, device)
    optimizers = Optimizers(trainee, losses.parameters, recipe.optimizer, dtype, optimizer)
    learner = Learner(trainee, losses, optimizers, recipe, accelerator, dtype)
    learner.prepare(*(torch.rand(2, 3, side, side, device=device) for side in (8, 16)), print)
    return learner


def step(learner, weights=None):
    return learner.step(torch.rand(2, 3, 8, 8), torch.rand(2, 3, 16, 16), weights or {"l1": 1}, 0, 1)


@pytest.mark.parametrize(
    ("name", "settings", "blocks", "graphs"),
    [
        ("hat-x2", {"depths": [6] * 6, "window_size": 8}, 42, 4),
        ("mlaan-x2", {"depth": 24}, 24, 1),
    ],
)
def test_a_few_graphs_serve_all_blocks(compiler, name, settings, blocks, graphs, monkeypatch):
    monkeypatch.setattr(acceleration, "trains_natively", lambda block: False)
    (counter, calls), learner = compiler, learner_of(small(name, **settings), compile=True)
    calls.clear()
    step(learner)
    assert (len(calls), counter.frame_count) == (blocks, graphs)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_a_step_never_waits_for_the_device(name, optimizer, untrained_timm):
    losses = dict.fromkeys(get_args(LossName), 1.0)
    overrides = {"loss": losses, "perceptual.model": "test_resnet", "discriminator.width": 4, "optimizer.clip": 1}
    learner = learner_of(small(name), **overrides, **{"optimizer.kind": optimizer})
    with al.attention_backend("sdpa"):
        step(learner, losses)
        with Waits() as waits:
            step(learner, losses)
    assert waits.names == []
    with Waits() as waits:
        float(step(learner))
    assert waits.names == ["__float__"]


@pytest.mark.parametrize("recipe", ["lagan/paper", "lagan/cpu"])
def test_the_gans_step_never_waits_for_the_device(recipe):
    generator = small("lagan")
    pyramid = [torch.rand(1, 3, *size) for size in generator.settings["sizes"]]
    learner = GanLearner(generator, generator.discriminator(), pyramid, load_recipe(recipe))
    with Waits() as waits:
        learner.step(0, 1e-3)
    assert waits.names == []


def test_a_gpus_losses_are_read_once_in_an_interval_and_divergence_is_still_placed(tmp_path):
    class OnGpu(torch.Tensor):
        is_cpu = False

    training = runs.Run(recipe := load_recipe("mlaan/x4"), tmp_path, Accelerator(), CUDA, Reporter(main=False))
    training.record = Record(recipe, {}, "", steps=100)
    training.reporter.start(training.record, tmp_path)
    losses = torch.ones(100).index_fill(0, torch.tensor(44), torch.nan).as_subclass(OnGpu)

    def take_steps():
        for loss in training.steps(losses):
            training.advance(loss, 0.1)

    with Waits() as waits, pytest.raises(ValueError, match="diverged at step 45"):
        take_steps()
    assert waits.names == ["tolist"] * 4  # after steps 1, 20, 40 and 60


def test_the_device_makes_a_batch_with_few_operators_and_without_being_read(images, monkeypatch):
    monkeypatch.setattr(torch, "Generator", lambda device: mock.Mock(manual_seed=lambda seed: None))
    sampler, counts = Sampler(checked(images), 0, RealMix(blur=0.5, noise=0.5, grain=1, webp=0)), []
    loader = batches.Batches(sampler, 3, torch.device("meta"))  # whose tensors have no values to read
    for size in (32, 32, 128):
        settings = Data(patch=8, batch=size, draws=2, prefer="edges", permute_colours=True)
        with Calls() as calls:
            inputs, targets = loader.one(settings, 0)
        assert (inputs.is_meta, inputs.shape, targets.shape) == (True, (size, 3, 8, 8), (size, 3, 16, 16))
        counts.append(len(calls.calls) - 2 * len(calls.of("normal_")))  # each noisy sample has its own seed
    assert counts[2] <= counts[1] + 10 < 400


@pytest.mark.parametrize("mix", [None, RealMix(webp=0.3)])
def test_a_set_that_lives_on_the_device_gives_the_same_batches(tmp_path, monkeypatch, mix):
    write(tmp_path / "a.png", noise(16, 19))
    write(tmp_path / "b.png", noise(40, 30, 1, np.uint16))
    sampler, settings = Sampler(checked(tmp_path), 0, mix), Data(patch=8, batch=32, draws=2)
    expected = batches.Batches(sampler, 3, CPU).one(settings, 0)
    monkeypatch.setattr(batches, "has_own_memory", lambda device: True)
    resident = batches.Batches(sampler, 3, CPU)
    assert all(group.targets.pixels is None for group in resident.reader.read(settings, 0).groups)
    assert_close(resident.one(settings, 0), expected, rtol=0, atol=0)
    monkeypatch.setattr(batches, "free_memory", lambda device: 10_000)
    assert not batches.Batches(sampler, 3, CPU).reader.resident


def test_workers_share_the_index_and_start_no_process_that_would_run_the_users_script_again(images):
    loader = batches.Batches(Sampler(checked(images), 0, RealMix(webp=0.3)), 3, CPU)
    alone, ahead = (load_recipe(str(TINY), {"workers": workers}) for workers in (0, 3))
    before = psutil.Process().children()
    for actual, expected in zip(loader.load(ahead, 2, 12), loader.load(alone, 2, 12), strict=True):
        assert psutil.Process().children() == before
        assert_close(actual, expected, rtol=0, atol=0)


def test_every_tensor_of_a_batch_is_pinned(images, monkeypatch):
    loader = batches.Batches(Sampler(checked(images), 0, RealMix(webp=0.3)), 3, CPU)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    batch = replace(loader.reader, device=CUDA).read(Data(patch=8), 0)
    assert ([group.targets.pixels for group in batch.groups], batch.finished) == (["pinned"], [("pinned", "pinned")])


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if not name.startswith("lagan/")])
def test_on_cuda_each_shipped_recipe_trains_in_bf16_and_compiled(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    recipe, block = load_recipe(name), mock.Mock(spec=["compile"])
    monkeypatch.setattr(acceleration, "trains_natively", lambda block: False)
    assert acceleration.training_dtype(recipe, CUDA, pytest.fail) == torch.bfloat16
    assert acceleration.compile_for_training([block], recipe, CUDA, lambda: None, print)
    block.compile.assert_called_once()


def test_what_the_hardware_cannot_do_is_said_and_left_out(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=broken))
    torch.compiler.reset()
    lines, block, x = [], al.ResidualBlock(4), torch.rand(1, 4, 3, 3)
    assert acceleration.training_dtype(load_recipe("hat/x2"), CUDA, lines.append) == torch.float32
    assert not acceleration.compile_for_training([block], load_recipe("hat/x2"), CUDA, lambda: block(x), lines.append)
    assert ("no fast bf16" in lines[0], "no C compiler" in lines[-1], block(x).shape) == (True, True, x.shape)
    with pytest.raises(ValueError, match=r"no C compiler.*compile=false"):
        acceleration.compile_for_training(
            [block], load_recipe("hat/x2", {"compile": True}), CPU, lambda: block(x), print
        )


def test_the_compilers_trial_leaves_no_trace(images, tmp_path, compiler):
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), al.ResidualBlock(12), nn.PixelShuffle(2))
    for name, setting in (("plain", False), ("compiled", True)):
        al.train(TINY, images, tmp_path / name, model=model, overrides={"compile": setting, "optimizer.kind": "adam"})
    assert_same_run(tmp_path / "plain", tmp_path / "compiled")
    assert compiler[0].frame_count > 0


def test_tf32_is_on_for_the_steps_alone_and_the_run_says_so(images, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "has_tf32", lambda device: True)
    model, seen = small("mlaan-x2"), set()
    model.register_forward_hook(lambda net, *_: seen.add((net.training, torch.backends.cuda.matmul.allow_tf32)))
    al.train(TINY, images, tmp_path / "run", model=model)
    assert (seen, torch.backends.cuda.matmul.allow_tf32) == ({(True, True), (False, False)}, False)
    messages = train(images, tmp_path / "other").err
    assert ("in float32 with TF32 products" in messages, "patches/s" in messages) == (True, True)
    assert "% waiting for data" in messages


def test_the_device_can_be_named(images, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLAYERS_DEVICE", "cuda:99")
    assert "cannot use the device 'cuda:99'" in train(images, tmp_path / "run").err
    assert "on cpu" in run(*command(images, tmp_path / "run"), "--device", "cpu").err


def test_running_out_of_memory_gives_one_line_of_advice_that_works(images, tmp_path, monkeypatch):
    al.save_pretrained(small("lagan"), tmp_path / "gan")
    gan = ["train", FIXTURES / "gan-checkpoint-v1/recipe.toml", "--data", images / "0.png", "--out", tmp_path / "a"]
    for owner, method, arguments, advice in [
        (GanLearner, "step", gan, "lower pyramid.max_side or settings.dim with --set"),
        (
            Learner,
            "step",
            command(images, tmp_path / "b"),
            "add --set accumulate=4 or --set checkpointing=true",
        ),
        (al.LAGAN, "forward", ["sample", tmp_path / "gan", "-o", tmp_path / "c"], "choose a smaller --size"),
    ]:
        with mock.patch.object(owner, method, side_effect=torch.OutOfMemoryError("CUDA out of memory.\nTried")):
            result = run(*arguments)
        assert (result.code, result.err.splitlines()[-1]) == (1, f"error: the GPU is out of memory; {advice}")
    assert run(*gan, "--set=pyramid.max_side=16", "--set=settings.dim=2").code == 0
