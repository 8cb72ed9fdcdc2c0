"""Tiles: running a network on one, whatever its channels, and blending them a band of the output at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from ...checks import check_int
from ...models.image_model import Tiling
from ..bicubic import mirrored
from ..pixels import with_channels

Forward = Callable[[Tensor], Tensor]


def with_tile(tiling: Tiling, tile: int) -> Tiling:
    """Fit a network's tiling to tiles of at most this side. They are whole windows, and at least two of them."""
    for name, low in (("multiple", 1), ("overlap", 0), ("margin", 0), ("border", 0)):
        check_int(f"a Tiling's {name}", getattr(tiling, name), low)
    if 0 < tiling.overlap < 2 * tiling.margin:
        raise ValueError(f"a Tiling's margin can be at most half of its overlap, unlike {tiling}")
    step = tiling.multiple
    tile = max(tile // step, 2) * step
    overlap = min(math.ceil(tiling.overlap / step), tile // (2 * step)) * step  # so that no pixel is in three tiles
    margin = tiling.margin * min(overlap, tiling.overlap) // max(tiling.overlap, 1)
    return tiling._replace(tile=tile, overlap=overlap, margin=margin)


def tile_spans(tiling: Tiling, length: int) -> list[slice]:
    starts = range(0, max(length - tiling.overlap, 1), tiling.tile - tiling.overlap)
    return [slice(start, min(start + tiling.tile, length)) for start in starts]


def _blend_weights(tiling: Tiling, span: slice, length: int, scale: int, device: torch.device) -> Tensor:
    """A tile's share of each of its output positions along one axis. The shares of all tiles sum to 1."""
    shared, dropped = tiling.overlap * scale, tiling.margin * scale
    rise = ((torch.arange(shared, device=device) + 0.5 - dropped) / (shared - 2 * dropped)).clamp(0, 1)
    weights = torch.ones((span.stop - span.start) * scale, device=device)
    if span.start > 0:
        weights[:shared] = rise
    if span.stop < length:
        weights[len(weights) - shared :] = 1 - rise
    return weights


def blended_bands(
    enlarge_row: Callable[[slice, list[slice]], Iterable[Tensor]], height: int, width: int, scale: int, tiling: Tiling
) -> Iterator[tuple[int, Tensor]]:
    """Yield the output from top to bottom, as its first row's index and a band of shape (C, rows, width).

    ``enlarge_row(rows, spans)`` gives the output of the tile at each span of columns. The bands lie on the device of
    these outputs, and each is valid until the next is asked for.
    """
    buffer, spans = torch.empty(0), tile_spans(tiling, width)
    for rows in tile_spans(tiling, height):
        for columns, tile in zip(spans, enlarge_row(rows, spans), strict=True):
            if not buffer.numel():
                buffer = tile.new_zeros(*tile.shape[:2], width * scale)
            down = _blend_weights(tiling, rows, height, scale, tile.device)[:, None]
            target = buffer[:, : tile.shape[1], columns.start * scale : columns.stop * scale]
            target.addcmul_(tile, down * _blend_weights(tiling, columns, width, scale, tile.device))
        carried = tiling.overlap * scale if rows.stop < height else 0
        finished = len(down) - carried
        yield rows.start * scale, buffer[:, :finished]
        buffer[:, :carried] = buffer[:, finished : finished + carried]
        buffer[:, carried:] = 0


def enlarge_channels(forward: Forward, in_chans: int, scale: int, tile: Tensor, keep_hidden: bool = False) -> Tensor:
    """Enlarge a batch of tiles of grey or RGB, with or without alpha, and keep their channels."""
    channels = tile.shape[1]
    if channels == in_chans:
        return forward(tile)
    if in_chans not in (1, 3) or channels > 4:
        raise ValueError(f"the model takes {in_chans} channels, and the image has {channels}")
    if channels in (2, 4):
        colour, alpha = tile[:, :-1], tile[:, -1:]
        if not keep_hidden:
            visible = (alpha > 0).to(tile.dtype)
            colour = torch.cat([fill_invisible(*each) for each in zip(colour.split(1), visible.split(1), strict=True)])
        colour = enlarge_channels(forward, in_chans, scale, colour)
        # Alpha stays within its neighbours' range, so that solid and clear areas stay exactly so.
        low, high = (F.interpolate(sign * F.max_pool2d(sign * alpha, 3, 1, 1), scale_factor=scale) for sign in (-1, 1))
        if not low.equal(high):
            low = enlarge_channels(forward, in_chans, scale, alpha).clamp(low, high)
        return torch.cat([colour, low], 1)
    if in_chans == 1:
        return torch.cat([forward(plane) for plane in tile.split(1, 1)], 1)
    return with_channels(forward(with_channels(tile, 3)), 1)


def with_border(forward: Forward, border: int, scale: int, tile: Tensor) -> Tensor:
    """Enlarge tiles that are extended by ``border`` mirrored pixels, and cut those off again.

    Repeating the outermost pixel, or reflecting about it, cost 0.1 dB on photos of 96 pixels. This mirror costs 0.01.
    """
    for axis in (2, 3):
        positions = torch.arange(-border, tile.shape[axis] + border, device=tile.device)
        tile = tile.index_select(axis, mirrored(positions, tile.shape[axis]))
    cut = border * scale
    return forward(tile)[:, :, cut:-cut, cut:-cut]


def self_ensemble(forward: Forward, tile: Tensor) -> Tensor:
    """The mean result over the eight flips and rotations."""

    def through(turns: int, flips: list[int]) -> Tensor:
        return forward(tile.flip(flips).rot90(turns, (2, 3))).rot90(-turns, (2, 3)).flip(flips)

    return reduce(torch.add, (through(turns, flips) for turns in range(4) for flips in ([], [3]))) / 8


def fill_invisible(colour: Tensor, visible: Tensor) -> Tensor:
    """Replace the colour of invisible pixels by that of visible ones nearby, so that it cannot bleed into the edges."""
    if visible.all() or not visible.any():
        return colour
    sums, share = (F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2) for x in (colour * visible, visible))
    coarse = fill_invisible(sums / share.clamp_min(1e-6), (share > 0).to(share.dtype))
    return torch.where(visible > 0, colour, F.interpolate(coarse, colour.shape[2:], mode="bilinear"))
