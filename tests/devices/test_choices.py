"""Choosing the device, the backend and what is compiled."""

import json
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import attnlayers as al
from attnlayers import acceleration, devices
from attnlayers.imaging.upscaling import runner

from ..helpers import Recorder, noise, read, run, small, write
from ..training.restoration.runs import command

CUDA = torch.device("cuda")


@pytest.fixture
def net(tmp_path):
    al.save_pretrained(small("hat-x2", depths=[1]), tmp_path / "net")  # two blocks: a HAB and an OCAB
    return tmp_path / "net"


def test_a_gpu_that_cannot_run_a_kernel_is_passed_over_unless_it_is_named(images, tmp_path, monkeypatch):
    def ones(*size, device=None, ones=torch.ones, **options):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")
        return ones(*size, device=device, **options)

    monkeypatch.delenv(devices.DEVICE_VARIABLE, raising=False)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(devices, "preferred_device", lambda name: "cuda")
    for arguments in (["info"], command(images, tmp_path / "run", "steps=1")):
        result = run(*arguments)
        assert (result.code, "Using the CPU" in result.err, "no kernel image" in result.err) == (0, True, True)
    with pytest.raises(ValueError, match=r"no kernel image is available$"):
        devices.resolve_device("cuda")
    monkeypatch.setenv(devices.DEVICE_VARIABLE, "cuda")
    with pytest.raises(ValueError, match="cannot use the device 'cuda'"):
        devices.resolve_device()


@pytest.mark.parametrize(("built_for", "is_said"), [(None, True), (CUDA, False)])
def test_info_says_when_torch_has_no_gpu_support(built_for, is_said, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: built_for)
    monkeypatch.setenv(devices.DEVICE_VARIABLE, "cpu")
    assert ("has no GPU support" in run("info").out) == is_said


@pytest.mark.parametrize(("chip", "has_bf16"), [("gfx1030", False), ("gfx90a:xnack-", True), ("gfx1100", True)])
def test_an_amd_gpu_gets_bf16_by_its_chip_and_not_by_its_capability(chip, has_bf16, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    properties = SimpleNamespace(gcnArchName=chip, major=10, minor=3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert (devices.has_fast_bf16(CUDA), devices.has_tf32(CUDA)) == (has_bf16, False)


def test_each_command_takes_a_backend_and_refuses_one_that_cannot_run_in_one_line(images, net, tmp_path):
    def commands(backend):
        yield ["upscale", images / "0.png", "-o", tmp_path / f"{backend}.png", "--model", net, "--backend", backend]
        yield ["eval", net, images, "--backend", backend]
        yield command(images, tmp_path / backend, "steps=1", "model=mlaan-softmax-x2", f"backend={backend}")

    for arguments in commands("sdpa"):
        with Recorder() as recorder:
            assert run(*arguments).code == 0
        assert "aten._scaled_dot_product_flash_attention_for_cpu" in recorder.operators
    pytest.importorskip("triton")
    with mock.patch("attnlayers.ops.backends.triton.operator._INTERPRETED", False):
        for arguments in commands("triton"):
            result = run(*arguments)
            assert (result.code, "needs tensors on a CUDA device" in result.err.splitlines()[-1]) == (1, True)


def test_upscale_compiles_once_for_the_main_tile_and_runs_the_others_eagerly(compiler, net, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "has_own_memory", lambda device: True)  # so that tiles would run in batches
    for name, width in (("a", 70), ("b", 40)):
        write(tmp_path / f"in/{name}.png", noise(40, width))
    (counter, calls), arguments = compiler, ["upscale", tmp_path / "in", "--model", net, "--tile=32"]
    assert (run(*arguments, "-o", tmp_path / "eager").code, counter.frame_count) == (0, 0)
    assert "Compiling" in run(*arguments, "-o", tmp_path / "compiled", "--compile").err
    whole_tiles = 1 + 3 + 1  # the trial's, and those of each image's first row
    assert (counter.frame_count, len(calls)) == (2, 2 * whole_tiles)
    assert abs(read(tmp_path / "compiled/a.png").astype(int) - read(tmp_path / "eager/a.png")).max() <= 1


def test_eval_compiles_once_for_the_main_size(compiler, net, tmp_path):
    for name, width in enumerate((32, 33, 40)):
        write(tmp_path / f"set/{name}.png", noise(32, width))
    results = [run("eval", net, tmp_path / "set", "--json", flag).out for flag in ("--no-compile", "--compile")]
    assert (compiler[0].frame_count, len(compiler[1])) == (2, 2 * (1 + 2))
    assert json.loads(results[1])["psnr"] == pytest.approx(json.loads(results[0])["psnr"], abs=1e-4)


@pytest.mark.parametrize(
    ("on_gpu", "tiles", "wanted", "is_compiled"),
    [(True, 2000, None, True), (True, 1000, None, False), (False, 2000, None, False), (True, 2000, False, False)],
)
def test_only_a_long_job_on_a_gpu_is_compiled_unasked(on_gpu, tiles, wanted, is_compiled):
    block, weights = mock.Mock(spec=["compile"]), SimpleNamespace(numel=lambda: 20_000_000, is_cuda=on_gpu)
    hat = SimpleNamespace(parameters=lambda: [weights], repeated_blocks=lambda: [block])
    inputs = Counter({(256, 256): tiles, (8, 8): 10_000})
    with acceleration.compiled_for_job(hat, inputs, wanted, lambda sides: None, print) as sides:
        assert (sides, block.compile.called) == (((256, 256), True) if is_compiled else (None, False))
    for call in block.compile.call_args_list:
        assert call.kwargs["options"].keys() <= set(torch._inductor.list_options())


def test_a_compiler_that_fails_stops_only_a_job_that_asked_for_it(images, net, tmp_path, monkeypatch):
    def compile_wrongly(block, **options):
        block.forward = mock.Mock(side_effect=RuntimeError("no C compiler"))

    monkeypatch.setattr(nn.Module, "compile", compile_wrongly)
    monkeypatch.setattr(acceleration, "WORK_THAT_REPAYS_COMPILING", 0)
    arguments = ["upscale", images / "0.png", "-o", tmp_path / "large.png", "--model", net]
    result = run(*arguments, "--compile")
    assert (result.code, "(no C compiler); leave out --compile" in result.err) == (1, True)
    result = run(*arguments)
    assert (result.code, "without compilation, which failed: no C compiler" in result.err) == (0, True)
