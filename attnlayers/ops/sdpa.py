"""The default backend: gather each neighbourhood's tokens, and call PyTorch's fused kernel."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .bands import band_rows
from .kernel import fused_attention, pad_heads
from .neighbourhoods import Categories, Neighbourhood, Overlapping, Tiles, join, map_tiles


def attention(
    q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> Tensor:
    """As `ops.attention`."""
    if isinstance(neighbourhood, Categories):
        return _attend_categories(q, k, v, neighbourhood, scale)
    if isinstance(neighbourhood, Overlapping):
        return _attend_overlapping(q, k, v, neighbourhood, table, scale)
    return _attend_grid(q, k, v, neighbourhood, table, scale)


def _attend_grid(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, table: Tensor | None, scale: float) -> Tensor:
    bias = None if table is None or tiles.height is None else expand_bias(table.to(q.dtype), tiles.height)
    return map_tiles(partial(_attend_tiles, bias=bias, scale=scale), tiles, q, k, v)


def _attend_overlapping(
    q: Tensor, k: Tensor, v: Tensor, windows: Overlapping, table: Tensor | None, scale: float
) -> Tensor:
    (height, width), size, reach = q.shape[1:3], windows.size, windows.reach
    side = size + 2 * reach
    bias = None if table is None else expand_bias(table.to(q.dtype), side)

    def band(top: int, rows: int) -> Tensor:
        def cut(x: Tensor, margin: int) -> Tensor:
            start, stop = top - margin, top + rows + margin
            zeros = (0, 0, 0, 0, margin, margin + -width % size, max(-start, 0), max(stop - height, 0))
            return F.pad(x[:, max(start, 0) : stop], zeros)

        queries = cut(q, 0).unflatten(2, (-1, size)).unflatten(1, (-1, size))
        keys, values = (
            cut(x, reach).unfold(1, side, size).unfold(2, side, size).permute(0, 1, 5, 2, 6, 3, 4) for x in (k, v)
        )
        out = _attend_tiles(queries, keys, values, bias, scale)
        return out.flatten(3, 4).flatten(1, 2)[:, : height - top, :width]

    padded = height + -height % size
    step = band_rows(q, size)
    if step is None:
        return band(0, padded)
    return join([band(top, min(step, padded - top)) for top in range(0, padded, step)], 1)


def _attend_categories(q: Tensor, k: Tensor, v: Tensor, categories: Categories, scale: float) -> Tensor:
    batch, tokens = categories.labels.shape
    size, order = min(tokens, categories.size), categories.order()
    filled = torch.cat([order, order.flip(1)[:, : -tokens % size]], 1)
    samples, places = (torch.arange(n, device=q.device) for n in (batch, tokens))
    rows = (filled + samples[:, None] * tokens).view(-1, size)

    def attend(rows: Tensor) -> Tensor:
        groups = (
            pad_heads(x.flatten(0, 2).index_select(0, rows.flatten())).unflatten(0, rows.shape) for x in (q, k, v)
        )
        return fused_attention(*(x.transpose(1, 2) for x in groups), bias=None, scale=scale).transpose(1, 2)

    step = band_rows(q)
    chunks = [rows] if step is None else rows.split(max(1, len(rows) * step // q.shape[1]))
    out = join([attend(chunk)[..., : q.shape[-1]] for chunk in chunks], 0).flatten(0, 1)
    ranks = torch.empty_like(order).scatter(1, order, places.expand_as(order))
    back = (ranks + samples[:, None] * filled.shape[1]).flatten()
    return out.index_select(0, back).unflatten(0, q.shape[:3])


def _attend_tiles(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention within each tile of maps shaped (B, tiles down, height, tiles across, width, heads, d)."""
    batch, down, height, across, width, heads, depth = q.shape
    if bias is not None:  # a cut tile's relative positions are those of a corner of a whole one
        bias = bias[:, :height, :width, : k.shape[2], : k.shape[4]].reshape(1, heads, height * width, -1)
    groups = (pad_heads(x.transpose(2, 3)).flatten(3, 4).flatten(0, 2).transpose(1, 2) for x in (q, k, v))
    out = fused_attention(*groups, bias=bias, scale=scale)[..., :depth]
    return out.transpose(1, 2).unflatten(1, (height, width)).unflatten(0, (batch, down, across)).transpose(2, 3)


def expand_bias(table: Tensor, keys: int) -> Tensor:
    """From the table to one window's bias, (heads, query row, query column, key row, key column)."""
    side = round(table.shape[0] ** 0.5)
    backwards = table.T.reshape(-1, side, side).flip(1, 2).contiguous()  # now rows of keys are runs in memory
    return backwards.unfold(1, keys, 1).unfold(2, keys, 1).contiguous().flip(1, 2)
