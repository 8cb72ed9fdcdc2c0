"""Additive attention and the shift in PyTorch code that copies as little as it can. It is what a GPU runs."""

from typing import Any

import torch
from torch import Tensor

from ...torch_private import is_transforming
from ..neighbourhoods import Tiles
from ..precision import widen
from .regions import map_tiles

_WITHIN_TILE = (2, 4)


def additive_obstacle(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> str | None:
    return "it does not take dilated tiles" if neighbourhood.dilation > 1 else None


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """Compute `ops.additive_context` by reductions and broadcasts over views of the maps."""
    return map_tiles(_context_of_tiles, neighbourhood, q, k, logits)


def _context_of_tiles(q: Tensor, k: Tensor, logits: Tensor) -> Tensor:
    logits = widen(logits)
    weights = (logits - logits.detach().amax(_WITHIN_TILE, keepdim=True)).exp()
    summary = (weights * q).sum(_WITHIN_TILE, keepdim=True) / weights.sum(_WITHIN_TILE, keepdim=True)
    return k * summary.to(k.dtype)


def shift_obstacle(x: Tensor) -> str | None:
    return "its shift does not run under torch.func's transforms" if is_transforming() else None


def shift_channels(x: Tensor) -> Tensor:
    """Compute `ops.shift_channels` with one copy of the map."""
    return _Shift.apply(x, False)


def _shift(x: Tensor, reverse: bool) -> Tensor:
    group = x.shape[-1] // 5
    out = x.clone(memory_format=torch.contiguous_format)
    for index, (axis, towards_start) in enumerate([(2, True), (2, False), (1, True), (1, False)]):
        source, target = (t.narrow(3, index * group, group) for t in (x, out))
        kept, skip = x.shape[axis] - 1, int(towards_start != reverse)
        target.narrow(axis, 1 - skip, kept).copy_(source.narrow(axis, skip, kept))
        target.narrow(axis, skip * kept, 1).zero_()
    return out


def _gathered_shift(x: Tensor, reverse: bool) -> Tensor:
    """The shift as one lookup, which a GPU's compiler fuses into its neighbours. `_shift` becomes several kernels."""
    rows, columns, channels = (torch.arange(length, device=x.device) for length in x.shape[1:])
    group, step = x.shape[-1] // 5, -1 if reverse else 1
    left, right, up, down = (((channels >= n * group) & (channels < (n + 1) * group)).int() for n in range(4))
    rows, columns = rows[:, None, None] + step * (up - down), columns[:, None] + step * (left - right)
    nearest_rows, nearest_columns = rows.clamp(0, x.shape[1] - 1), columns.clamp(0, x.shape[2] - 1)
    is_inside = (rows == nearest_rows) & (columns == nearest_columns)
    return torch.where(is_inside, x[:, nearest_rows, nearest_columns, channels], 0)


class _Shift(torch.autograd.Function):
    """The shift's transpose is the reverse shift, far cheaper than autograd's way back through slices."""

    @staticmethod
    def forward(x: Tensor, reverse: bool) -> Tensor:
        return _gathered_shift(x, reverse) if torch.compiler.is_compiling() else _shift(x, reverse)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
        ctx.reverse = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Shift.apply(grads[0], not ctx.reverse), None
