"""Layers take and return (B, C, H, W) and work on (B, H, W, C). The moves between them are views."""

from torch import Tensor

from .. import ops


@ops.fx_leaf
def to_tokens(x: Tensor, dim: int) -> Tensor:
    """Check that ``x`` is (B, ``dim``, H, W), and view it as (B, H, W, C)."""
    if x.ndim != 4 or x.shape[1] != dim:
        raise ValueError(f"expected a tensor of shape (B, {dim}, H, W), not {tuple(x.shape)}")
    return x.permute(0, 2, 3, 1)


def to_map(x: Tensor) -> Tensor:
    """View (B, H, W, C) tokens as a (B, C, H, W) map."""
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor, dim: int) -> Tensor:
    """The same (B, C, H, W) map, copied only if its channels are not already last in memory."""
    return to_map(to_tokens(x, dim).contiguous())


def split_qkv(tokens: Tensor, num_heads: int) -> tuple[Tensor, ...]:
    """From (B, H, W, 3 C) to views of q, k and v, each (B, H, W, heads, d)."""
    return ops.rearrange(tokens, "b h w (qkv heads d) -> b h w qkv heads d", qkv=3, heads=num_heads).unbind(3)


def merge_heads(heads: Tensor) -> Tensor:
    """Turn (B, H, W, heads, d) into (B, H, W, C)."""
    return ops.rearrange(heads, "b h w heads d -> b h w (heads d)")
