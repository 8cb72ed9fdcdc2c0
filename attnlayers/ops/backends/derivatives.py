"""Second derivatives for kernels whose backward pass is not itself differentiable, as gradient penalties need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_second_derivatives(out: Tensor, plain: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Pass on a kernel's result ``out``, which equals ``plain(*inputs)``.

    Its gradient goes to the kernel. Only if that gradient must itself be differentiable is ``plain`` computed. The
    kernel's backward pass then gets zeros, and must run without recording a graph.
    """
    if not out.requires_grad or torch.compiler.is_compiling():
        return out
    return _SecondDerivatives.apply(out, plain, *inputs)


class _SecondDerivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, plain: Callable[..., Tensor], *inputs: Any) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grads[0], None, *[None] * len(needed)
        # Each input gets a view of its own, so that a tensor that is passed twice is not counted twice.
        inputs: list[Any] = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
        out = ctx.plain(*inputs)
        wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(out, wanted, grads[0].to(out.dtype), create_graph=True))
        return None, None, *(next(found) if need else None for need in needed)
