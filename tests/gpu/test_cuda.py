"""What only a GPU can show: ``make test-gpu``. With ``ATTNLAYERS_TEST_GPU=cpu``, they are rehearsed on the CPU."""

import copy
import json
import os
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD
from torch.testing import assert_close

import attnlayers as al
from attnlayers.devices import CPU, float32_precision
from attnlayers.training.checkpoint import CHECKPOINT
from attnlayers.training.degradation_schemas import RealMix
from attnlayers.training.restoration.sources.folder import batches
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.schemas import Data

from ..devices.test_training import learner_of
from ..helpers import FIXTURES, noise, randomise, read, run, small, write
from ..ops.parity import check_backend, every_neighbourhood
from ..training.restoration.runs import command, interrupt_at
from ..training.restoration.test_data import checked

DEVICE = os.environ.get("ATTNLAYERS_TEST_GPU", "cuda")
IS_REHEARSAL = DEVICE == "cpu"
DTYPES = [torch.float32] if IS_REHEARSAL else [torch.float32, torch.float16, torch.bfloat16]

pytestmark = pytest.mark.skipif(not IS_REHEARSAL and not torch.cuda.is_available(), reason="needs a CUDA device")
every_backend = pytest.mark.parametrize("backend", ["sdpa"] if IS_REHEARSAL else ["sdpa", "triton"])


