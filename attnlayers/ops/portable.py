"""The operations as ONNX export traces them: one graph serves every image size.

The usual forms cut a map into regions, so their control flow depends on its size. Here every tile is whole and
is gathered by index, and a mask hides the places beyond the map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .neighbourhoods import Categories, Neighbourhood, Overlapping, Tiles, windows
from .sdpa import expand_bias


def is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


class _Axis:
    """The positions of each tile along one axis, widened by ``reach``: ``places`` is (tiles, side)."""

    def __init__(self, x: Tensor, dim: int, size: int | None, shift: int, reach: int) -> None:
        length = x.shape[dim]
        steps = torch.arange(length, device=x.device)
        if size is None:
            places, self.tile, self.within = steps[None], torch.zeros_like(steps), steps
        else:
            lead = -shift % size
            starts = torch.arange((length + lead + size - 1) // size, device=x.device) * size - lead
            places = starts[:, None] + torch.arange(-reach, size + reach, device=x.device)
            self.tile, self.within = (steps + lead) // size, (steps + lead) % size
        self.inside = (places >= 0) & (places < length)
        self.places = places * self.inside


class _Grid:
    """Moves between a (B, H, W, heads, d) map and its tiles, (B, tiles down, tiles across, heads, tokens, d)."""

    def __init__(self, x: Tensor, tiles: Tiles, reach: int = 0) -> None:
        self.rows, self.columns = (
            _Axis(x, 1, tiles.height, tiles.top, reach),
            _Axis(x, 2, tiles.width, tiles.left, reach),
        )
        self.places = (self.rows.places[:, None, :, None] * x.shape[2] + self.columns.places[:, None]).flatten(2)
        self.inside = (self.rows.inside[:, None, :, None] & self.columns.inside[:, None]).flatten(2)[:, :, None, None]

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)[:, self.places].transpose(3, 4)

    def tile_of_pixels(self) -> Tensor:
        return self.rows.tile[:, None] * self.places.shape[1] + self.columns.tile

    def scatter(self, x: Tensor) -> Tensor:
        within = self.rows.within[:, None] * self.columns.places.shape[1] + self.columns.within
        return x.transpose(3, 4).flatten(1, 3)[:, self.tile_of_pixels() * self.places.shape[2] + within]


def attention(
    q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood, table: Tensor | None, scale: float
) -> Tensor:
    """As `ops.attention`."""
    if isinstance(neighbourhood, Categories):
        return _attend_categories(q * scale, k, v, neighbourhood)
    if isinstance(neighbourhood, Overlapping):
        queries, keys = (_Grid(q, windows(neighbourhood.size), reach) for reach in (0, neighbourhood.reach))
        k, v = (keys.gather(x) * keys.inside.mT.to(x.dtype) for x in (k, v))
        scores = queries.gather(q * scale) @ k.mT
    else:
        queries = keys = _Grid(q, neighbourhood)
        scores = (queries.gather(q * scale) @ keys.gather(k).mT).masked_fill(~keys.inside, -torch.inf)
        v = keys.gather(v)
    if table is not None:  # looked up in the graph, or the file would hold the bias of every pair of pixels
        rows = expand_bias(torch.arange(len(table), device=table.device)[:, None], keys.rows.places.shape[1])
        scores = scores + table.T[:, rows[0].flatten(2).flatten(0, 1)]
    return queries.scatter(scores.softmax(-1) @ v)


def _attend_categories(q: Tensor, k: Tensor, v: Tensor, categories: Categories) -> Tensor:
    batch, tokens = categories.labels.shape
    size, order = categories.size, categories.order()
    places = torch.arange((tokens + size - 1) // size, device=q.device)[:, None] * size
    places = places + torch.arange(size, device=q.device)
    unused = (places >= tokens) & (places[-1:, :1] == 0)  # a map smaller than one group is not filled up
    first = torch.arange(batch, device=q.device)[:, None]
    rows = order[:, torch.minimum(places, 2 * tokens - 1 - places).clamp_min(0)] + first[..., None] * tokens
    queries, keys, values = (x.flatten(0, 2)[rows].transpose(2, 3) for x in (q, k, v))
    out = (queries @ keys.mT).masked_fill(unused[:, None, None], -torch.inf).softmax(-1) @ values
    back = order.argsort(1) + first * (places.shape[0] * size)
    return out.transpose(2, 3).flatten(0, 2)[back].unflatten(1, q.shape[1:3])


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """As `ops.additive_context`."""
    grid = _Grid(q, neighbourhood)
    weights = grid.gather(logits).mT.masked_fill(~grid.inside, -torch.inf).softmax(-1)
    return k * (weights @ grid.gather(q)).squeeze(4).flatten(1, 2)[:, grid.tile_of_pixels()]


def shift_channels(x: Tensor) -> Tensor:
    """As `ops.shift_channels`."""
    group = x.shape[-1] // 5
    *moved, rest = x.split([group] * 4 + [x.shape[-1] - 4 * group], -1)
    moves = [(-1, 1, 0, 0), (1, -1, 0, 0), (0, 0, -1, 1), (0, 0, 1, -1)]
    grown = (F.pad(part, (0, 0, *(max(n, 0) for n in move))) for part, move in zip(moved, moves, strict=True))
    left, right, up, down = grown
    return torch.cat([left[:, :, 1:], right[:, :, :-1], up[:, 1:], down[:, :-1], rest], -1)
