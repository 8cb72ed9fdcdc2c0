"""One projection for a map and its context, which gives queries from the one, and keys and values from the other."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops


def project_qkv(
    qkv: Callable[[Tensor], Tensor], x: Tensor, context: Tensor | None, dim: int, num_heads: int
) -> tuple[Tensor, ...]:
    """Call ``qkv`` once, on the pixels of both (B, ``dim``, H, W) maps. Return q, k and v, split into heads."""
    return _split(qkv(_join(x, context, dim)), x, context, num_heads)


@ops.fx_leaf
def _join(x: Tensor, context: Tensor | None, dim: int) -> Tensor:
    if context is None:
        return ops.to_tokens(x, dim)
    maps = [ops.to_tokens(each, dim) for each in (x, context)]
    if x.shape[0] != context.shape[0]:
        raise ValueError(f"the context must have the input's {x.shape[0]} samples, not {context.shape[0]}")
    return torch.cat([tokens.flatten(1, 2) for tokens in maps], 1)[:, None]


@ops.fx_leaf
def _split(projected: Tensor, x: Tensor, context: Tensor | None, num_heads: int) -> tuple[Tensor, ...]:
    if context is None:
        return ops.split_qkv(projected, num_heads)
    sizes = [each.shape[2:] for each in (x, context)]
    parts = projected[:, 0].split([height * width for height, width in sizes], 1)
    own, other = (ops.split_qkv(part.unflatten(1, size), num_heads) for part, size in zip(parts, sizes, strict=True))
    return own[0], other[1], other[2]
