"""Softmax attention on any device: gather each neighbourhood's tokens, and call PyTorch's fused kernel."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...torch_private import is_transforming
from ..lists import Lists, as_lists, gather, kept_lists, scatter, visible_keys
from ..neighbourhoods import Categories, Neighbourhood, Overlapping, Sliding, Tiles, is_special, table_sides
from ..precision import widen
from .reference import gather_keys, look_up_bias
from .regions import map_tiles
from .sdpa_call import fused_attention, pad_heads


def obstacle(*arguments: Any) -> str | None:
    return "it does not run under torch.func's transforms" if is_transforming() else None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> Tensor:
    """Compute `ops.attention` with PyTorch's fused kernels."""
    if q.shape[-1] != v.shape[-1] and not q.is_meta:  # with two widths, PyTorch would build the scores
        width = max(q.shape[-1], v.shape[-1])
        q, k, padded = (F.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
        return attention(q, k, padded, neighbourhood, table, scale, mask)[..., : v.shape[-1]]
    if mask is not None or not is_special(neighbourhood):
        return _attend_lists(q, k, v, neighbourhood, table, scale, mask)
    if isinstance(neighbourhood, Categories):
        return _attend_categories(q, k, v, neighbourhood, scale)
    if isinstance(neighbourhood, Overlapping):
        return _attend_overlapping(q, k, v, neighbourhood, table, scale)
    bias = None if table is None else _expand_bias(table.to(q.dtype), neighbourhood)
    return map_tiles(partial(_attend_tiles, bias=bias, scale=scale), neighbourhood, q, k, v)


def _attend_lists(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> Tensor:
    """The general path. Its bias can have a value for each pair, so it needs more memory than the special cases."""
    lists = (kept_lists if _is_eager(q) else as_lists)(neighbourhood, q, k, table is not None)
    hides_keys = mask is not None or _may_list_empty_keys(neighbourhood, *k.shape[1:3])
    bias, has_no_key = _bias_of_groups(
        q, lists, table, visible_keys(neighbourhood, lists, mask) if hides_keys else None
    )
    keys, values = (gather_keys(pad_heads(x), neighbourhood, lists, mask) for x in (k, v))
    if bias is not None and bias.shape[:-3].numel() > 1:  # otherwise all groups of all samples share it
        bias = bias.expand(*keys.shape[:2], -1, -1, -1)
    groups = (x.flatten(0, 1).transpose(1, 2) for x in (gather(pad_heads(q), lists.queries), keys, values))
    out = fused_attention(*groups, bias=None if bias is None else bias.flatten(0, -4).contiguous(), scale=scale)
    out = out[..., : v.shape[-1]].unflatten(0, keys.shape[:2])
    return scatter((out if has_no_key is None else out.masked_fill(has_no_key, 0)).transpose(2, 3), lists)


def _may_list_empty_keys(neighbourhood: Neighbourhood, height: int, width: int) -> bool:
    """Whether a group may have a key without a pixel, which its rows do not forbid already."""
    if isinstance(neighbourhood, Sliding):
        return min(height, width) < neighbourhood.size * neighbourhood.dilation
    if isinstance(neighbourhood, Tiles):
        axes = ((height, neighbourhood.height, neighbourhood.top), (width, neighbourhood.width, neighbourhood.left))
        return any(shift or length % ((side or 1) * neighbourhood.dilation) for length, side, shift in axes)
    return True


def _bias_of_groups(
    q: Tensor, lists: Lists, table: Tensor | None, visible: Tensor | None
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the bias, (..., G, heads, M, K), and which queries have no key. Any axis but K may have length 1.

    Those queries get a bias of zero, since not every fused kernel gives zeros for them. Unless keys are hidden, all of
    this is done once for each pattern, and not for each group.
    """
    if lists.rows is None and visible is None:
        return None, None

    def of_groups(x: Tensor) -> Tensor:
        return x if lists.patterns is None else x.index_select(0, lists.patterns)

    bias = q.new_zeros(())
    if lists.rows is not None:
        has_gradient = table is not None and table.requires_grad and torch.is_grad_enabled()  # it is a long sum
        bias = look_up_bias(table, lists.rows, widen(bias) if has_gradient else bias, -torch.inf)
    if visible is not None:
        bias = of_groups(bias).to(q.dtype).masked_fill(~visible[:, :, None, None], -torch.inf)
    has_no_key = bias.amax(-1, keepdim=True) == -torch.inf
    bias = bias.masked_fill(has_no_key, 0)
    return (bias, has_no_key) if visible is not None else (of_groups(bias).to(q.dtype), of_groups(has_no_key))


def _is_eager(x: Tensor) -> bool:
    """Whether a call computes at once. A graph that is being built must own its indices, since it outlives a cache."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _attend_overlapping(
    q: Tensor, k: Tensor, v: Tensor, windows: Overlapping, table: Tensor | None, scale: float
) -> Tensor:
    (height, width), size, reach = q.shape[1:3], windows.size, windows.reach
    bias = None if table is None else _expand_bias(table.to(q.dtype), windows)

    def cut(x: Tensor, margin: int) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, margin, margin + -width % size, margin, margin + -height % size))
        tiles = padded.unfold(1, size + 2 * margin, size).unfold(2, size + 2 * margin, size)
        return rearrange(tiles, "b down across heads d y x -> b down y across x heads d")

    out = _attend_tiles(cut(q, 0), cut(k, reach), cut(v, reach), bias, scale)
    return rearrange(out, "b down y across x heads d -> b (down y) (across x) heads d")[:, :height, :width]


