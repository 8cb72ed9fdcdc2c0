"""Which backend takes a call, and what is refused."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attnlayers as al
from attnlayers import ops
from attnlayers.fused.fuse import fused_view
from attnlayers.ops.backends.native import arguments, library

from ..helpers import operators_of
from ..native.libraries import needs_kernels

NATIVE, SDPA = "attnlayers.attention", "aten._scaled_dot_product_flash_attention_for_cpu"


def maps(**factory):
    return torch.randn(3, 2, 9, 6, 2, 4, **factory).unbind()


@needs_kernels
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, NATIVE), (torch.bfloat16, NATIVE), (torch.float16, SDPA), (torch.float64, SDPA)],
)
def test_each_call_gets_the_best_backend_that_can_take_it(dtype, expected, grad):
    ran = operators_of(ops.attention, *maps(dtype=dtype, requires_grad=grad), ops.windows(4))
    assert ran & {NATIVE, SDPA} == {expected}


def test_without_the_kernels_everything_runs_on_pytorch(monkeypatch):
    monkeypatch.setattr(library, "active", None)
    monkeypatch.setattr(library, "passed_over", dict.fromkeys(library.INSTRUCTION_SETS, "its kernels were not built"))
    with torch.no_grad():
        ran = operators_of(al.fuse(torch.nn.Sequential(al.MLAAB(8), al.HAB(8))), torch.randn(1, 8, 5, 5))
    assert SDPA in ran
    assert not [name for name in ran if name.startswith("attnlayers.")]
    with pytest.raises(RuntimeError, match=r"native backend cannot run: .*not built"), al.attention_backend("native"):
        pass


@needs_kernels
def test_a_forced_backend_gives_its_reason_and_does_not_fall_back():
    with al.attention_backend("native"):
        with pytest.raises(RuntimeError, match=r"the native backend cannot run: it does not take torch\.float64"):
            ops.attention(*maps(dtype=torch.float64), ops.ROWS)
        with pytest.raises(RuntimeError, match="only under vmap without gradients"):
            torch.func.grad(lambda q: ops.attention(q, q, q, ops.ROWS).sum())(maps()[0])
        assert al.count_cost(al.OCA(8), (1, 8, 4, 4)).multiply_adds > 0
    with al.attention_backend("sdpa"):
        assert al.MLAAB(8, kernel="additive")(torch.randn(1, 8, 3, 3)).isfinite().all()  # these choose for themselves
    with pytest.raises(ValueError, match="did you mean 'native'"), al.attention_backend("nativ"):
        pass


@needs_kernels
def test_self_attention_goes_through_the_seam():
    layer, x = al.SelfAttention(8), torch.randn(1, 8, 4, 4)
    assert NATIVE in operators_of(layer, x)
    with al.attention_backend("sdpa"):
        assert SDPA in operators_of(layer, x)


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
@pytest.mark.parametrize(
    "neighbourhood",
    [ops.Tiles(None, 4), ops.Tiles(4, None), ops.WHOLE, ops.Categories(torch.zeros(2, 54).long(), 4)],
    ids=lambda each: str(each)[:30],
)
def test_a_bias_that_cannot_be_applied_is_an_error(backend, neighbourhood):
    with al.attention_backend(backend), pytest.raises(ValueError, match="a bias table needs"):
        ops.attention(*maps(), neighbourhood, torch.zeros(49, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attention(*maps(), ops.windows(4), torch.zeros(81, 2)), r"shape \(49, 2\), not \(81, 2\)"),
        (lambda: ops.attention(*maps(), ops.Overlapping(4, 1), torch.zeros(81, 1)), r"shape \(81, 2\)"),
        (lambda: ops.attention(*maps()[:2], torch.zeros(2, 9, 5, 2, 4), ops.ROWS), "a value for each key"),
        (lambda: ops.attention(maps()[0][:, :4], *maps()[1:], ops.ROWS), "only ops.WHOLE takes two sizes"),
        (lambda: ops.attention(*maps(), (4, 4)), "expected a neighbourhood"),
        (lambda: ops.attention(*maps(), ops.ROWS, mask=torch.ones(2, 9, 6)), "boolean mask"),
        (lambda: ops.attention(*maps(), ops.ROWS, mask=torch.ones(9, 6).bool()), r"\(2, 9, 6\), not"),
        (lambda: ops.Sliding(4), "use 3 or 5"),
        (lambda: ops.Tiles(4, 4, dilation=0), "dilation must be"),
        (lambda: ops.attention(*maps(), ops.Categories(torch.zeros(2, 53).long(), 4)), "labels of shape"),
        (lambda: ops.additive_context(*maps(), ops.Overlapping(4, 1)), "not over Overlapping"),
        (lambda: ops.linear_attention(maps()[0], *torch.zeros(2, 2, 7, 5)), r"\(heads, S, d\), not"),
        (lambda: ops.additive_context(*maps(), ops.ROWS), "logits with a d of 1"),
        (lambda: ops.shift_channels(maps()[0]), r"\(B, H, W, C\), not"),
        (lambda: ops.Tiles(0, 4), "height of a tile must be an integer from 1"),
        (lambda: ops.Tiles(4, 4, 4, 0), "less than a side"),
        (lambda: ops.Overlapping(4, -1), "reach must be an integer from 0"),
        (lambda: arguments.dense("weight", torch.zeros(3, 2).T, (2, 3)), "must be contiguous"),
        (lambda: arguments.dense("weight", torch.zeros(2, 3).double(), (2, 3)), "must be torch.float32"),
        (lambda: arguments.maps("x", torch.zeros(1, 4, 4, 2)[:, :, :3], (1, 4, 3, 2)), "evenly spaced"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "sdpa"])
def test_second_derivatives_equal_the_references(backend):
    leaves = [*maps(requires_grad=True), torch.randn(49, 2, requires_grad=True)]

    def second_derivatives(name):
        with al.attention_backend(name):
            out = ops.attention(*leaves[:3], ops.windows(4, 2), leaves[3])
            slopes = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
            return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    assert_close(second_derivatives(backend), second_derivatives("reference"), rtol=1e-4, atol=1e-4)


def test_forward_mode_derivatives_are_not_dropped():
    layer, (x, direction) = al.MLAAB(8), torch.randn(2, 1, 8, 5, 6)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        out = fused_view(layer)(torch.autograd.forward_ad.make_dual(x, direction))
        tangent = torch.autograd.forward_ad.unpack_dual(out).tangent
    layer, x, step = layer.double(), x.double(), 1e-6 * direction.double()
    assert_close(tangent, ((layer(x + step) - layer(x - step)) / 2e-6).float(), rtol=1e-3, atol=1e-4)


def test_make_fx_records_the_plain_form():
    graph = make_fx(al.fuse(al.MLAAB(8)))(torch.randn(1, 8, 5, 5)).code
    assert "softmax" in graph
    assert not re.search("ops.attnlayers|scaled_dot", graph)


@needs_kernels
@pytest.mark.parametrize("layer", [lambda: al.WindowAttention(8, window_size=4, shift=True), lambda: al.MLAW(16)])
def test_the_flop_counter_sees_the_kernel_as_count_cost_does(layer):
    layer = layer()
    x = torch.randn(2, layer.proj.in_features, 11, 13)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        layer(x)
    assert torch.ops.attnlayers.attention in counter.get_flop_counts()["Global"]
    assert counter.get_total_flops() == 2 * al.count_cost(layer, x.shape).multiply_adds


@needs_kernels
def test_the_operator_is_registered_correctly():
    inputs = (
        *(x.clone().requires_grad_() for x in maps()),
        torch.randn(49, 2, requires_grad=True),
        torch.rand(2, 9, 6) < 0.7,
        *[None] * 3,
        "tiles",
        [4, 4, 2, 2, 1],
        0.5,
    )
    assert set(torch.library.opcheck(torch.ops.attnlayers.attention.default, inputs).values()) == {"SUCCESS"}
