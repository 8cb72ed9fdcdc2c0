"""Additive attention on the native kernels, forward and backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...neighbourhoods import Tiles
from .. import eager
from ..derivatives import with_second_derivatives
from . import library
from .arguments import as_maps, dense, geometry, maps, sizes
from .operators import obstacle, register, register_gradients


def additive_obstacle(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> str | None:
    reason = obstacle((q, k, logits), (torch.float32, torch.bfloat16))
    return reason or eager.additive_obstacle(q, k, logits, neighbourhood)


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """Compute `ops.additive_context` with the native kernels, in float32."""
    inputs = (q.float(), k.float(), logits.float())
    tiles = [
        neighbourhood.height or q.shape[1],
        neighbourhood.width or q.shape[2],
        neighbourhood.top,
        neighbourhood.left,
    ]
    plain = partial(eager.additive_context, neighbourhood=neighbourhood)
    return with_second_derivatives(_forward(*inputs, tiles)[0], plain, *inputs).to(k.dtype)


def _summary_shape(q: Tensor, tiles: list[int]) -> tuple[int, ...]:
    """For each head of each tile: the summary, its largest logit, and the sum that normalises its weights."""
    (batch, height, width, heads, head_width), (tile_height, tile_width, top, left) = q.shape, tiles
    down = (height + -top % tile_height + tile_height - 1) // tile_height
    across = (width + -left % tile_width + tile_width - 1) // tile_width
    return batch, down, across, heads, head_width + 2


def _run(kernel: str, tensors: dict[str, Tensor], summaries: Tensor, tiles: list[int]) -> None:
    q = tensors["q"]
    batch, height, width, heads, head_width = q.shape
    arguments = sizes(q) | geometry(Tiles(*tiles), q) | {"heads": heads, "head_width": head_width}
    for name, tensor in tensors.items():
        channels = heads if name.startswith("logits") else heads * head_width
        arguments |= maps(name, as_maps(tensor), (batch, height, width, channels))
    library.run(kernel, arguments | dense("summaries", summaries, _summary_shape(q, tiles)), bf16=False)


def _empty_forward(q: Tensor, k: Tensor, logits: Tensor, tiles: list[int]) -> tuple[Tensor, Tensor]:
    return k.new_empty(k.shape), q.new_empty(_summary_shape(q, tiles))


def _empty_backward(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])


def _run_forward(q: Tensor, k: Tensor, logits: Tensor, tiles: list[int]) -> tuple[Tensor, Tensor]:
    out, summaries = _empty_forward(q, k, logits, tiles)
    _run("additive_forward", {"q": q, "k": k, "logits": logits, "out": out}, summaries, tiles)
    return out, summaries


def _run_backward(
    gradient: Tensor, q: Tensor, k: Tensor, logits: Tensor, summaries: Tensor, tiles: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    q_gradient, k_gradient, logit_gradient = _empty_backward(gradient, q, k, logits)
    tensors = {"q": q, "k": k, "logits": logits, "out.gradient": gradient}
    tensors |= {"q.gradient": q_gradient, "k.gradient": k_gradient, "logits.gradient": logit_gradient}
    _run("additive_backward", tensors, summaries, tiles)
    return q_gradient, k_gradient, logit_gradient


# The work is elementwise, which `count_cost` leaves out.
_forward = register("additive_context", _run_forward, fake=_empty_forward, multiply_adds=lambda *_: 0)
_backward = register("additive_context_backward", _run_backward, fake=_empty_backward, multiply_adds=lambda *_: 0)
register_gradients(_forward, _backward)
