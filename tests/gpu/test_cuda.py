"""What only a GPU can show: ``make test-gpu``."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import attnlayers as al

from ..helpers import FIXTURES, noise, run, small, write
from ..ops.parity import check_backend, every_neighbourhood

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
every_backend = pytest.mark.parametrize("backend", ["sdpa", "triton"])


@pytest.fixture(autouse=True)
def _fused_and_exact():
    """Without the math kernel to fall back on, SDPA raises instead of silently building the scores."""
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@every_backend
@every_neighbourhood
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_outputs_and_gradients_equal_the_oracles(backend, dtype, name, dim, settings, size):
    check_backend(backend, "cuda", dtype, name, dim, settings, size)


@every_backend
def test_under_torch_compile(backend):
    torch.compiler.reset()
    settings, wrap = {"num_heads": 2, "window_size": 8, "shift": True}, partial(torch.compile, fullgraph=True)
    check_backend(backend, "cuda", torch.bfloat16, "WindowAttention", 60, settings, (16, 24), wrap)


@every_backend
def test_more_windows_than_a_grid_axis_holds(backend):
    layer, x = al.WindowAttention(8, window_size=2, device="cuda"), torch.randn(1, 8, 600, 600, device="cuda")
    with al.attention_backend(backend):
        assert_close(layer(x)[..., -4:, :], layer(x[..., -4:, :]))


@every_backend
@pytest.mark.parametrize("name", ["mlaan-x2", "mlaan-softmax-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_upscale_equals_the_cpus(backend, name):
    model, image = small(name), torch.rand(3, 40, 37)
    expected = al.upscale(model, image, tile=32)
    with al.attention_backend(backend):
        assert_close(al.upscale(model.cuda(), image, tile=32), expected, rtol=0, atol=1e-3)


def test_training(tmp_path):
    write(tmp_path / "images/a.png", noise(40, 40))
    recipe = FIXTURES / "checkpoint-v1/recipe.toml"
    result = run("train", recipe, "--data", tmp_path / "images", "--out", tmp_path / "run", "--set", "precision=bf16")
    assert (result.code, "on cuda" in result.err) == (0, True)


@pytest.mark.parametrize("attention", ["linear", "self"])
def test_the_gan_trains_and_draws_what_the_cpu_draws(attention, tmp_path):
    recipe, image = FIXTURES / "gan-checkpoint-v1/recipe.toml", write(tmp_path / "a.png", noise(40, 40))
    result = run("train", recipe, "--data", image, "--out", tmp_path / "run", f"--set=settings.attention={attention}")
    assert (result.code, "on cuda" in result.err) == (0, True)
    model = al.from_pretrained(tmp_path / "run/model")
    assert_close(model.sample(seed=0), model.cuda().sample(seed=0).cpu(), rtol=0, atol=1e-3)
