"""Inference on the CPU, a band of rows at a time.

A band's temporaries stay in the cache, and the allocator reuses them. A whole large map's go back to the
system and fault in again page by page, which can cost as much as the arithmetic.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from .neighbourhoods import Tiles, map_tiles

BAND_ELEMENTS = 2**19


def is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())


def band_rows(x: Tensor, multiple: int = 1) -> int | None:
    """The height of a band of a (B, H, W, ...) map, or ``None`` if it is better taken whole."""
    if not is_cpu_inference(x) or x.numel() <= 2 * BAND_ELEMENTS:
        return None
    return max(1, BAND_ELEMENTS * x.shape[1] // x.numel() // multiple) * multiple


def in_bands(function: Callable[..., Tensor], *maps: Tensor, halo: int = 0) -> Tensor:
    """``function(*maps)`` for (B, H, W, ...) maps, where an output row needs the inputs only ``halo`` rows away.

    The function may enlarge the map by a whole factor.
    """
    step = band_rows(maps[0], max(1, 8 * halo))
    if step is None:
        return function(*maps)

    def band(top: int, bottom: int) -> Tensor:
        start = max(top - halo, 0)
        rows = [x[:, start : bottom + halo] for x in maps]
        out = function(*rows)
        scale = out.shape[1] // rows[0].shape[1]
        return out[:, (top - start) * scale : (bottom - start) * scale]

    return _assemble(band, [*range(0, maps[0].shape[1], step), maps[0].shape[1]])


def in_bands_of_tiles(function: Callable[[Tensor, Tiles], Tensor], x: Tensor, tiles: Tiles) -> Tensor:
    """``function(x, tiles)`` for a (B, H, W, C) map, where no tile's output needs another tile.

    In a band, each tile becomes a sample of its own, so the input is regrouped once, not q, k and v each.
    """
    step = None if tiles.height is None else band_rows(x, tiles.height)
    if step is None:
        return function(x, tiles)

    def as_samples(region: Tensor) -> Tensor:
        samples = region.transpose(2, 3)
        out = function(samples.flatten(0, 2), replace(tiles, top=0, left=0))
        return out.unflatten(0, samples.shape[:3]).transpose(2, 3)

    borders = sorted({0, *range(tiles.top, x.shape[1], step), x.shape[1]})
    return _assemble(lambda top, bottom: map_tiles(as_samples, replace(tiles, top=0), x[:, top:bottom]), borders)


def _assemble(band: Callable[[int, int], Tensor], borders: list[int]) -> Tensor:
    first = band(0, borders[1])
    scale = first.shape[1] // borders[1]
    out = first.new_empty(first.shape[0], borders[-1] * scale, *first.shape[2:])
    out[:, : first.shape[1]] = first
    for top, bottom in pairwise(borders[1:]):
        out[:, top * scale : bottom * scale] = band(top, bottom)
    return out
