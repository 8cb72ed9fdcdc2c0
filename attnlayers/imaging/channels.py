"""Running a network on one tile, whatever channels the image has."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from .files import with_channels

Forward = Callable[[Tensor], Tensor]


def enlarge_channels(forward: Forward, in_chans: int, scale: int, tile: Tensor) -> Tensor:
    """Enlarge a (1, C, H, W) tile of grey or RGB, with or without alpha, and keep its channels."""
    channels = tile.shape[1]
    if channels == in_chans:
        return forward(tile)
    if in_chans not in (1, 3) or channels > 4:
        raise ValueError(f"the model takes {in_chans} channels, and the image has {channels}")
    if channels in (2, 4):
        colour, alpha = tile[:, :-1], tile[:, -1:]
        colour = enlarge_channels(forward, in_chans, scale, fill_invisible(colour, (alpha > 0).to(tile.dtype)))
        # Alpha stays within its neighbours' range, so that solid and clear areas stay exactly so.
        low, high = (F.interpolate(sign * F.max_pool2d(sign * alpha, 3, 1, 1), scale_factor=scale) for sign in (-1, 1))
        if not low.equal(high):
            low = enlarge_channels(forward, in_chans, scale, alpha).clamp(low, high)
        return torch.cat([colour, low], 1)
    if in_chans == 1:
        return torch.cat([forward(plane) for plane in tile.split(1, 1)], 1)
    return with_channels(forward(with_channels(tile, 3)), 1)


def self_ensemble(forward: Forward, tile: Tensor) -> Tensor:
    """The mean result over the eight flips and rotations."""

    def through(turns: int, flips: list[int]) -> Tensor:
        return forward(tile.flip(flips).rot90(turns, (2, 3))).rot90(-turns, (2, 3)).flip(flips)

    return reduce(torch.add, (through(turns, flips) for turns in range(4) for flips in ([], [3]))) / 8


def fill_invisible(colour: Tensor, visible: Tensor) -> Tensor:
    """Replace the colour of invisible pixels by that of visible ones nearby, lest it bleed into the rim."""
    if visible.all() or not visible.any():
        return colour
    sums, share = (F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2) for x in (colour * visible, visible))
    coarse = fill_invisible(sums / share.clamp_min(1e-6), (share > 0).to(share.dtype))
    return torch.where(visible > 0, colour, F.interpolate(coarse, colour.shape[2:], mode="bilinear"))
