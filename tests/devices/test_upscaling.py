"""The path that upscaling takes on a GPU, run on the CPU."""

import threading

import numpy as np
import pytest
import torch

import attnlayers as al
from attnlayers.imaging.upscaling import file_to_file, runner

from ..helpers import noise, randomise, read, run, small, write


@pytest.fixture
def as_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(runner, "has_own_memory", lambda device: True)


def watched(model):
    shapes = []
    model.register_forward_pre_hook(lambda module, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize(("channels", "dtype"), [(3, np.uint8), (1, np.uint16), (4, np.uint8)])
def test_batches_of_tiles_give_what_single_tiles_give(as_gpu, channels, dtype, ensemble):
    model, image = randomise(small("mlaan-x2", depth=1), 0.05), noise(40, 90, channels, dtype)
    if channels == 4:
        image[:, :40, 3], image[:, 60:, 3] = 0, 255  # tiles that are clear, mixed and solid
    expected = al.upscale(model, image, tile=32, precision="float32", ensemble=ensemble)
    as_gpu()
    shapes = watched(model)
    actual = al.upscale(model, image, tile=32, precision="float32", ensemble=ensemble)
    assert np.abs(actual.astype(int) - expected).max() <= 1
    assert max(shape[0] for shape in shapes) == 4


def test_running_out_of_memory_shrinks_the_batch_before_the_tiles(as_gpu):
    model = small("mlaan-x2")

    def fail_on_batches(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.register_forward_pre_hook(fail_on_batches)
    expected = al.upscale(model, noise(40, 90), tile=32)
    as_gpu()
    assert (al.upscale(model, noise(40, 90), tile=32) == expected).all()


def test_each_memory_has_its_own_budget(as_gpu, monkeypatch):
    as_gpu()
    shape, lines = (600, 600, 3), []
    on_gpu = runner.Upscaler(small("mlaan-x2").to("meta"), memory=20_000_000, report=lines.append)
    free = {"cpu": 10**10, "meta": 10**10}
    monkeypatch.setattr(runner, "free_memory", lambda device: free[device.type])
    assert (on_gpu.plan(shape, 0).tile, lines) == (256, [])  # although a tile's activations alone take 150 MB
    free["meta"] = 10**8
    assert on_gpu.plan(shape, 0).tile < 256
    free["meta"] = 10**6
    with pytest.raises(MemoryError, match="needed on meta"):
        on_gpu.plan(shape, 0)


def test_float32_is_not_tf32(tmp_path):
    model, seen = small("mlaan-x2"), []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    al.upscale(model, noise(8, 8, 3, np.uint16))
    al.evaluate(model, write(tmp_path / "a.png", noise(32, 32)).parent)
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False, False], True)


def test_an_image_is_encoded_while_the_next_is_enlarged(as_gpu, tmp_path, monkeypatch):
    al.save_pretrained(small("mlaan-x2"), tmp_path / "net")
    for index in range(3):
        write(tmp_path / f"in/{index}.png", noise(12, 12, seed=index))
    assert run("upscale", tmp_path / "in", "-o", tmp_path / "alone", "--model", tmp_path / "net").code == 0

    enlarge, encode, started = runner.Upscaler.run, file_to_file.encode, threading.Semaphore(0)

    def announce(*arguments):
        started.release()
        enlarge(*arguments)

    def encode_once_the_next_has_started(image, metadata, partial, path):
        for _ in range({"0": 2, "1": 1, "2": 0}[path.stem]):
            assert started.acquire(timeout=20)
        if path.stem == "1":
            raise OSError("a fault of this file alone")
        return encode(image, metadata, partial, path)

    as_gpu()
    monkeypatch.setattr(runner.Upscaler, "run", announce)
    monkeypatch.setattr(file_to_file, "encode", encode_once_the_next_has_started)
    result = run("upscale", tmp_path / "in", "-o", tmp_path / "out", "--model", tmp_path / "net")
    assert (result.code, "2 written, 0 skipped as finished, 1 failed" in result.err) == (1, True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".attnlayers-finished", "0.png", "2.png"]
    assert all((read(tmp_path / "out" / name) == read(tmp_path / "alone" / name)).all() for name in ("0.png", "2.png"))
