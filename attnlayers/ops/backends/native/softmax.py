"""Softmax attention on the native kernels, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...groups import Groups
from ...neighbourhoods import WHOLE, Categories, Neighbourhood, Overlapping, Sliding, Tiles, is_special, table_rows
from ..reference import differentiable_twice
from . import library
from .arguments import Named, as_maps, dense, geometry, listed, maps, sizes
from .operators import obstacle, register

# The operators take a neighbourhood as up to three tensors of indices, the name of its kind, and some numbers.
Packed = tuple[Tensor | None, Tensor | None, Tensor | None, str, list[int]]


def attention_obstacle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> str | None:
    if q.is_meta and (mask is not None or not is_special(neighbourhood)):
        return None  # `count_cost` then gets this operator's count, which leaves out the forbidden pairs
    tensors = [q, k, v] if table is None else [q, k, v, table]
    return obstacle(tensors, (torch.float32, torch.bfloat16))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> Tensor:
    """Compute `ops.attention` with the native kernels."""
    out, _ = _forward(q, k, v, table, mask, *_pack(neighbourhood), scale)
    return differentiable_twice(out, q, k, v, neighbourhood, table, scale, mask)


def pairs(neighbourhood: Neighbourhood, height: int, width: int) -> int:
    """How many pairs of a query and a key there are in one map. For `Groups`, each place of a key counts."""
    if isinstance(neighbourhood, Groups):
        return height * width * neighbourhood.keys.shape[1]
    if isinstance(neighbourhood, Categories):
        return height * width * min(neighbourhood.size, height * width)
    if isinstance(neighbourhood, Overlapping):
        return height * width * (neighbourhood.size + 2 * neighbourhood.reach) ** 2
    grid = neighbourhood

    def along(length: int, size: int | None, shift: int) -> int:
        if isinstance(grid, Sliding):
            return length * min(length, grid.size)
        first = min(shift, length)
        whole, last = divmod(length - first, size or max(length, 1))
        return first**2 + whole * (size or length) ** 2 + last**2

    def in_lattices(length: int, size: int | None = None, shift: int = 0) -> int:
        shorter, longer_ones = divmod(length, grid.dilation)
        return longer_ones * along(shorter + 1, size, shift) + (grid.dilation - longer_ones) * along(
            shorter, size, shift
        )

    if isinstance(grid, Sliding):
        return in_lattices(height) * in_lattices(width)
    return in_lattices(height, grid.height, grid.top) * in_lattices(width, grid.width, grid.left)


def _pack(neighbourhood: Neighbourhood) -> Packed:
    match neighbourhood:
        case Groups():
            return neighbourhood.queries, neighbourhood.keys, neighbourhood.rows, "groups", []
        case Categories():
            return neighbourhood.labels, None, None, "categories", [neighbourhood.size]
        case Overlapping():
            return None, None, None, "overlapping", [neighbourhood.size, neighbourhood.reach]
        case Sliding():
            return None, None, None, "sliding", [neighbourhood.size, neighbourhood.dilation]
    sides = [neighbourhood.height or 0, neighbourhood.width or 0]
    return None, None, None, "tiles", [*sides, neighbourhood.top, neighbourhood.left, neighbourhood.dilation]


def _unpack(first: Any, keys: Any, rows: Tensor | None, kind: str, numbers: Sequence[int]) -> Neighbourhood:
    match kind:
        case "groups":
            return Groups(first, keys, rows)
        case "categories":
            return Categories(first, *numbers)
        case "overlapping":
            return Overlapping(*numbers)
        case "sliding":
            return Sliding(*numbers)
    return Tiles(numbers[0] or None, numbers[1] or None, *numbers[2:])


def _token_maps(shape: Sequence[int], **tensors: Tensor) -> Named:
    """Tensors that must all have this shape, (B, H, W, heads, ...)."""
    arguments: Named = {}
    for name, x in tensors.items():
        arguments |= maps(name.replace("_gradient", ".gradient"), as_maps(x), (*shape[:3], math.prod(shape[3:])))
    return arguments


def _inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    mask: Tensor | None,
    neighbourhood: Neighbourhood,
    scale: float,
) -> Named:
    heads = q.shape[3]
    arguments = sizes(q) | {"heads": heads, "key_width": q.shape[4], "value_width": v.shape[4], "scale": scale}
    if is_special(neighbourhood) and q.shape[1:3] == k.shape[1:3]:
        arguments |= geometry(neighbourhood, q)
    else:
        arguments |= listed(neighbourhood, q, k, table is not None)
    if table is not None:
        has_own_rows = isinstance(neighbourhood, Groups) and neighbourhood.rows is not None  # the kernel checks those
        rows = len(table) if has_own_rows else table_rows(neighbourhood)
        arguments |= dense("table", table.float().contiguous(), (rows, heads)) | {"table.rows": rows}
    if mask is not None:
        arguments |= dense("mask", mask.contiguous(), k.shape[:3], torch.bool)
    key_heads = (len(q), *k.shape[1:3], heads)
    arguments |= _token_maps((*key_heads, q.shape[4]), k=k) | _token_maps((*key_heads, v.shape[4]), v=v)
    return arguments | _token_maps(q.shape, q=q)


def _run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    mask: Tensor | None,
    labels_or_queries: Tensor | None,
    keys: Tensor | None,
    rows: Tensor | None,
    kind: str,
    numbers: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The result, and log2 of each query's softmax denominator."""
    out, log_totals = (q.new_empty(q.shape[:4] + last, dtype=torch.float32) for last in (v.shape[4:], ()))
    arguments = _inputs(q, k, v, table, mask, _unpack(labels_or_queries, keys, rows, kind, numbers), scale)
    arguments |= _token_maps(out.shape, out=out) | _token_maps(q.shape[:4], log_totals=log_totals)
    library.run("attention_forward", arguments, bf16=q.dtype == torch.bfloat16)
    return out.to(q.dtype), log_totals


