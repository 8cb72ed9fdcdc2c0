"""Neighbourhoods: which tokens of a map attend to one another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .tracing import is_recording


@dataclass(frozen=True)
class Tiles:
    """A grid of rectangles that covers the map. ``None`` spans a whole axis.

    ``top`` and ``left`` move the grid down and right. Tiles that the border cuts are simply smaller, so
    there is never a roll, padding or a mask.
    """

    height: int | None
    width: int | None
    top: int = 0
    left: int = 0

    def __post_init__(self) -> None:
        for size, shift in ((self.height, self.top), (self.width, self.left)):
            if not 0 <= shift < (1 if size is None else size):
                raise ValueError(f"{self} needs sides of at least 1, and must move by less than a side")


@dataclass(frozen=True)
class Overlapping:
    """Queries in windows of side ``size``, and keys in those windows widened by ``reach`` on every side.

    Keys and values beyond the map are zero, and take part in the softmax.
    """

    size: int
    reach: int

    def __post_init__(self) -> None:
        if self.size < 1 or self.reach < 0:
            raise ValueError(f"{self} needs a size of at least 1, and a reach of at least 0")


@dataclass(frozen=True)
class Categories:
    """Runs of ``size`` tokens, after a stable sort by ``labels``, of shape (B, H W).

    The last run is filled with the sorted sequence's last tokens in reverse, which act as keys too.
    """

    labels: Tensor
    size: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"categories need a size of at least 1, not {self.size}")

    def order(self) -> Tensor:
        """The positions in sorted order. The keys are distinct, so any sort gives the stable order."""
        tokens = self.labels.shape[1]
        return (self.labels * tokens + torch.arange(tokens, device=self.labels.device)).argsort(1)


Neighbourhood = Tiles | Overlapping | Categories

ROWS = Tiles(1, None)
COLUMNS = Tiles(None, 1)
WHOLE = Tiles(None, None)


def windows(size: int, shift: int = 0) -> Tiles:
    return Tiles(size, size, shift, shift)


def table_side(neighbourhood: Neighbourhood) -> int:
    """How many relative positions a query and a key can have along one axis. A bias table has its square as rows."""
    if isinstance(neighbourhood, Overlapping):
        return 2 * (neighbourhood.size + neighbourhood.reach) - 1
    if isinstance(neighbourhood, Categories):
        raise ValueError("a bias table needs square windows, and categories have no positions")
    if neighbourhood.height is None or neighbourhood.height != neighbourhood.width:
        raise ValueError(f"a bias table needs square windows, not {neighbourhood}")
    return 2 * neighbourhood.height - 1


HeadGroups = Sequence[tuple[int, Tiles]]
"""Runs of consecutive heads: how many, and the neighbourhood that they attend over."""


def map_heads(operation: Callable[..., Tensor], groups: HeadGroups, *maps: Tensor) -> Tensor:
    """Call ``operation(*maps, neighbourhood)`` for each group of heads of some (B, H, W, heads, d) maps."""
    parts = [_split_heads(x, [count for count, _ in groups]) for x in maps]
    return join([operation(*(part[i] for part in parts), tiles) for i, (_, tiles) in enumerate(groups)], 3)


def _split_heads(x: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """A split has the cheaper gradient. Exporters get slices, since TensorRT lacks ONNX's form of a split."""
    if not is_recording():
        return x.split(counts, 3)
    return [x.narrow(3, sum(counts[:index]), count) for index, count in enumerate(counts)]


def map_tiles(function: Callable[..., Tensor], tiles: Tiles, *maps: Tensor) -> Tensor:
    """Apply ``function`` to every tile of some (B, H, W, ...) maps, and assemble the results.

    The maps are cut into at most nine regions, each made of tiles of one size. ``function`` gets a region
    of each map as a *view* of shape (B, tiles down, tile height, tiles across, tile width, ...), and
    returns that layout.
    """
    bands = []
    for band in _cut(maps, 1, tiles.height, tiles.top):
        regions = [function(*region).flatten(3, 4) for region in _cut(band, 3, tiles.width, tiles.left)]
        bands.append(join(regions, 3).flatten(1, 2))
    return join(bands, 1)


def join(parts: list[Tensor], dim: int) -> Tensor:
    """``torch.cat``, without the copy when there is one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _cut(maps: tuple[Tensor, ...], dim: int, size: int | None, shift: int) -> list[tuple[Tensor, ...]]:
    """Split one axis into a leading partial tile, the whole tiles and a trailing partial one."""
    length = maps[0].shape[dim]
    if size is None or length <= shift:
        return [tuple(x.unsqueeze(dim) for x in maps)]
    whole, rest = (length - shift) // size, (length - shift) % size
    runs = [(n, side) for n, side in ((1, shift), (whole, size), (1, rest)) if n * side > 0]
    # One split, not slices: the gradient of a split is a concatenation, that of a slice a whole zero map.
    pieces = [x.split([n * side for n, side in runs], dim) if len(runs) > 1 else (x,) for x in maps]
    return [tuple(piece[i].unflatten(dim, run) for piece in pieces) for i, run in enumerate(runs)]
