"""Neighbourhoods: which keys each query of a map sees, and which row of a bias table each pair has."""

from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, fx

from ..checks import check_int
from .groups import Groups


def _check_length(name: str, value: object, low: int = 1, high: int = 2**31) -> None:
    if not isinstance(value, (Tensor, torch.SymInt, fx.Proxy)):  # a tracer's stand-in for a size of the map
        check_int(name, value, low, high)


@dataclass(frozen=True)
class Tiles:
    """A grid of rectangles. A query sees the keys of its own rectangle.

    Rectangles that the border cuts are simply smaller, so there is never a roll or any padding.

    The bias table has ``(2 height - 1)(2 width - 1)`` rows. The pair of a query at (yq, xq) and a key at (yk, xk) has
    the row ``(yq - yk + height - 1)(2 width - 1) + (xq - xk + width - 1)``.

    Args:
        height: The height of a rectangle. None spans the whole map, and then there can be no bias table.
        width: Its width, or None.
        top: How far the grid is moved down, by less than ``height``.
        left: How far it is moved right.
        dilation: With a dilation of n, the map falls into n x n lattices: the pixels whose rows, and whose columns,
            leave the same remainder by n. Each lattice is tiled as if it were a map, so all other lengths count its
            steps. ``Tiles(None, None, dilation=n)`` is MaxViT's grid.

    Raises:
        ValueError: If a length is out of range.
    """

    height: int | None
    width: int | None
    top: int = 0
    left: int = 0
    dilation: int = 1

    def __post_init__(self) -> None:
        for name, size, shift_name, shift in (
            ("height", self.height, "top", self.top),
            ("width", self.width, "left", self.left),
        ):
            if size is not None:
                _check_length(f"the {name} of a tile", size)
            _check_length(f"the tiles' {shift_name}, which is less than a side,", shift, 0, (size or 1) - 1)
        _check_length("dilation", self.dilation)


@dataclass(frozen=True)
class Sliding:
    """A window that is centred on each query, as in Neighborhood Attention (arXiv 2204.07143).

    At a border the window moves inward and keeps its size. On a map that is smaller than it, it is cut to the map.

    The bias table has ``(2 size - 1)^2`` rows, laid out as for ``Tiles(size, size)``.

    Args:
        size: The side of the window, which is odd.
        dilation: The step between the window's pixels. Each lattice is then a map of its own, as for `Tiles`.

    Raises:
        ValueError: If ``size`` is even, or a length is out of range.
    """

    size: int
    dilation: int = 1

    def __post_init__(self) -> None:
        _check_length("the size of a sliding window", self.size)
        _check_length("dilation", self.dilation)
        if self.size % 2 == 0:
            raise ValueError(
                f"a sliding window has an odd size, not {self.size}; use {self.size - 1} or {self.size + 1}"
            )


@dataclass(frozen=True)
class Overlapping:
    """Queries in square windows, which see the keys of a larger window around them, as in HAT.

    Keys and values beyond the map are zero, and take part in the softmax.

    With ``K = size + 2 reach`` and ``S = size + K - 1``, the bias table has ``S^2`` rows. A pair has the row
    ``(yq - yk + K - 1) S + (xq - xk + K - 1)``, where each position counts from the corner of its own window.

    Args:
        size: The side of a window of queries.
        reach: How far the window of keys extends beyond it on every side.

    Raises:
        ValueError: If a length is out of range.
    """

    size: int
    reach: int

    def __post_init__(self) -> None:
        _check_length("the size of a window", self.size)
        _check_length("reach", self.reach, 0)


@dataclass(frozen=True)
class Categories:
    """Runs of pixels after a stable sort by their labels, as in ATD. A query sees its own run. There is no bias.

    The last run is filled with the sorted sequence's last pixels in reverse, which act as keys too.

    Args:
        labels: An integer for each pixel, (B, H W).
        size: The length of a run.

    Raises:
        ValueError: If ``size`` is below 1.
    """

    labels: Tensor
    size: int

    def __post_init__(self) -> None:
        _check_length("the size of a run of categories", self.size)

    def order(self) -> Tensor:
        """The positions in sorted order. The keys are distinct, so any sort gives the stable order."""
        tokens = self.labels.shape[1]
        return (self.labels * tokens + torch.arange(tokens, device=self.labels.device)).argsort(1)


Neighbourhood = Tiles | Sliding | Overlapping | Categories | Groups

ROWS = Tiles(1, None)
"""A query sees its row."""
COLUMNS = Tiles(None, 1)
"""A query sees its column."""
WHOLE = Tiles(None, None)
"""A query sees the whole map of keys, which may have another size than that of the queries."""


def windows(size: int, shift: int = 0) -> Tiles:
    """Return square `Tiles` with a side of ``size``, moved down and right by ``shift``."""
    return Tiles(size, size, shift, shift)


def is_special(neighbourhood: Neighbourhood) -> TypeGuard[Tiles | Overlapping | Categories]:
    """Whether the backends have a special case for it. All others go as lists of positions."""
    if isinstance(neighbourhood, Tiles):
        return neighbourhood.dilation == 1
    return isinstance(neighbourhood, (Overlapping, Categories))


def table_rows(neighbourhood: Neighbourhood) -> int:
    """Count the rows of a neighbourhood's bias table.

    Args:
        neighbourhood: Any that can have a bias.

    Returns:
        The number of relative positions. For `Groups`, one more than the largest of their ``rows``.

    Raises:
        ValueError: If the neighbourhood cannot have a bias.
    """
    if isinstance(neighbourhood, Groups) and neighbourhood.rows is not None:
        return int(neighbourhood.rows.max()) + 1
    vertical, horizontal = table_sides(neighbourhood)
    return vertical * horizontal


def table_sides(neighbourhood: Neighbourhood) -> tuple[int, int]:
    """How many relative positions a query and a key can have, vertically and horizontally."""
    if isinstance(neighbourhood, Overlapping):
        side = 2 * (neighbourhood.size + neighbourhood.reach) - 1
        return side, side
    if isinstance(neighbourhood, Sliding):
        return 2 * neighbourhood.size - 1, 2 * neighbourhood.size - 1
    if isinstance(neighbourhood, Groups):
        raise ValueError("a bias table needs the rows of the groups")
    if isinstance(neighbourhood, Categories):
        raise ValueError("a bias table needs relative positions, and categories have none")
    if neighbourhood.height is None or neighbourhood.width is None:
        raise ValueError(f"a bias table needs tiles of a fixed height and width, not {neighbourhood}")
    return 2 * neighbourhood.height - 1, 2 * neighbourhood.width - 1
