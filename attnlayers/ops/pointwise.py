"""Linear maps and sums of tokens, in the forms that are fastest."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .bands import is_cpu_inference


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear``. A float32 map on the CPU goes through oneDNN, which on AMD is twice as fast as MKL."""
    plain = x.ndim != 4 or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
    if plain or torch.compiler.is_compiling():
        return F.linear(x.contiguous(), weight, bias)  # or the bias would be a pass of its own
    return F.conv2d(x.contiguous().permute(0, 3, 1, 2), weight[..., None, None], bias).permute(0, 2, 3, 1)


def add(x: Tensor, branch: Tensor, alpha: float = 1.0) -> Tensor:
    """``x + alpha * branch``. In CPU inference it may reuse ``branch``, which the caller must not need."""
    if not is_cpu_inference(x) or torch.promote_types(x.dtype, branch.dtype) != x.dtype:
        return branch + x if alpha == 1 else x.add(branch, alpha=alpha)  # a sum takes its first term's layout
    branch = branch.to(x.dtype)  # a sum of mixed types would make this copy too, and then another
    return torch.add(x, branch, alpha=alpha, out=branch)


def widen(x: Tensor) -> Tensor:
    """At least float32: long sums lose bits in bfloat16 and overflow in float16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_norm(x: Tensor) -> Tensor:
    """``x`` at unit L2 norm along its last axis. A zero vector stays zero."""
    wide = widen(x)
    return (wide * wide.square().sum(-1, keepdim=True).clamp_min(1e-24).rsqrt()).to(x.dtype)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For steps that need more than bfloat16's eight bits."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
