"""A backend against the float64 oracles, on any device."""

import copy

import pytest
import torch

import attnlayers as al

from ..helpers import randomise
from ..layers.cases import BY_NAME

LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the relative error's norm

every_neighbourhood = pytest.mark.parametrize(
    ("name", "dim", "settings", "size"),
    [
        ("MLAW-softmax", 8, {"num_heads": 4, "window_size": 4}, (3, 6)),
        ("MLAW-softmax", 8, {"head_split": (1, 0, 0), "window_size": 4}, (2, 70)),
        ("WindowAttention", 60, {"num_heads": 2, "window_size": 4, "shift": False}, (5, 7)),
        ("WindowAttention", 35, {"num_heads": 1, "window_size": 12, "shift": True}, (7, 8)),
        ("WindowAttention", 8, {"num_heads": 1, "window_size": 3, "shift": True}, (8, 7)),
        ("WindowAttention", 8, {"num_heads": 2, "window_size": 4, "shift": True}, (1, 2)),
        ("OCA", 24, {"num_heads": 2, "window_size": 6, "overlap_ratio": 0.7}, (7, 5)),
        ("ACMSA", 24, {"num_heads": 2, "category_size": 8}, (3, 7)),
        ("ACMSA", 8, {"num_heads": 1, "category_size": 128}, (7, 10)),
    ],
)


@torch.no_grad()
def _projection(layer, oracle):
    """A random direction, plus the one in which the layer's scalar parameters move its output.

    Along a random one alone, a scalar's gradient is a sum that can cancel, and its relative error has no bound.
    """
    nudged, before = copy.deepcopy(layer), oracle(layer)
    for parameter in nudged.parameters():
        if parameter.numel() == 1:
            parameter += 1e-3
    change = oracle(nudged) - before
    return torch.randn_like(before) + change / change.std().clamp_min(1e-12)


def check_backend(backend, device, dtype, name, dim, settings, size, wrap=lambda layer: layer):
    """Outputs and all gradients. Half precision comes about through autocast, as it does in use."""
    case = BY_NAME[name]
    exact = randomise(case.build(dim, **settings, dtype=torch.float64), dim**-0.5)
    inputs = [x.requires_grad_() for x in case.inputs(2, dim, *size, dtype=torch.float64)]
    expected = case.expected(exact, inputs, settings)
    projection = _projection(exact, lambda layer: case.expected(layer, inputs, settings))
    wanted = [expected, *torch.autograd.grad(expected, [inputs[0], *exact.parameters()], projection)]

    layer = copy.deepcopy(exact).to(device, torch.float32)
    inputs = [x.detach().to(device, torch.float32).requires_grad_() for x in inputs]
    with al.attention_backend(backend), torch.autocast(device, dtype, enabled=dtype != torch.float32):
        actual = wrap(layer)(*inputs)
    found = [actual, *torch.autograd.grad(actual, [inputs[0], *layer.parameters()], projection.to(actual))]
    for a, b in zip(found, wanted, strict=True):
        assert (a.cpu() - b).norm() <= LIMITS[dtype] * b.norm()
