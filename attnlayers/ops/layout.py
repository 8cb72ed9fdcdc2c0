"""Layers take and return (B, C, H, W), and work on (B, H, W, C) and (B, H, W, heads, d). These move between them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .backends.regions import join
from .neighbourhoods import Tiles
from .tracing import fx_leaf, is_recording, rearrange

HeadGroups = Sequence[tuple[int, Tiles]]
"""Runs of consecutive heads: how many, and the neighbourhood that they attend over."""


@fx_leaf
def to_tokens(x: Tensor, dim: int | None = None) -> Tensor:
    """View a (B, C, H, W) map as (B, H, W, C) tokens.

    Args:
        x: The map.
        dim: The number of channels that it must have, if any.

    Returns:
        A view of ``x``.

    Raises:
        ValueError: If ``x`` has another shape.
    """
    if x.ndim != 4 or (dim is not None and x.shape[1] != dim):
        raise ValueError(f"expected a tensor of shape (B, {dim or 'C'}, H, W), not {tuple(x.shape)}")
    return x.permute(0, 2, 3, 1)


def to_map(tokens: Tensor) -> Tensor:
    """View (B, H, W, C) tokens as a (B, C, H, W) map, whose channels are then last in memory."""
    return tokens.permute(0, 3, 1, 2)


def channels_last(x: Tensor, dim: int | None = None) -> Tensor:
    """Return the same (B, ``dim``, H, W) map, copied only if its channels are not already last in memory."""
    return to_map(to_tokens(x, dim).contiguous())


def split_heads(tokens: Tensor, num_heads: int) -> Tensor:
    """View (B, H, W, C) tokens as (B, H, W, ``num_heads``, d)."""
    return rearrange(tokens, "b h w (heads d) -> b h w heads d", heads=num_heads)


def split_qkv(tokens: Tensor, num_heads: int) -> tuple[Tensor, ...]:
    """View (B, H, W, 3 C) tokens as q, k and v, each (B, H, W, ``num_heads``, d)."""
    return rearrange(tokens, "b h w (qkv heads d) -> b h w qkv heads d", qkv=3, heads=num_heads).unbind(3)


def merge_heads(heads: Tensor) -> Tensor:
    """Turn (B, H, W, heads, d) into (B, H, W, C) tokens."""
    return rearrange(heads, "b h w heads d -> b h w (heads d)")


def map_heads(operation: Callable[..., Tensor], groups: HeadGroups, *maps: Tensor) -> Tensor:
    """Give each run of heads its own neighbourhood.

    Args:
        operation: It is called as ``operation(*maps, neighbourhood)`` with each run's part of the maps.
        groups: For each run of consecutive heads: how many there are, and their neighbourhood.
        maps: Tensors of shape (B, H, W, heads, d).

    Returns:
        The results, joined along the axis of the heads.
    """
    parts = [_runs_of_heads(x, [count for count, _ in groups]) for x in maps]
    return join([operation(*(part[i] for part in parts), tiles) for i, (_, tiles) in enumerate(groups)], 3)


def _runs_of_heads(x: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """A split has the cheaper gradient. Exporters get slices, since TensorRT lacks ONNX's form of a split."""
    if not is_recording():
        return x.split(counts, 3)
    return [x.narrow(3, sum(counts[:index]), count) for index, count in enumerate(counts)]
