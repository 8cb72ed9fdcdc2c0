"""What the single-image GAN needs of its two attention layers, beyond the contract."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al

from ..helpers import Recorder, gradients, randomise
from ..reference import lagan

LAYERS = {
    "linear": (al.LinearAttention, lagan.linear_attention, {}),
    "linear-heads": (al.LinearAttention, lagan.linear_attention, {"num_heads": 2}),
    "self": (al.SelfAttention, lagan.self_attention, {"num_heads": 2}),
    "simplified": (al.SelfAttention, lagan.self_attention, {"simplified": True}),
}
every_kind = pytest.mark.parametrize(("kind", "oracle", "settings"), LAYERS.values(), ids=LAYERS)


@pytest.mark.parametrize("magnitude", [0, 1, 1e4])
def test_the_weights_sum_to_one_over_the_slots(magnitude):
    weights = al.LinearAttention(16, num_slots=5, num_heads=2).weights(magnitude * torch.randn(3, 16, 6, 7))
    assert weights.min() >= 0
    assert_close(weights.sum(-1), torch.ones(3, 2, 42))


@every_kind
@pytest.mark.parametrize("bf16", [False, True])
def test_huge_inputs_stay_finite(kind, oracle, settings, bf16):
    layer, x = kind(16, **settings), (1e4 * torch.randn(2, 16, 6, 7)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        y = layer(x)
    assert all(each.isfinite().all() for each in (y, *gradients(y, [x, *layer.parameters()])))


def test_cost_is_linear_against_the_baselines_quadratic():
    def growth(layer):
        small, large = (al.count_cost(layer, (1, 64, side, 100)).multiply_adds for side in (100, 400))
        return large / small

    assert growth(al.LinearAttention(64)) == 4
    assert growth(al.SelfAttention(64, simplified=True)) == 16


@every_kind
def test_a_gradient_penalty_equals_the_oracles(kind, oracle, settings):
    layer = randomise(kind(8, **settings, dtype=torch.float64))
    x = torch.randn(2, 8, 4, 5, dtype=torch.float64, requires_grad=True)

    def second_derivatives(function):
        (slope,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad((slope.norm(dim=1) - 1).square().sum(), [x, *layer.parameters()])

    expected = second_derivatives(partial(oracle, dict(layer.named_parameters()), **settings))
    assert_close(second_derivatives(layer), expected, rtol=1e-9, atol=1e-9)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


def test_first_derivatives_of_self_attention_build_no_score_matrix():
    x = torch.randn(1, 8, 32, 32, requires_grad=True)
    with Recorder() as recorder:
        al.SelfAttention(8)(x).sum().backward()
    assert recorder.largest <= 4 * x.numel()