def _run_backward(
    gradient: Tensor,
    out: Tensor,
    log_totals: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    mask: Tensor | None,
    labels_or_queries: Tensor | None,
    keys: Tensor | None,
    rows: Tensor | None,
    kind: str,
    numbers: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the table, in float32. The last is empty if there is no table."""
    q_gradient = log_totals.new_empty(q.shape)
    k_gradient, v_gradient = (log_totals.new_zeros(x.shape) for x in (k, v))
    table_gradients = log_totals.new_zeros(torch.get_num_threads(), q.shape[3], 0 if table is None else len(table))
    arguments = _inputs(q, k, v, table, mask, _unpack(labels_or_queries, keys, rows, kind, numbers), scale)
    arguments |= _token_maps((*q.shape[:4], v.shape[4]), out=out, out_gradient=gradient)
    arguments |= _token_maps(q.shape[:4], log_totals=log_totals) | _token_maps(q.shape, q_gradient=q_gradient)
    arguments |= _token_maps(k.shape, k_gradient=k_gradient) | _token_maps(v.shape, v_gradient=v_gradient)
    arguments |= dense("table.gradient", table_gradients, table_gradients.shape)
    library.run("attention_backward", arguments, bf16=q.dtype == torch.bfloat16)
    return q_gradient, k_gradient, v_gradient, table_gradients.sum(0).T.contiguous()


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:4], v.shape[4]), q.new_empty(q.shape[:4], dtype=torch.float32)


def _fake_backward(gradient: Tensor, out: Tensor, log_totals: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    q, k, v, table = inputs[:4]
    table_shape = (0, q.shape[3]) if table is None else table.shape
    return tuple(log_totals.new_empty(shape) for shape in (q.shape, k.shape, v.shape, table_shape))


def _multiply_adds(key_products: int, value_products: int, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> int:
    (batch, height, width, heads, key_width), neighbourhood = q.shape, _unpack(*others[2:-1])
    count = height * width * k.shape[1] * k.shape[2] if neighbourhood == WHOLE else pairs(neighbourhood, height, width)
    return batch * count * heads * (key_products * key_width + value_products * v.shape[4])


_forward = register(
    "attention",
    _run_forward,
    fake=_fake_forward,
    multiply_adds=lambda *inputs: _multiply_adds(1, 1, *inputs),
    autocast=torch.bfloat16,
)
_backward = register(
    "attention_backward",
    _run_backward,
    fake=_fake_backward,
    multiply_adds=lambda gradient, out, log_totals, *inputs: _multiply_adds(3, 2, *inputs),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.kind, ctx.numbers, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


@once_differentiable
def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    found = _backward(gradient, *ctx.saved_tensors, ctx.kind, ctx.numbers, ctx.scale)
    return tuple(found[index] if is_needed else None for index, is_needed in enumerate(ctx.needs_input_grad))


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
