"""Working on all tiles of a map at once, through views."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..neighbourhoods import Tiles


def map_tiles(function: Callable[..., Tensor], tiles: Tiles, *maps: Tensor) -> Tensor:
    """Apply ``function`` to every undilated tile of some (B, H, W, ...) maps, and assemble the results.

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
