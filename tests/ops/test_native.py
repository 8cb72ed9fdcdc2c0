"""The kernels of additive attention, linear attention and the shift: as operators, and on many threads."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attnlayers as al
from attnlayers import ops
from attnlayers.ops.backends.native import library

from ..helpers import gradients, operators_of
from ..native.libraries import needs_kernels, running_on
from ..native.test_interface import stages, uneven  # noqa: F401

pytestmark = needs_kernels
LAYERS = {
    "additive_context": lambda: al.MLAW(4, kernel="additive", head_split=(1, 1, 2)),
    "linear_attention": lambda: al.LinearAttention(4, num_slots=3, num_heads=2),
    "shift": lambda: al.ShiftConv(5, 4),
}


def with_gradients(layer, batch, side):
    torch.manual_seed(0)
    x = torch.randn(batch, layer.dim, side, side, requires_grad=True)
    out = layer(x)
    return out, *gradients(out, [x, *layer.parameters()])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("bf16", [False, True])
def test_plain_layers_run_on_the_kernels(name, bf16):
    with torch.autocast("cpu", enabled=bf16):
        assert f"attnlayers.{name}" in operators_of(with_gradients, LAYERS[name](), 1, 5)


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        ("additive_context", [(2, 5, 7, 2, 3), (2, 5, 7, 2, 3), (2, 5, 7, 2, 1)], [[4, 3, 1, 2]]),
        ("linear_attention", [(2, 5, 7, 2, 3), (2, 4, 3), (2, 4, 3)], [None]),
        ("shift", [(2, 5, 7, 11)], [-1]),
    ],
)
def test_the_operators_are_registered_correctly(name, shapes, settings):
    inputs = (*(torch.randn(shape, requires_grad=True) for shape in shapes), *settings)
    assert set(torch.library.opcheck(getattr(torch.ops.attnlayers, name).default, inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_vectorised_hessian_equals_the_references(name):
    def hessian(backend):
        with al.attention_backend(backend):
            return torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x, vectorize=True)

    layer = LAYERS[name]()
    x = torch.randn(1, layer.dim, 2, 3)
    assert_close(hessian("native"), hessian("reference"), rtol=1e-3, atol=1e-4)


def test_a_gradient_penalty_behind_a_leaky_relu_equals_the_references():
    def penalty_gradients(backend):
        with al.attention_backend(backend):
            (slope,) = torch.autograd.grad(torch.nn.functional.leaky_relu(layer(x)).sum(), x, create_graph=True)
            return torch.autograd.grad((slope.norm(dim=1) - 1).square().sum(), [x, *layer.parameters()])

    layer, x = LAYERS["linear_attention"](), torch.randn(2, 4, 9, 10, requires_grad=True)
    assert_close(penalty_gradients("native"), penalty_gradients("reference"), rtol=1e-4, atol=1e-4)


def test_the_flop_counter_sees_linear_attention_as_it_sees_the_reference():
    def count(backend):
        with al.attention_backend(backend), FlopCounterMode(display=False) as counter:
            x, keys, values = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 7, 2, 3), *[(2, 4, 3)] * 2])
            ops.linear_attention(x, keys, values).sum().backward()
        return counter.get_total_flops()

    assert count("native") == count("reference") > 0


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(("batch", "side"), [(1, 256), (4, 48)])
def test_the_work_is_shared_evenly(threads, batch, side, stages):  # noqa: F811
    with running_on(library.active.name, threads):
        for layer in (LAYERS["additive_context"](), al.EAA(4), LAYERS["shift"]()):
            with_gradients(layer, batch, side)
    assert uneven(stages) == []


@pytest.mark.parametrize("name", LAYERS)
def test_many_threads_give_the_same_and_repeat_exactly(name):
    def on(threads):
        with running_on(library.active.name, threads):
            return with_gradients(layer, 2, 21)

    layer = LAYERS[name]()
    assert_close(on(13), on(1), rtol=1e-4, atol=1e-4)
    assert_close(on(13), on(13), rtol=0, atol=0)
