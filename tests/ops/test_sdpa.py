"""SDPA leaves its fused kernel silently, so these tests look at what ran."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops
from attnlayers.ops.backends import sdpa_call

from ..devices.watching import Calls
from ..helpers import Recorder
from ..native.libraries import needs_kernels
from .patterns import check_pattern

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


@pytest.mark.usefixtures("_on_sdpa")
@pytest.mark.parametrize(
    ("tiles", "shape"), [(ops.Tiles(2, 2, dilation=2), (1, 2, 4, 4)), (ops.Tiles(None, None, dilation=4), None)]
)
def test_whole_dilated_tiles_share_one_bias(tiles, shape):
    table = shape and torch.randn(ops.table_rows(tiles), 2)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as call:
        ops.attention(*torch.randn(3, 2, 8, 8, 2, 16), tiles, table)
    assert getattr(call.call_args.args[3], "shape", None) == shape


@pytest.mark.usefixtures("_on_sdpa")
def test_sliding_windows_write_each_groups_bias_once():
    with Calls() as calls:
        ops.attention(*torch.randn(3, 1, 32, 32, 2, 4), ops.Sliding(3), torch.randn(25, 2))
    whole_bias = 64 * 2 * 16 * 36  # groups, heads, queries and keys
    readers = {
        name for name, arguments in calls.calls for x in arguments if torch.is_tensor(x) and x.numel() == whole_bias
    }
    assert readers == {"view", "expand"}


@pytest.mark.parametrize("size", [(8, 12), (6, 6), (8, 5)])
@pytest.mark.parametrize("pattern", [ops.Tiles(2, 2, dilation=2), ops.Tiles(2, 2, 0, 1, 2), ops.Sliding(3, 2)], ids=str)
def test_maps_that_whole_groups_fill_and_maps_that_they_just_miss(pattern, size):
    table = torch.randn(ops.table_rows(pattern), 2)
    table[:, 1] = -torch.inf
    check_pattern("sdpa", torch.float32, pattern, torch.randn(3, 2, *size, 2, 4), table, None)


@pytest.mark.parametrize("scores", [1, 500, 10**6])
def test_the_gradient_of_a_learned_bias_in_chunks(scores, monkeypatch):
    monkeypatch.setattr(sdpa_call, "_SCORES_AT_ONCE", scores)
    shapes = [(7, 2, 9, 4), (7, 2, 12, 4), (7, 2, 12, 4), (1, 2, 9, 12)]
    q, k, v, bias = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual, expected = sdpa_call.fused_attention(q, k, v, bias=bias, scale=0.7), (0.7 * q @ k.mT + bias).softmax(-1) @ v
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (actual, expected)))
