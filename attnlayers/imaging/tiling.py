"""Overlapped, blended tiles, finished a band at a time so that no float canvas is ever needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.network import Tiling


@dataclass(frozen=True)
class Grid:
    """Square tiles of side ``tile``, in input pixels, with the meanings of `Tiling`."""

    tile: int
    overlap: int
    margin: int

    @classmethod
    def of(cls, tiling: Tiling, tile: int) -> "Grid":
        """Tiles of at most this side (but at least two windows), aligned to the network's windows."""
        step = tiling.multiple
        tile = max(tile // step, 2) * step
        overlap = min(-(-tiling.overlap // step), tile // (2 * step)) * step  # no pixel is in three tiles
        return cls(tile, overlap, tiling.margin * min(overlap, tiling.overlap) // tiling.overlap)

    def spans(self, length: int) -> list[slice]:
        starts = range(0, max(length - self.overlap, 1), self.tile - self.overlap)
        return [slice(start, min(start + self.tile, length)) for start in starts]

    def weights(self, span: slice, length: int, scale: int) -> Tensor:
        """A tile's share of each of its output positions along one axis. The shares of all tiles sum to 1."""
        shared, dropped = self.overlap * scale, self.margin * scale
        rise = ((torch.arange(shared) + 0.5 - dropped) / (shared - 2 * dropped)).clamp(0, 1)
        weights = torch.ones((span.stop - span.start) * scale)
        if span.start > 0:
            weights[:shared] = rise
        if span.stop < length:
            weights[-shared:] = 1 - rise
        return weights


def blended_bands(
    enlarge: Callable[[slice, slice], Tensor], height: int, width: int, scale: int, grid: Grid
) -> Iterator[tuple[int, Tensor]]:
    """Yield the output from top to bottom, as its first row's index and a band of shape (C, rows, width).

    ``enlarge(rows, columns)`` gives one tile's output. A band is valid until the next is asked for.
    """
    buffer = torch.empty(0)
    for rows in grid.spans(height):
        down = grid.weights(rows, height, scale)[:, None]
        for columns in grid.spans(width):
            tile = enlarge(rows, columns)
            if not buffer.numel():
                buffer = tile.new_zeros(*tile.shape[:2], width * scale)
            target = buffer[:, : tile.shape[1], columns.start * scale : columns.stop * scale]
            target.addcmul_(tile, down * grid.weights(columns, width, scale))
        carried = grid.overlap * scale if rows.stop < height else 0
        finished = len(down) - carried
        yield rows.start * scale, buffer[:, :finished]
        buffer[:, :carried] = buffer[:, finished : finished + carried]
        buffer[:, carried:] = 0