@pytest.fixture
def _fused_and_exact():
    """Without the math kernel to fall back on, SDPA raises instead of silently building the scores."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]), float32_precision(tf32=False):
        yield


@pytest.fixture
def images(tmp_path):
    for seed in range(3):
        write(tmp_path / f"images/{seed}.png", noise(40, 48, seed=seed))
    return tmp_path / "images"


@contextmanager
def waiting_is_an_error():
    set_mode = (lambda mode: None) if IS_REHEARSAL else torch.cuda.set_sync_debug_mode
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@every_backend
@every_neighbourhood
@pytest.mark.usefixtures("_fused_and_exact")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_outputs_and_gradients_equal_the_oracles(backend, dtype, name, dim, settings, size):
    check_backend(backend, DEVICE, dtype, name, dim, settings, size)


@every_backend
def test_under_torch_compile(backend):
    torch.compiler.reset()
    wrap = partial(torch.compile, fullgraph=True, backend="eager" if IS_REHEARSAL else "inductor")
    settings = {"num_heads": 2, "window_size": 8, "shift": True}
    check_backend(backend, DEVICE, torch.bfloat16, "WindowAttention", 60, settings, (16, 24), wrap)


@every_backend
@pytest.mark.usefixtures("_fused_and_exact")
def test_more_windows_than_a_grid_axis_holds(backend):
    layer, x = al.WindowAttention(8, window_size=2, device=DEVICE), torch.randn(1, 8, 600, 600, device=DEVICE)
    with al.attention_backend(backend):
        assert_close(layer(x)[..., -4:, :], layer(x[..., -4:, :]))


@every_backend
@pytest.mark.parametrize("name", ["mlaan-x2", "mlaan-softmax-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_upscale_equals_the_cpus(backend, name):
    model, image = small(name), torch.rand(3, 40, 70)
    expected = al.upscale(model, image, tile=32)
    with al.attention_backend(backend):
        assert_close(al.upscale(model.to(DEVICE), image, tile=32), expected, rtol=0, atol=1e-3)


def test_a_16_bit_image_is_exact_with_pytorchs_default_flags():
    model, image = randomise(small("carn-x2", dim=64), 0.02), noise(40, 40, 4, np.uint16)
    expected = al.upscale(model, image).astype(int)
    assert np.abs(al.upscale(model.to(DEVICE), image) - expected).max() <= 1


def test_a_folder_is_upscaled_as_on_the_cpu(images, tmp_path):
    for name, device in (("expected", "cpu"), ("actual", DEVICE)):
        options = ["--device", device, "--precision", "float32", "--scale", 2]
        assert run("upscale", images, "-o", tmp_path / name, *options).code == 0
    for path in (tmp_path / "expected").glob("*.png"):
        assert np.abs(read(path).astype(int) - read(tmp_path / "actual" / path.name)).max() <= 1


@every_backend
@pytest.mark.parametrize("precision", ["float32", "fp16"])
def test_compiled_upscaling_and_scoring_give_what_the_cpu_gives(backend, precision, images, tmp_path):
    al.save_pretrained(small("hat-x2"), net := tmp_path / "net")
    torch.compiler.reset()
    ways = {"expected": ["--device=cpu"], "actual": [f"--device={DEVICE}", f"--backend={backend}"]}
    ways["actual"] += [] if IS_REHEARSAL else ["--compile"]
    scores = []
    for (name, options), each in zip(ways.items(), ("float32", precision), strict=True):
        result = run(
            "upscale", images, "-o", tmp_path / name, "--model", net, "--tile=32", "--precision", each, *options
        )
        assert result.code == 0, result.err
        scores.append(json.loads(run("eval", net, images, "--json", *options).out)["psnr"])
    assert np.abs(read(tmp_path / "expected/0.png").astype(int) - read(tmp_path / "actual/0.png")).max() <= 1
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


@every_backend
@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2"])
def test_a_step_in_fp16_has_the_gradients_of_float32(backend, name):
    model, device, steps = small(name), torch.device(DEVICE), []
    batch = [torch.rand(2, 3, side, side, device=device) for side in (8, 16)]
    for dtype in (torch.float32, torch.float16):
        learner = learner_of(
            copy.deepcopy(model), device, None, partial(SGD, lr=1), dtype, compile=False, backend=backend
        )
        before = parameters_to_vector(learner.model.parameters())
        learner.step(*batch, {"l2": 0.01}, 0, 1)
        steps.append(parameters_to_vector(learner.model.parameters()) - before)
    assert (steps[1] - steps[0]).norm() < 0.03 * steps[0].norm()


@pytest.mark.parametrize("resident_share", [0, batches.RESIDENT_SHARE])
def test_batches_are_the_cpus(images, monkeypatch, resident_share):
    monkeypatch.setattr(batches, "RESIDENT_SHARE", resident_share)
    write(images / "deep.png", noise(40, 40, 1, np.uint16))
    sampler = Sampler(checked(images), 0, RealMix(blur=0.5, noise=0))  # noise comes from the device's generator
    settings = Data(patch=8, batch=64, draws=2, permute_colours=True)
    actual, expected = (batches.Batches(sampler, 3, device).one(settings, 0) for device in (torch.device(DEVICE), CPU))
    assert_close(actual[1].cpu(), expected[1])
    assert (actual[0].cpu() - expected[0]).abs().mean() < 0.5 / 255  # rounding can move a JPEG coefficient by a step


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_an_ordinary_step_never_waits_for_the_device(name, images):
    device = torch.device(DEVICE)
    learner = learner_of(small(name), device, **{"optimizer.kind": "muon", "optimizer.clip": 1, "compile": False})
    loader = batches.Batches(Sampler(checked(images), 0, RealMix(blur=0.5, noise=0.5)), 3, device)

    def step(index):
        return learner.step(*loader.one(Data(patch=8, batch=32, draws=2), index), {"l1": 1}, index, 1)

    step(0)
    with waiting_is_an_error():
        loss = step(1)
    assert loss.isfinite()


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_training_has_its_fast_defaults_and_resumes(images, tmp_path, monkeypatch, precision):
    arguments = [*command(images, tmp_path / "run", "workers=1", f"precision={precision}"), "--device", DEVICE]
    interrupt_at(monkeypatch, 3)
    assert run(*arguments).code == 130
    result = run(*arguments)
    assert (result.code, "Resuming at step 2" in result.err, f"on {DEVICE}" in result.err) == (0, True, True)
    assert ("compiled" in result.err) == (not IS_REHEARSAL)


@pytest.mark.parametrize("setting", ["false"] if IS_REHEARSAL else ["true", "cuda-graphs"])
def test_compiled_training_learns_what_eager_training_learns(images, tmp_path, setting):
    common = ["precision=float32", "optimizer.kind=adam", "optimizer.lr=1e-3", "settings.depth=2", "workers=0"]
    for name, value in (("eager", "false"), ("compiled", setting)):
        assert run(*command(images, tmp_path / name, *common, f"compile={value}"), "--device", DEVICE).code == 0
    key = "optimizer/blocks.0.fem.expand.mix.weight/exp_avg"
    expected, actual = (load_file(tmp_path / name / CHECKPOINT)[key] for name in ("eager", "compiled"))
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("attention", ["linear", "self"])
def test_the_gan_trains_and_draws_what_the_cpu_draws(attention, tmp_path):
    recipe, image = FIXTURES / "gan-checkpoint-v1/recipe.toml", write(tmp_path / "a.png", noise(40, 40))
    options = ["--device", DEVICE, f"--set=settings.attention={attention}"]
    result = run("train", recipe, "--data", image, "--out", tmp_path / "run", *options)
    assert (result.code, f"on {DEVICE}" in result.err) == (0, True)
    model = al.from_pretrained(tmp_path / "run/model")
    assert_close(model.sample(seed=0), model.to(DEVICE).sample(seed=0).cpu(), rtol=0, atol=1e-3)
