"""The kernels as a ``torch.library`` operator, which autograd and ``torch.compile`` understand."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ....torch_private import is_transforming
from ...neighbourhoods import Categories, Neighbourhood, Overlapping, Tiles, is_special
from ..reference import differentiable_twice
from . import kernels

MAX_HEAD_WIDTH = 128
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_constant = int if _INTERPRETED else constexpr  # the interpreter cannot mix constants in a tuple with tensors
_TABLE_SPLITS = 16  # the groups are shared among this many programs for each block of the table's gradient


def obstacle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> str | None:
    """Why this call cannot go through the kernels, if it cannot."""
    if not is_special(neighbourhood):
        return "it takes undilated Tiles, Overlapping and Categories, and no other neighbourhood"
    if mask is not None:
        return "it does not take a mask"
    if not q.shape == k.shape == v.shape:
        return "it needs queries, keys and values of one shape"
    if not q.is_cuda and not _INTERPRETED:
        return f"it needs tensors on a CUDA device, not on {q.device}"
    if q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    if q.dtype == torch.float64:
        return f"it does not take {q.dtype}"
    if q.dtype == torch.bfloat16 and _INTERPRETED:
        return f"it does not take {q.dtype} in Triton's interpreter"
    if q.shape[-1] > MAX_HEAD_WIDTH:
        return f"its heads are at most {MAX_HEAD_WIDTH} wide, not {q.shape[-1]}"
    if is_transforming():
        return "it does not run under torch.func's transforms"
    return None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Tiles | Overlapping | Categories,
    table: Tensor | None,
    scale: float,
    mask: None,
) -> Tensor:
    """Compute `ops.attention` with the Triton kernels."""
    _, height, width, _, depth = q.shape
    if padding := -depth % (kernels.ALIGNMENT.value // q.dtype.itemsize):  # so that every head takes the widest loads
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    order = None
    if isinstance(neighbourhood, Categories):
        order = neighbourhood.order()
        geometry = [1, height * width, 1, min(height * width, neighbourhood.size), 0, 0, 0]
    elif isinstance(neighbourhood, Overlapping):
        geometry = [height, width, neighbourhood.size, neighbourhood.size, 0, 0, neighbourhood.reach]
    else:  # a shifted grid starts outside the map
        tall, wide = neighbourhood.height or height, neighbourhood.width or width
        geometry = [height, width, tall, wide, -(-neighbourhood.top % tall), -(-neighbourhood.left % wide), 0]
    by_head = None if table is None else table.float().T.contiguous()
    out, _ = _forward(q, k, v, by_head, order, geometry, isinstance(neighbourhood, Overlapping), scale)
    return differentiable_twice(out, q, k, v, neighbourhood, table, scale, mask)[..., :depth]


class _Launch:
    """What all three kernels are told about one call."""

    def __init__(self, maps: tuple[Tensor, ...], geometry: list[int], zero_keys: bool, scale: float) -> None:
        self.maps = tuple(map(_by_token, maps))
        batch, _, _, self.heads, depth = maps[0].shape
        height, width, tall, wide, top, left, reach = geometry
        down, across = cdiv(height - top, tall), cdiv(width - left, wide)
        block_d = max(16, next_power_of_2(depth))
        block = 32 if maps[0].dtype == torch.float32 or block_d > 64 else 64  # within registers and shared memory
        self.groups = batch * down * across
        self.query_blocks = cdiv(tall * wide, block)
        self.key_blocks = cdiv((tall + 2 * reach) * (wide + 2 * reach), block)
        # As constants, a tile's sides make the kernels' divisions cheap. A side that spans the map stays a variable,
        # or every size of image would be compiled anew.
        sides = (side if side == length else _constant(side) for side, length in ((tall, height), (wide, width)))
        grid = (height, width, *sides, top, left, _constant(reach), down, across)
        self.arguments = (grid, tuple(_constant(x.stride(0)) for x in self.maps), _constant(self.heads), scale)
        # One stage is faster than two in the backward pass. With two, Triton 3.6 also miscompiles an index of
        # the keys' gradient for float32 windows of 12, which then reads out of bounds.
        self.constants = {"ZERO_KEYS": zero_keys, "D": depth, "BLOCK_D": block_d, "BLOCK": block, "num_stages": 1}

    def __call__(self, kernel: Any, programs: int, *arguments: Any, splits: int = 1) -> None:
        if self.groups:
            with torch.cuda.device_of(self.maps[0]):
                kernel[programs, self.heads, splits](*arguments, *self.arguments, **self.constants)


def _by_token(x: Tensor) -> Tensor:
    """Return (tokens, channels) with aligned heads. For a slice of a channels-last map's heads, this is a view."""
    x, alignment = x.flatten(3).flatten(0, 2), kernels.ALIGNMENT.value
    is_aligned = x.data_ptr() % alignment == 0 and x.stride(0) * x.itemsize % alignment == 0
    return x if is_aligned and x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("attnlayers::triton_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    order: Tensor | None,
    geometry: list[int],
    zero_keys: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    launch, (out, lse) = _Launch((q, k, v), geometry, zero_keys, scale), _empty_outputs(q)
    launch(kernels.forward, launch.groups * launch.query_blocks, *launch.maps, table, order, out, lse)
    return out, lse


@torch.library.custom_op("attnlayers::triton_attention_backward", mutates_args=())
def _backward(
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    order: Tensor | None,
    geometry: list[int],
    zero_keys: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    launch = _Launch((q, k, v), geometry, zero_keys, scale)
    delta = (dout.float() * out).sum(-1).contiguous()
    inputs = ((*launch.maps, _by_token(dout).contiguous(), lse, delta), table, order)
    dq, dtable = torch.zeros_like(out, dtype=torch.float32), lse.new_zeros(0 if table is None else table.shape)
    has_repeated_keys = zero_keys or order is not None  # their gradients are then atomic sums, like the queries'
    dk, dv = (torch.zeros_like(dq) if has_repeated_keys else torch.empty_like(out) for _ in range(2))
    launch(kernels.backward_maps, launch.groups * launch.key_blocks, *inputs, dq, dk, dv)
    if table is not None:
        blocks, splits = launch.query_blocks * launch.key_blocks, min(launch.groups, _TABLE_SPLITS)
        launch(kernels.backward_table, blocks, *inputs, dtable, launch.groups, splits=splits)
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), dtable


@_forward.register_fake
def _empty_outputs(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


@_backward.register_fake
def _empty_gradients(
    dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    return *(q.new_empty(q.shape) for _ in range(3)), lse.new_zeros(0 if table is None else table.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, table, order, *options = inputs
    ctx.save_for_backward(*output, q, k, v, table, order)
    ctx.has_table, ctx.options = table is not None, options


@once_differentiable
def _gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv, dtable = _backward(dout, *ctx.saved_tensors, *ctx.options)
    return dq, dk, dv, dtable if ctx.has_table else None, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
