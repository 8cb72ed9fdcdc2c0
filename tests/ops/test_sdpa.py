"""SDPA leaves its fused kernel silently, so these tests look at what ran."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al
from attnlayers.ops.backends import sdpa_call

from ..helpers import Recorder
from ..native.libraries import needs_kernels

FUSED = "aten._scaled_dot_product_flash_attention_for_cpu"
SOFTMAX_LAYERS = [al.MLAW, al.WindowAttention, partial(al.WindowAttention, shift=True), al.OCA, al.ACMSA]


@pytest.fixture
def _on_sdpa():
    with al.attention_backend("sdpa"):
        yield


@pytest.fixture(params=["sdpa", pytest.param("native", marks=needs_kernels)])
def _on_each_kernel(request):
    with al.attention_backend(request.param):
        yield


@pytest.mark.usefixtures("_on_sdpa")
@pytest.mark.parametrize("layer", SOFTMAX_LAYERS)
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("bf16", [True, False])
def test_only_the_fused_kernel_runs(layer, grad, bf16):
    inputs = [torch.randn(2, 48, 37, 20)] + [torch.rand(2, 740, 8)] * (layer is al.ACMSA)
    with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=bf16), Recorder() as recorder:
        layer(48)(*inputs)
    assert FUSED in recorder.operators
    assert not [name for name in recorder.operators if "softmax" in name or "bmm" in name or "roll" in name]


@pytest.mark.usefixtures("_on_each_kernel")
@pytest.mark.parametrize("kernel", ["softmax", "additive"])
def test_mlaw_at_512_makes_nothing_larger_than_its_projection(kernel):
    x = torch.randn(1, 64, 512, 512)
    with torch.no_grad(), Recorder() as recorder:
        al.MLAW(64, kernel=kernel)(x)
    assert recorder.largest <= 3 * x.numel()  # the rows' scores alone would be 16 times the input


@pytest.mark.usefixtures("_on_each_kernel")
@pytest.mark.parametrize("layer", SOFTMAX_LAYERS[:4])
def test_training_keeps_no_scores(layer):
    x = torch.randn(2, 16, 128, 128, requires_grad=True)
    with Recorder() as recorder:
        layer(16)(x).sum().backward()
    assert recorder.largest <= 3 * x.numel()  # the windows' scores would be 16 to 144 times the input


@pytest.mark.parametrize("scores", [1, 500, 10**6])
def test_the_gradient_of_a_learned_bias_in_chunks(scores, monkeypatch):
    monkeypatch.setattr(sdpa_call, "_SCORES_AT_ONCE", scores)
    shapes = [(7, 2, 9, 4), (7, 2, 12, 4), (7, 2, 12, 4), (1, 2, 9, 12)]
    q, k, v, bias = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual, expected = sdpa_call.fused_attention(q, k, v, bias=bias, scale=0.7), (0.7 * q @ k.mT + bias).softmax(-1) @ v
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (actual, expected)))
