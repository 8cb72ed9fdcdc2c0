"""The shift of the shift convolution."""

from typing import Any

import torch
from torch import Tensor

from . import portable


def shift_channels(x: Tensor) -> Tensor:
    """Move four fifths of a (B, H, W, C) map's channels left, right, up and down, for a product that follows."""
    if portable.is_exporting_onnx():
        return portable.shift_channels(x)
    if x.is_cpu and torch.is_autocast_enabled("cpu") and x.dtype == torch.float32:
        x = x.to(torch.get_autocast_dtype("cpu"))  # the product would do it anyway: move half the bytes
    opaque = x.is_cpu and torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return _opaque_shift(x, False) if opaque else _Shift.apply(x, False)


def _shift(x: Tensor, reverse: bool) -> Tensor:
    group = x.shape[-1] // 5
    out = x.clone(memory_format=torch.contiguous_format)
    for index, (axis, towards_start) in enumerate([(2, True), (2, False), (1, True), (1, False)]):
        source, target = (t.narrow(3, index * group, group) for t in (x, out))
        kept, skip = x.shape[axis] - 1, int(towards_start != reverse)
        target.narrow(axis, 1 - skip, kept).copy_(source.narrow(axis, skip, kept))
        target.narrow(axis, skip * kept, 1).zero_()
    return out


class _Shift(torch.autograd.Function):
    """The shift's transpose is the reverse shift, far cheaper than autograd's way back through slices."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, reverse: bool) -> Tensor:
        return _shift(x, reverse)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
        ctx.reverse = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Shift.apply(grads[0], not ctx.reverse), None


# Inductor's CPU code for the shift is scalar, and so is all that it fuses with. A compiled FEM is
# nearly three times faster when the compiler cannot look inside.
_opaque_shift = torch.library.custom_op("attnlayers::shift", _shift, mutates_args=())
_opaque_shift.register_fake(lambda x, reverse: x.new_empty(x.shape))
_opaque_shift.register_autograd(
    lambda ctx, grad: (_opaque_shift(grad, not ctx.reverse), None), setup_context=_Shift.setup_context
)