def _attend_categories(q: Tensor, k: Tensor, v: Tensor, categories: Categories, scale: float) -> Tensor:
    batch, tokens = categories.labels.shape
    size, order = min(tokens, categories.size), categories.order()
    filled = torch.cat([order, order.flip(1)[:, : -tokens % size]], 1)
    samples, places = (torch.arange(n, device=q.device) for n in (batch, tokens))
    rows = (filled + samples[:, None] * tokens).flatten()
    gathered = (pad_heads(x.flatten(0, 2).index_select(0, rows)) for x in (q, k, v))
    groups = (rearrange(x, "(groups token) heads d -> groups heads token d", token=size) for x in gathered)
    out = fused_attention(*groups, bias=None, scale=scale)[..., : v.shape[-1]]
    ranks = torch.empty_like(order).scatter(1, order, places.expand_as(order))
    back = (ranks + samples[:, None] * filled.shape[1]).flatten()
    return rearrange(out, "groups heads token d -> (groups token) heads d").index_select(0, back).view(v.shape)


def _attend_tiles(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention within each tile of maps shaped (B, tiles down, height, tiles across, width, heads, d)."""
    _, down, height, across, width, _, _ = q.shape
    if bias is not None:  # a cut tile's relative positions are those of a corner of a whole one
        corner = bias[:, :height, :width, : k.shape[2], : k.shape[4]]
        bias = rearrange(corner, "heads y x key_y key_x -> 1 heads (y x) (key_y key_x)")
        # CUDA's fused kernels need a last stride of 1, which contiguous() does not set on an axis of length 1.
        bias = bias.clone(memory_format=torch.contiguous_format)
    # Padding copies, so the tiles are brought together first, and the heads are moved last, as a view.
    tiles = (pad_heads(rearrange(x, "b down y across x heads d -> b down across y x heads d")) for x in (q, k, v))
    groups = (rearrange(x, "b down across y x heads d -> (b down across) (y x) heads d") for x in tiles)
    out = fused_attention(*(x.transpose(1, 2) for x in groups), bias=bias, scale=scale)[..., : v.shape[-1]]
    pattern = "(b down across) heads (y x) d -> b down y across x heads d"
    return rearrange(out, pattern, down=down, across=across, y=height)


def _expand_bias(table: Tensor, windows: Tiles | Overlapping) -> Tensor:
    """From the table to one window's bias, (heads, query row, query column, key row, key column)."""
    sides, reach = table_sides(windows), windows.reach if isinstance(windows, Overlapping) else 0
    key_height, key_width = ((side + 1) // 2 + reach for side in sides)
    backwards = table.T.reshape(-1, *sides).flip(1, 2).contiguous()  # now rows of keys are runs in memory
    return backwards.unfold(1, key_height, 1).unfold(2, key_width, 1).contiguous().flip(1, 2)
