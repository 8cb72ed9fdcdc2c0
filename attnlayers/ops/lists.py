"""Every neighbourhood as lists of positions. Each backend has one general path, which works on these.

Nothing here branches on the size of a map, so one recorded graph serves every size.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .groups import Groups
from .neighbourhoods import WHOLE, Categories, Neighbourhood, Overlapping, Sliding, Tiles, table_sides

EMPTY = -1  # a place without a pixel, or the row of a forbidden pair

Grid = Tiles | Sliding | Overlapping


class Lists(NamedTuple):
    """G groups of M queries and K keys. For `Categories`, all but the rows have a batch axis first."""

    queries: Tensor  # positions, (G, M)
    keys: Tensor  # positions, (G, K)
    places: Tensor  # for each pixel, its place among the G M queries, (H, W)
    rows: Tensor | None = None  # of the bias table, (1, M, K) or (G, M, K); or one matrix for each pattern
    patterns: Tensor | None = None  # which of the rows' matrices each group has, (G,)


def as_lists(neighbourhood: Neighbourhood, q: Tensor, k: Tensor, with_table: bool) -> Lists:
    """List the groups of a neighbourhood, for these (B, H, W, ...) maps, in a way that can be traced.

    There are ``rows`` if there is a table, or if pairs may be forbidden.
    """
    if isinstance(neighbourhood, Groups):
        return _of_groups(neighbourhood, *q.shape[1:3])
    if isinstance(neighbourhood, Categories):
        return _of_categories(neighbourhood, *q.shape[1:3])
    return _of_grid(neighbourhood, q.shape[1:3], k.shape[1:3], with_table, q.device, by_pattern=False)


def kept_lists(neighbourhood: Neighbourhood, q: Tensor, k: Tensor, with_table: bool) -> Lists:
    """As `as_lists`, but untraceable: a grid is listed only once, with one matrix of rows for each pattern."""
    if isinstance(neighbourhood, (Groups, Categories)):
        return as_lists(neighbourhood, q, k, with_table)
    return _kept_grid(neighbourhood, q.shape[1:3], k.shape[1:3], with_table, q.device)


@lru_cache(8)  # a network has few grids, and listing one takes as long as attending within it
def _kept_grid(grid: Grid, size: torch.Size, key_size: torch.Size, with_table: bool, device: torch.device) -> Lists:
    with torch.inference_mode(False):  # a later call may need gradients
        lists = _of_grid(grid, size, key_size, with_table, device, by_pattern=True)
        if lists.patterns is not None:  # the kernel keeps a bias for as long as the groups have the same pattern
            patterns, order = lists.patterns.sort(stable=True)
            group, within = lists.places // lists.queries.shape[1], lists.places % lists.queries.shape[1]
            places = order.argsort()[group] * lists.queries.shape[1] + within
            lists = Lists(lists.queries[order], lists.keys[order], places, lists.rows, patterns)
        return Lists._make(None if x is None else x.to(device) for x in lists)


def gather(x: Tensor, positions: Tensor) -> Tensor:
    """From (B, H, W, ...) to (B, G, places, ...). An empty place gets some other pixel's value."""
    return pick(x.flatten(1, 2), positions.clamp_min(0))


def scatter(results: Tensor, lists: Lists) -> Tensor:
    """From (B, G, M, ...) to (B, H, W, ...)."""
    return pick(results.flatten(1, 2), lists.places)


def visible_keys(neighbourhood: Neighbourhood, lists: Lists, mask: Tensor | None) -> Tensor:
    """Which keys take part, (B, G, K) or (1, G, K)."""
    is_pixel = (lists.keys != EMPTY).reshape(-1, *lists.keys.shape[-2:])
    visible = is_pixel if mask is None else is_pixel & gather(mask, lists.keys)
    return visible | ~is_pixel if isinstance(neighbourhood, Overlapping) else visible


