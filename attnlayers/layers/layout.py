"""From (B, C, H, W) maps to the heads of attention, and back, through a layer's projections."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops import fx_leaf, merge_heads, split_qkv, to_map, to_tokens


def project_qkv(
    qkv: Callable[[Tensor], Tensor], x: Tensor, context: Tensor | None, dim: int, num_heads: int
) -> tuple[Tensor, ...]:
    """Return q of a map, and k and v of its context, each (B, H, W, heads, d). Without a context, the map gives all.

    ``qkv`` is called once, on the pixels of both maps, so that a hook or a replacement sees them all.
    """
    return _split(qkv(_join(x, context, dim)), x, context, num_heads)


def project_heads(proj: Callable[[Tensor], Tensor], heads: Tensor) -> Tensor:
    """From the (B, H, W, heads, d) results of attention to a (B, C, H, W) map."""
    return to_map(proj(merge_heads(heads)))


@fx_leaf
def _join(x: Tensor, context: Tensor | None, dim: int) -> Tensor:
    if context is None:
        return to_tokens(x, dim)
    maps = [to_tokens(each, dim) for each in (x, context)]
    if x.shape[0] != context.shape[0]:
        raise ValueError(f"the context must have the input's {x.shape[0]} samples, not {context.shape[0]}")
    return torch.cat([tokens.flatten(1, 2) for tokens in maps], 1)[:, None]


@fx_leaf
def _split(projected: Tensor, x: Tensor, context: Tensor | None, num_heads: int) -> tuple[Tensor, ...]:
    if context is None:
        return split_qkv(projected, num_heads)
    sizes = [each.shape[2:] for each in (x, context)]
    parts = projected[:, 0].split([height * width for height, width in sizes], 1)
    own, other = (
        split_qkv(part.reshape(x.shape[0], *size, -1), num_heads) for part, size in zip(parts, sizes, strict=True)
    )
    return own[0], other[1], other[2]
