"""Attention over a whole map, with the second derivatives that a gradient penalty takes.

Tokens are (B, heads, N, d).
"""

from typing import Any

import torch
from torch import Tensor

from .kernel import fused_attention, pad_heads
from .pointwise import widen, without_autocast


def memory_weights(x: Tensor, keys: Tensor) -> Tensor:
    """Doubly normalised weights of each token for the (heads, S, d) ``keys``: (B, heads, N, S).

    A softmax over the tokens and then a division by the sum over the slots, taken in logarithms, where
    nothing underflows and no epsilon is needed.
    """
    return widen(x @ keys.mT).log_softmax(-2).softmax(-1)


def self_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """``softmax(q k^T) v``. The N x N matrix exists only while a second derivative is being prepared."""
    out = fused_attention(*map(pad_heads, (q, k, v)), bias=None, scale=1.0)[..., : v.shape[-1]]
    return _SecondOrder.apply(out, q, k, v) if out.requires_grad and not torch.compiler.is_compiling() else out


class _SecondOrder(torch.autograd.Function):
    """Passes a fused result on. Its gradient goes to the fused kernel, unless it must be differentiable itself."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grads[0], None, None, None
        dout, q, k, v = map(widen, (grads[0], *ctx.saved_tensors))
        with without_autocast(q):
            weights = (q @ k.mT).softmax(-1)
            dscores = weights * (dout @ v.mT - (dout * (weights @ v)).sum(-1, keepdim=True))
            return None, dscores @ k, dscores.mT @ q, weights.mT @ dout