def pick(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick from (B, N, ...) by a matrix of indices for all samples, or by one for each. The result has its axes."""
    if indices.ndim == 2:
        picked = tokens.index_select(1, indices.flatten())
    else:
        starts = torch.arange(tokens.shape[0], device=tokens.device)[:, None, None] * tokens.shape[1]
        picked = tokens.flatten(0, 1).index_select(0, (starts + indices).flatten())
    return picked.reshape(tokens.shape[0], *indices.shape[-2:], *tokens.shape[2:])


def _of_grid(
    grid: Grid, size: torch.Size, key_size: torch.Size, with_table: bool, device: torch.device, *, by_pattern: bool
) -> Lists:
    """The lists for maps on ``device``. Those ``by_pattern`` are left on the CPU, as sorting them reads values."""
    height, width = size
    is_for_cpu, device = device.type == "cpu", torch.device("cpu") if by_pattern else device
    if grid == WHOLE:
        queries, keys = (torch.arange(each[0] * each[1], device=device) for each in (size, key_size))
        return Lists(queries[None], keys[None], queries.reshape(height, width))

    vertical, horizontal = _axes(grid, height, width, device, is_for_cpu)
    tiles = vertical.tile[:, None] * horizontal.queries.shape[0] + horizontal.tile
    within = vertical.within[:, None] * horizontal.queries.shape[1] + horizontal.within
    queries, keys = (
        _product(vertical.queries, horizontal.queries, width),
        _product(vertical.keys, horizontal.keys, width),
    )
    lists = Lists(queries, keys, tiles * queries.shape[1] + within)
    if not with_table and not isinstance(grid, Sliding):
        return lists
    vertical_rows, horizontal_rows, patterns = vertical.rows(), horizontal.rows(), None
    if by_pattern and isinstance(grid, Sliding):
        vertical_rows, vertical_pattern = vertical_rows.unique(dim=0, return_inverse=True)
        horizontal_rows, horizontal_pattern = horizontal_rows.unique(dim=0, return_inverse=True)
        patterns = (vertical_pattern[:, None] * len(horizontal_rows) + horizontal_pattern).flatten()
    rows = _product(vertical_rows, horizontal_rows, table_sides(grid)[1])
    return lists._replace(rows=rows, patterns=patterns)


def _of_groups(groups: Groups, height: int, width: int) -> Lists:
    positions = groups.queries.flatten()
    numbers = torch.arange(positions.shape[0], device=positions.device)
    places = positions.new_zeros(height * width + 1).scatter(0, positions + 1, numbers)[1:]  # EMPTY goes to the first
    rows = groups.rows[None] if groups.rows is not None and groups.rows.ndim == 2 else groups.rows
    return Lists(groups.queries, groups.keys, places.reshape(height, width), rows)


def _of_categories(categories: Categories, height: int, width: int) -> Lists:
    tokens, size, order = categories.labels.shape[1], categories.size, categories.order()
    starts = torch.arange(_count_runs(tokens, size), device=order.device)[:, None] * size
    ranks = starts + torch.arange(size, device=order.device)
    positions = order[:, torch.minimum(ranks, 2 * tokens - 1 - ranks).clamp_min(0)]
    is_key = (ranks < tokens) | (starts > 0)  # a map smaller than one run is not filled up
    places = order.argsort(1).reshape(order.shape[0], height, width)
    return Lists(positions.where(ranks < tokens, EMPTY), positions.where(is_key, EMPTY), places)


class _Axis:
    """The tiles along one axis: those of the first lattice, then those of the second, and so on.

    ``queries`` and ``keys`` are their pixels, (tiles, places). ``tile`` and ``within`` say where each pixel is a query.
    """

    def __init__(
        self, length: int, device: torch.device, size: int | None, *, shift: int = 0, reach: int = 0, dilation: int = 1
    ) -> None:
        self.length, self.dilation = length, dilation
        longest = (length + dilation - 1) // dilation
        lead = 0 if size is None else -shift % size
        count, side = (1, longest) if size is None else (_count_runs(longest + lead, size), size)
        tiles, pixels = torch.arange(dilation * count, device=device)[:, None], torch.arange(length, device=device)
        self.lattice = tiles // count
        self.starts = (tiles - self.lattice * count) * side - lead  # ONNX has no remainder by a symbolic count
        self.query_steps = self.starts + torch.arange(side, device=device)
        self.key_steps = self.starts + torch.arange(-reach, side + reach, device=device)
        steps = pixels // dilation + lead
        self.tile, self.within = pixels % dilation * count + steps // side, steps - steps // side * side

    @property
    def queries(self) -> Tensor:
        return self._pixels(self.query_steps)

    @property
    def keys(self) -> Tensor:
        return self._pixels(self.key_steps)

    def rows(self) -> Tensor:
        """The relative position of each query and key, from 0 on, (1, queries, keys)."""
        return self.query_steps[:1, :, None] - self.key_steps[:1, None] + self.key_steps[0, -1] - self.starts[0, 0]

    def _pixels(self, steps: Tensor) -> Tensor:
        pixels = self.lattice + self.dilation * steps
        return pixels.where((steps >= 0) & (pixels < self.length), EMPTY)


class _SlidingAxis(_Axis):
    """Tiles of queries, whose keys are all that their windows cover. The pairs outside a window are forbidden."""

    def __init__(self, length: int, device: torch.device, window: Sliding, is_for_cpu: bool) -> None:
        self.size, radius = window.size, window.size // 2
        # Small tiles have few forbidden pairs, but gather each key more often. A GPU needs 64 queries to be busy.
        side = 4 if window.size <= 13 and is_for_cpu else 8
        super().__init__(length, device, side, dilation=window.dilation)
        lattice_length = (length - self.lattice + self.dilation - 1) // self.dilation
        self.window_starts = torch.minimum(self.query_steps - radius, lattice_length - self.size).clamp_min(0)
        self.key_steps = self.window_starts[:, :1] + torch.arange(side + 2 * radius, device=device)

    def rows(self) -> Tensor:
        """The relative position of each query and key, or EMPTY, (tiles, queries, keys)."""
        in_window = self.key_steps[:, None] - self.window_starts[..., None]
        is_allowed = (in_window >= 0) & (in_window < self.size) & (self.queries != EMPTY)[..., None]
        return (self.query_steps[..., None] - self.key_steps[:, None] + self.size - 1).where(is_allowed, EMPTY)


def _axes(grid: Grid, height: int, width: int, device: torch.device, is_for_cpu: bool) -> list[_Axis]:
    if isinstance(grid, Sliding):
        return [_SlidingAxis(length, device, grid, is_for_cpu) for length in (height, width)]
    if isinstance(grid, Overlapping):
        return [_Axis(length, device, grid.size, reach=grid.reach) for length in (height, width)]
    return [
        _Axis(height, device, grid.height, shift=grid.top, dilation=grid.dilation),
        _Axis(width, device, grid.width, shift=grid.left, dilation=grid.dilation),
    ]


def _product(vertical: Tensor, horizontal: Tensor, stride: int) -> Tensor:
    """Combine each vertical index with each horizontal one, as ``vertical * stride + horizontal``.

    Each axis of the result pairs the same axes of the two. An index is EMPTY if either of its parts is.
    """
    for axis in range(vertical.ndim):
        vertical, horizontal = vertical.unsqueeze(2 * axis + 1), horizontal.unsqueeze(2 * axis)
    product = (vertical * stride + horizontal).where((vertical != EMPTY) & (horizontal != EMPTY), EMPTY)
    for axis in range(product.ndim // 2):
        product = product.flatten(axis, axis + 1)
    return product


def _count_runs(length: Any, size: int) -> Any:
    """How many runs of ``size`` cover ``length``.

    A symbolic count is at least 2, since ``torch.export`` would need another graph for an axis of length 1.
    """
    count = (length + size - 1) // size
    return torch.sym_max(count, 2) if isinstance(count, torch.SymInt) and size > 1 else count
