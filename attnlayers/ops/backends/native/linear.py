"""Linear attention on the native kernels, with first and second derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import library
from .arguments import Named, dense
from .operators import obstacle, register, register_gradients

_TILE_PIXELS = 64  # whole products in every instruction set, and enough tiles for many threads


def linear_obstacle(x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> str | None:
    return obstacle((x, keys, values), (torch.float32, torch.bfloat16))


def linear_attention(x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Compute `ops.linear_attention` with the native kernels, in float32."""
    return _forward(x.float(), keys.float(), values.float(), mask)[0].to(x.dtype)


def _kept_shapes(x: Tensor, keys: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the scores, tile by tile, and of each slot's largest score and the logarithm of its sum."""
    (batch, height, width, heads, _), slots = x.shape, keys.shape[1]
    tiles = (height * width + _TILE_PIXELS - 1) // _TILE_PIXELS
    return (batch, heads, tiles, slots, _TILE_PIXELS), (batch, heads, 2, slots)


def _run(kernel: str, inputs: tuple[Any, ...], maps: dict[str, Tensor], memories: dict[str, Tensor]) -> None:
    """Call a kernel with the operation's inputs and what it keeps, and more tensors shaped as ``x`` or the keys."""
    x, keys, values, mask, *kept = inputs
    (batch, height, width, heads, head_width), slots = x.shape, keys.shape[1]
    arguments: Named = {"batch": batch, "pixels": height * width, "heads": heads, "head_width": head_width}
    arguments |= {"slots": slots, "tile_pixels": _TILE_PIXELS}
    for name, tensor in (maps | {"x": x}).items():
        arguments |= dense(name, tensor.contiguous(), x.shape)
    for name, tensor in (memories | {"keys": keys, "values": values}).items():
        arguments |= dense(name, tensor.contiguous(), (heads, slots, head_width))
    for name, tensor, shape in zip(("scores", "normalisers"), kept, _kept_shapes(x, keys), strict=True):
        arguments |= dense(name, tensor, shape)
    if mask is not None:
        arguments |= dense("mask", mask.contiguous(), (batch, height, width), torch.bool)
    library.run(f"linear_attention_{kernel}", arguments, bf16=False)


def _empty_forward(x: Tensor, keys: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape) for shape in (x.shape, *_kept_shapes(x, keys)))


def _empty_backward(gradient: Tensor, x: Tensor, keys: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), keys.new_zeros(keys.shape), keys.new_zeros(keys.shape)


def _empty_second(x_direction: Tensor, key_direction: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return x_direction.new_empty(x_direction.shape), *_empty_backward(x_direction, x_direction, key_direction)


def _run_forward(x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and what the derivatives need."""
    out, scores, normalisers = _empty_forward(x, keys)
    _run("forward", (x, keys, values, mask, scores, normalisers), {"out": out}, {})
    return out, scores, normalisers


def _run_backward(
    gradient: Tensor, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scores: Tensor, normalisers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of ``x``, the keys and the values."""
    x_gradient, key_gradient, value_gradient = _empty_backward(gradient, x, keys)
    maps = {"out.gradient": gradient, "x.gradient": x_gradient}
    memories = {"keys.gradient": key_gradient, "values.gradient": value_gradient}
    _run("backward", (x, keys, values, mask, scores, normalisers), maps, memories)
    return x_gradient, key_gradient, value_gradient


def _run_second(
    x_direction: Tensor,
    key_direction: Tensor,
    value_direction: Tensor,
    gradient: Tensor,
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scores: Tensor,
    normalisers: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the first four arguments of `_run_backward`, given those of its three results."""
    out_rate, x_gradient, key_gradient, value_gradient = _empty_second(x, keys)
    maps = {"out.gradient": gradient, "out.rate": out_rate, "x.direction": x_direction, "x.gradient": x_gradient}
    memories = {"keys.gradient": key_gradient, "values.gradient": value_gradient}
    memories |= {"keys.direction": key_direction, "values.direction": value_direction}
    _run("second", (x, keys, values, mask, scores, normalisers), maps, memories)
    return out_rate, x_gradient, key_gradient, value_gradient


def _multiply_adds(products: int, x: Tensor, keys: Tensor, *others: Any) -> int:
    return products * x.numel() * keys.shape[1]


_forward = register("linear_attention", _run_forward, fake=_empty_forward, multiply_adds=partial(_multiply_adds, 2))
_backward = register(
    "linear_attention_backward",
    _run_backward,
    fake=_empty_backward,
    multiply_adds=lambda gradient, *inputs: _multiply_adds(4, *inputs),
)
_second = register(
    "linear_attention_second",
    _run_second,
    fake=_empty_second,
    multiply_adds=partial(_multiply_adds, 11),
)


def _second_gradients(ctx: Any, *directions: Tensor) -> tuple[Tensor | None, ...]:
    if not torch.is_grad_enabled():
        return *_second(*directions, *ctx.saved_tensors), None, None, None
    *tensors, mask, _, _ = ctx.saved_tensors

    def plain_backward(gradient: Tensor, *inputs: Tensor) -> Any:  # only third derivatives need it
        return torch.func.vjp(partial(reference.linear_attention, mask=mask), *inputs)[1](gradient)

    return *torch.func.vjp(plain_backward, *tensors)[1](directions), None, None, None


register_gradients(_forward, _backward)
torch.library.register_autograd(
    _backward, _second_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
