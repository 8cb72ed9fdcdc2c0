"""Steps that need more than half precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from .tracing import fx_leaf


def widen(x: Tensor) -> Tensor:
    """Cast to at least float32, because long sums lose bits in bfloat16 and overflow in float16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def forbidden_score(scores: Tensor) -> float:
    """A score whose weight is exactly zero. Unlike minus infinity, it gives no NaN where a softmax has no other."""
    return torch.finfo(scores.dtype).min / 2


@fx_leaf
def unit_norm(x: Tensor) -> Tensor:
    """``x`` at unit L2 norm along its last axis. A zero vector stays zero."""
    wide = widen(x)
    return (wide * wide.square().sum(-1, keepdim=True).clamp_min(1e-24).rsqrt()).to(x.dtype)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off on the device of ``x``."""
    if isinstance(x, fx.Proxy) or x.is_meta:  # these have no device to switch it off on
        return nullcontext()
    return torch.autocast(x.device.type, enabled=False)
