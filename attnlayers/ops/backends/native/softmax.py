"""Softmax attention on the native kernels, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...neighbourhoods import Categories, Neighbourhood, Overlapping, Tiles, table_side
from ..reference import differentiable_twice
from . import library
from .arguments import Named, as_maps, dense, geometry, maps, sizes
from .operators import obstacle, register


def attention_obstacle(
    q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> str | None:
    return obstacle([q, k, v] if table is None else [q, k, v, table], (torch.float32, torch.bfloat16))


def attention(
    q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> Tensor:
    """Compute `ops.attention` with the native kernels."""
    out, _ = _forward(q, k, v, table, *_pack(neighbourhood), scale)
    return differentiable_twice(out, q, k, v, neighbourhood, table, scale)


def pairs(neighbourhood: Neighbourhood, height: int, width: int) -> int:
    """How many pairs of a query and a key there are in one map."""
    if isinstance(neighbourhood, Categories):
        return height * width * min(neighbourhood.size, height * width)
    if isinstance(neighbourhood, Overlapping):
        return height * width * (neighbourhood.size + 2 * neighbourhood.reach) ** 2

    def along(length: int, size: int | None, shift: int) -> int:
        first = min(shift, length)
        whole, last = divmod(length - first, size or length)
        return first**2 + whole * (size or length) ** 2 + last**2

    return along(height, neighbourhood.height, neighbourhood.top) * along(
        width, neighbourhood.width, neighbourhood.left
    )


def _pack(neighbourhood: Neighbourhood) -> tuple[Tensor | None, list[int]]:
    """A neighbourhood as the labels and the numbers that an operator can take. 0 stands for a whole axis."""
    if isinstance(neighbourhood, Categories):
        return neighbourhood.labels, [neighbourhood.size]
    if isinstance(neighbourhood, Overlapping):
        return None, [neighbourhood.size, neighbourhood.reach]
    return None, [neighbourhood.height or 0, neighbourhood.width or 0, neighbourhood.top, neighbourhood.left]


def _unpack(labels: Tensor | None, numbers: Sequence[int]) -> Neighbourhood:
    if labels is not None:
        return Categories(labels, *numbers)
    if len(numbers) == 2:
        return Overlapping(*numbers)
    height, width, top, left = numbers
    return Tiles(height or None, width or None, top, left)


def _inputs(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, neighbourhood: Neighbourhood, scale: float) -> Named:
    batch, height, width, heads, head_width = q.shape
    arguments = sizes(q) | geometry(neighbourhood, q) | {"heads": heads, "head_width": head_width, "scale": scale}
    for name, x in (("q", q), ("k", k), ("v", v)):
        arguments |= maps(name, as_maps(x), (batch, height, width, heads * head_width))
    if table is not None:
        arguments |= dense("table", table.float().contiguous(), (table_side(neighbourhood) ** 2, heads))
    return arguments


def _run_forward(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, labels: Tensor | None, numbers: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and log2 of each query's softmax denominator."""
    out, log_totals = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:4]))
    arguments = _inputs(q, k, v, table, _unpack(labels, numbers), scale)
    arguments |= maps("out", out.flatten(3), out.flatten(3).shape) | maps("log_totals", log_totals, q.shape[:4])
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
    labels: Tensor | None,
    numbers: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the table, in float32. The last is empty if there is no table."""
    batch, height, width, heads, head_width = q.shape
    shape, table_rows = (batch, height, width, heads * head_width), 0 if table is None else len(table)
    q_gradient, k_gradient, v_gradient = (log_totals.new_zeros(q.shape) for _ in range(3))
    table_gradients = log_totals.new_zeros(batch, heads, table_rows)
    arguments = _inputs(q, k, v, table, _unpack(labels, numbers), scale)
    arguments |= maps("out", as_maps(out), shape) | maps("out.gradient", as_maps(gradient), shape)
    arguments |= maps("log_totals", as_maps(log_totals), q.shape[:4])
    for name, x in (("q", q_gradient), ("k", k_gradient), ("v", v_gradient)):
        arguments |= maps(f"{name}.gradient", x.flatten(3), shape)
    arguments |= dense("table.gradient", table_gradients, (batch, heads, table_rows))
    library.run("attention_backward", arguments, bf16=q.dtype == torch.bfloat16)
    return q_gradient, k_gradient, v_gradient, table_gradients.sum(0).T.contiguous()


def _fake_forward(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:4], dtype=torch.float32)


def _fake_backward(
    gradient: Tensor,
    out: Tensor,
    log_totals: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    *others: Any,
) -> tuple[Tensor, ...]:
    table_shape = (0, q.shape[3]) if table is None else table.shape
    return tuple(log_totals.new_empty(shape) for shape in (q.shape, q.shape, q.shape, table_shape))


def _one_product(q: Tensor, k: Tensor, v: Tensor, table: Any, labels: Any, numbers: list[int], scale: float) -> int:
    batch, height, width, heads, head_width = q.shape
    return batch * pairs(_unpack(labels, numbers), height, width) * heads * head_width


_forward = register(
    "attention",
    _run_forward,
    fake=_fake_forward,
    multiply_adds=lambda *inputs: 2 * _one_product(*inputs),
    autocast=torch.bfloat16,
)
_backward = register(
    "attention_backward",
    _run_backward,
    fake=_fake_backward,
    multiply_adds=lambda gradient, out, log_totals, *inputs: 5 * _one_product(*inputs),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.numbers, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


@once_differentiable
def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    found = _backward(gradient, *ctx.saved_tensors, ctx.numbers, ctx.scale)
    return *(x if need else None for x, need in zip(found, ctx.needs_input_grad, strict=False)), None, None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
