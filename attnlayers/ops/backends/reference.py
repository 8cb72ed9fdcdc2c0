"""The plain form of each operation. It works under every transform, and it is what tracers and exporters record.

Nothing here branches on the size of a map, so one recorded graph serves every size. Every tile is whole and is
gathered by index, and a mask hides the places beyond the map. The attention scores are built in full.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..neighbourhoods import COLUMNS, ROWS, Categories, Neighbourhood, Overlapping, Tiles, table_side, windows
from ..precision import widen
from .derivatives import with_second_derivatives


def attention(
    q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> Tensor:
    """Compute `ops.attention`, building all scores."""
    if isinstance(neighbourhood, Categories):
        return _attend_categories(q * scale, k, v, neighbourhood)
    if isinstance(neighbourhood, Overlapping):
        queries, keys = (_TileIndex(q, windows(neighbourhood.size), reach) for reach in (0, neighbourhood.reach))
        k, v = (keys.gather(x) * keys.inside[:, None, :, None].to(x.dtype) for x in (k, v))
        scores = queries.gather(q * scale) @ k.transpose(-1, -2)
    else:
        queries = keys = _TileIndex(q, neighbourhood)
        scores = queries.gather(q * scale) @ keys.gather(k).transpose(-1, -2)
        scores, v = _hide(scores, keys.inside[:, None, None]), keys.gather(v)
    if table is not None:  # looked up in the graph, or the file would hold the bias of every pair of pixels
        scores = scores + table.t()[:, _table_rows(neighbourhood, table.device)].to(scores.dtype)
    return queries.scatter(scores.softmax(-1) @ v)


def differentiable_twice(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> Tensor:
    """Pass on a kernel's result for these arguments of `attention`, with the reference's second derivatives."""

    def plain(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None) -> Tensor:
        return attention(widen(q), widen(k), widen(v), neighbourhood, table, scale)

    return with_second_derivatives(out, plain, q, k, v, table)


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """Compute `ops.additive_context`."""
    if neighbourhood in (ROWS, COLUMNS):
        along = 2 if neighbourhood == ROWS else 1
        return k * (widen(logits).softmax(along) * q).sum(along, keepdim=True).to(k.dtype)
    tiles = _TileIndex(q, neighbourhood)
    weights = _hide(tiles.gather(widen(logits)), tiles.inside[:, None, :, None]).softmax(3)
    summaries = (weights * tiles.gather(q)).sum(3)
    return k * summaries[:, tiles.tile_of_pixels].to(k.dtype)


def shift_channels(x: Tensor) -> Tensor:
    """Compute `ops.shift_channels`, by slices of the padded map."""
    group = int(x.shape[-1]) // 5
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    left = padded[:, 1:-1, 2:, :group]
    right = padded[:, 1:-1, :-2, group : 2 * group]
    up = padded[:, 2:, 1:-1, 2 * group : 3 * group]
    down = padded[:, :-2, 1:-1, 3 * group : 4 * group]
    return torch.cat([left, right, up, down, x[..., 4 * group :]], -1)


class _Axis:
    """The tiles along one axis, widened by ``reach``. ``places`` is (tiles, side), and may lie beyond the map."""

    def __init__(self, x: Tensor, dim: int, size: int | None, shift: int, reach: int) -> None:
        length = x.shape[dim]
        steps = torch.arange(length, device=x.device)
        if size is None:
            self.places, self.tile, self.within = steps[None], torch.zeros_like(steps), steps
        else:
            lead = -shift % size
            starts = torch.arange(_count_runs(length + lead, size), device=x.device) * size - lead
            self.places = starts[:, None] + torch.arange(-reach, size + reach, device=x.device)
            self.tile, self.within = (steps + lead) // size, (steps + lead) % size
        self.inside = (self.places >= 0) & (self.places < length)


class _TileIndex:
    """Moves between a (B, H, W, heads, d) map and its tiles, (B, tiles, heads, tokens, d)."""

    def __init__(self, x: Tensor, tiles: Tiles, reach: int = 0) -> None:
        rows, columns = _Axis(x, 1, tiles.height, tiles.top, reach), _Axis(x, 2, tiles.width, tiles.left, reach)
        # Both have the axes (tile row, tile column, row, column), and then (tiles, tokens).
        inside = rows.inside[:, None, :, None] & columns.inside[None, :, None, :]
        places = rows.places[:, None, :, None] * x.shape[2] + columns.places[None, :, None, :]
        self.inside = inside.flatten(2).flatten(0, 1)
        self.places = places.flatten(2).flatten(0, 1) * self.inside
        self.tile_of_pixels = rows.tile[:, None] * columns.places.shape[0] + columns.tile
        self.token_of_pixels = rows.within[:, None] * columns.places.shape[1] + columns.within

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)[:, self.places].transpose(2, 3)

    def scatter(self, x: Tensor) -> Tensor:
        return x.transpose(2, 3)[:, self.tile_of_pixels, self.token_of_pixels]


def _count_runs(length: Any, size: int) -> Any:
    """How many runs of ``size`` cover ``length``.

    A symbolic count is at least 2, since ``torch.export`` would need another graph for an axis of length 1.
    """
    count = (length + size - 1) // size
    return torch.sym_max(count, 2) if isinstance(count, torch.SymInt) and size > 1 else count


def _hide(scores: Tensor, visible: Tensor) -> Tensor:
    """The lowest finite score, not minus infinity, which would give NaN in a tile that is wholly beyond the map."""
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min)


def _table_rows(neighbourhood: Tiles | Overlapping, device: torch.device) -> Tensor:
    """The bias table's row for each query and key of a window, (queries, keys)."""
    side = table_side(neighbourhood)
    queries = neighbourhood.size if isinstance(neighbourhood, Overlapping) else (side + 1) // 2
    keys = side + 1 - queries
    offsets = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device) + keys - 1
    rows = offsets[:, :, None, None] * side + offsets
    return rearrange(rows, "query_y key_y query_x key_x -> (query_y query_x) (key_y key_x)")


def _attend_categories(q: Tensor, k: Tensor, v: Tensor, categories: Categories) -> Tensor:
    tokens, size, order = categories.labels.shape[1], categories.size, categories.order()
    starts = torch.arange(_count_runs(tokens, size), device=q.device)[:, None] * size
    places = starts + torch.arange(size, device=q.device)
    visible = (places < tokens) | (starts > 0)  # a map smaller than one run is not filled up
    mirrored = torch.minimum(places, 2 * tokens - 1 - places).clamp_min(0)
    samples = torch.arange(q.shape[0], device=q.device)[:, None, None]
    queries, keys, values = (x.flatten(1, 2)[samples, order[:, mirrored]].transpose(2, 3) for x in (q, k, v))
    out = _hide(queries @ keys.transpose(-1, -2), visible[:, None, None]).softmax(-1) @ values
    ranks = order.argsort(1).reshape(q.shape[:3])
    return out.transpose(2, 3)[samples, ranks // size, ranks % size]
