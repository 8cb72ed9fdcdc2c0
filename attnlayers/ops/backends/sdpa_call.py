"""The one call to ``scaled_dot_product_attention``, kept on its fused kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..precision import widen, without_autocast
from .derivatives import with_second_derivatives
from .regions import join

_MAX_GROUPS = 65_535  # CUDA's limit on a grid's second and third axes
_SCORES_AT_ONCE = 2**19  # in the CPU's backward pass: few enough to stay in the cache


def pad_heads(x: Tensor) -> Tensor:
    """Zero-pad the last axis to a head width that the device's fused kernel likes.

    CUDA needs a multiple of 8, or else builds the score matrix. The CPU is faster with whole vectors of 16.
    """
    extra = -x.shape[-1] % (8 if x.is_cuda else 16)
    return F.pad(x, (0, extra)) if extra and (x.is_cuda or (x.is_cpu and extra <= 4)) else x


def fused_attention(q: Tensor, k: Tensor, v: Tensor, *, bias: Tensor | None, scale: float) -> Tensor:
    """``softmax(scale q k^T + bias) v`` for (groups, heads, tokens, d), and a bias with those four axes."""
    return with_second_derivatives(_call(q, k, v, bias, scale), partial(_with_scores, scale=scale), q, k, v, bias)


def _with_scores(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    with without_autocast(q):
        scores = scale * widen(q) @ widen(k).mT
        return (scores.softmax(-1) if bias is None else _softmax_or_zeros(scores + bias)) @ widen(v)


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    """As in PyTorch's kernels, a query whose scores are all minus infinity has no weights."""
    has_no_key = scores.amax(-1, keepdim=True) == -torch.inf
    return scores.masked_fill(has_no_key, 0).softmax(-1).masked_fill(has_no_key, 0)


def _call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if bias is not None and bias.requires_grad and torch.is_grad_enabled() and q.is_cpu:
        return _LearnedBias.apply(q, k, v, bias, scale)
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    if torch.compiler.is_compiling():  # a compiled graph has few shapes, so cuDNN's planning does no harm
        return _call_in_chunks(q, k, v, bias, scale)
    with _without_cudnn():
        return _call_in_chunks(q, k, v, bias, scale)


def _call_in_chunks(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if q.shape[0] <= _MAX_GROUPS:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    parts = [x.split(_MAX_GROUPS) for x in (q, k, v)]
    biases = [bias] * len(parts[0]) if bias is None or len(bias) == 1 else bias.split(_MAX_GROUPS)
    chunks = zip(*parts, biases, strict=True)
    return join([F.scaled_dot_product_attention(q, k, v, bias, scale=scale) for q, k, v, bias in chunks], 0)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Keep SDPA away from cuDNN, unless the user has switched off the memory-efficient kernel.

    cuDNN spends up to 0.4 s on planning each new shape, and every new image size brings several shapes.
    """
    flags = torch.backends.cuda
    switches_off = flags.cudnn_sdp_enabled() and flags.mem_efficient_sdp_enabled()
    if switches_off:
        flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if switches_off:
            flags.enable_cudnn_sdp(True)


class _LearnedBias(torch.autograd.Function):
    """The CPU's fused kernel has no gradient for a bias: run it anyway, and go back in bounded chunks."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
        out = F.scaled_dot_product_attention(q.detach(), k.detach(), v.detach(), bias.detach(), scale=scale)
        ctx.save_for_backward(q, k, v, bias)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_biased_backward(grads[0], *ctx.saved_tensors, ctx.scale), None


@torch.library.custom_op("attnlayers::biased_backward", mutates_args=())  # or compiling would unroll the loop
def _biased_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    dbias = torch.zeros_like(bias, dtype=wide, memory_format=torch.contiguous_format)
    step = max(1, _SCORES_AT_ONCE // bias[0].numel())
    has_no_key = bias.amax(-1, keepdim=True) == -torch.inf
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(q), step):
            part = slice(start, start + step)
            queries, keys, values, dout = (x[part].to(wide).contiguous() for x in (q, k, v, grad))
            own = slice(None) if len(bias) == 1 else part
            weights = ((queries * scale) @ keys.mT).add_(bias[own]).softmax(-1)
            if has_no_key.any():
                weights.masked_fill_(has_no_key[own], 0)
            dscores = (dout @ values.mT).mul_(weights)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1)
            dq[part], dk[part], dv[part] = (
                dscores @ keys * scale,
                dscores.mT @ queries * scale,
                weights.mT @ dout,
            )
            dbias[own] += dscores.sum_to_size(dbias[own].shape)
    return dq, dk, dv, dbias.to(bias.dtype)


@_biased_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v, bias))
