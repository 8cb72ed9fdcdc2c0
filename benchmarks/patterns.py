"""Time each pattern of ``ops.attention`` beside plain PyTorch, and measure how its memory grows."""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from einops import rearrange
from torch import Tensor

from attnlayers import ops
from attnlayers.devices import synchronise

from . import plain_patterns as plain
from .contenders import watch_memory
from .report import write_table
from .speed import KEEP_MEMORY

HEADS, HEAD_WIDTHS = 4, (16, 30)
LARGE_SIDE = 416  # over ten times the pixels of 128x128
CONTEXT_SIDE = 16
TIMES = ["Pattern", "Head width", "Forward, ms", "Speed-up", "With backward, ms", "Speed-up", "Against"]


class Pattern(NamedTuple):
    neighbourhood: ops.Neighbourhood
    rivals: Callable[[], Iterable[tuple[str, plain.Form]]]
    has_table: bool = True
    mask: Tensor | None = None
    key_side: int | None = None
    value_factor: int = 1

    def ours(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        return ops.attention(q, k, v, self.neighbourhood, table, mask=self.mask)

    def inputs(self, side: int, head_width: int) -> list[Tensor]:
        dtype, key_side = torch.float32 if torch.empty(0).is_cpu else torch.bfloat16, self.key_side or side
        shapes = [(side, head_width), (key_side, head_width), (key_side, self.value_factor * head_width)]
        maps = [torch.randn(1, length, length, HEADS, width, dtype=dtype) for length, width in shapes]
        return [*maps, torch.randn(ops.table_rows(self.neighbourhood), HEADS)] if self.has_table else maps


def square_windows(side: int, size: int) -> ops.Groups:
    positions = rearrange(
        torch.arange(side**2), "(down y across x) -> (down across) (y x)", y=size, x=size, down=side // size
    )
    return ops.Groups(positions, positions, plain.relative_rows(size, size))


def shifted_volume_windows(side: int) -> ops.Groups:
    """Windows of 2x8x8 in four frames, rolled by half a window, with the pairs across the seams forbidden."""
    shape, window = torch.tensor([4, side // 4, side]), torch.tensor([2, 8, 8])
    cut = partial(rearrange, pattern="(n t) (down y) (across x) -> (n down across) (t y x)", t=2, y=8, x=8)
    positions = cut(torch.arange(side**2).view(*shape).roll((-window // 2).tolist(), (0, 1, 2)))
    tiles = (torch.stack(torch.unravel_index(positions, shape.tolist()), -1) + window // 2) // window
    labels = tiles[..., 0] * side**2 + tiles[..., 1] * side + tiles[..., 2]
    return ops.Groups(
        positions, positions, plain.relative_rows(2, 8, 8).where(labels[..., None] == labels[:, None], -1)
    )


def patterns(side: int) -> dict[str, Callable[[], Pattern]]:
    def tiles(tiles: ops.Tiles, mask: Tensor | None = None, **more: int) -> Pattern:
        return Pattern(tiles, partial(plain.reshaped, tiles, side, mask), tiles.height is not None, mask, **more)

    def sliding(window: ops.Sliding) -> Pattern:
        return Pattern(window, partial(plain.sliding, window, side))

    def spelt_out(size: int) -> Pattern:
        return Pattern(square_windows(side, size), lambda: [("ours, as `Tiles`", tiles(ops.windows(size)).ours)])

    return {
        "`Sliding(7)`": lambda: sliding(ops.Sliding(7)),
        "`Sliding(7, 2)`": lambda: sliding(ops.Sliding(7, 2)),
        "`Tiles(8, 32)`": lambda: tiles(ops.Tiles(8, 32)),
        "`Tiles(8, 8, dilation=2)`": lambda: tiles(ops.Tiles(8, 8, dilation=2)),
        "A grid of 8x8, no bias": lambda: tiles(ops.Tiles(None, None, dilation=side // 8)),
        "`Tiles(16, 16)`, a tenth masked": lambda: tiles(ops.windows(16), torch.rand(1, side, side) < 0.9),
        "`Tiles(8, 8)`, values twice as wide": lambda: tiles(ops.windows(8), value_factor=2),
        "`WHOLE`, to 16x16 keys, no bias": lambda: Pattern(ops.WHOLE, plain.whole, False, key_side=CONTEXT_SIDE),
        "`Groups`: shifted 2x8x8": lambda: Pattern(
            groups := shifted_volume_windows(side), lambda: plain.gathered(groups)
        ),
        "`Groups`: 8x8": lambda: spelt_out(8),
        "`Groups`: 16x16": lambda: spelt_out(16),
    }


def one_pass(form: plain.Form, inputs: list[Tensor], backward: bool) -> None:
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    out = form(*leaves)
    if backward:
        torch.autograd.grad(out, leaves, out.detach())
    synchronise(out.device)


def milliseconds(steps: list[Callable[[], None]], rounds: int) -> list[float]:
    """Time the steps in turn, round after round, so that a noisy spell hits them all. The first round warms up."""
    laps = []
    for step in steps * (rounds + 1):
        began = time.perf_counter()
        step()
        laps.append(1e3 * (time.perf_counter() - began))
    return [median(laps[len(steps) + index :: len(steps)]) for index in range(len(steps))]


def time_pattern(name: str, side: int, head_width: int, rounds: int, device: str) -> list[str]:
    with torch.device(device):
        pattern = patterns(side)[name]()
        inputs, rivals, cells, winners = pattern.inputs(side, head_width), dict(pattern.rivals()), [], []
    expected = pattern.ours(*inputs).float()
    for rival, form in rivals.items():
        assert (form(*inputs) - expected).norm() < 0.02 * expected.norm(), f"{rival} does not compute {name}"
    for backward in (False, True):
        ours, *others = milliseconds(
            [partial(one_pass, form, inputs, backward) for form in (pattern.ours, *rivals.values())], rounds
        )
        cells += [f"{ours:.1f}", f"{min(others) / ours:.2f}x"]
        winners.append(list(rivals)[others.index(min(others))])
    return [name, str(head_width), *cells, "; ".join(dict.fromkeys(winners))]


def time_flex(side: int, head_width: int, rounds: int, device: str) -> list[str]:
    with torch.device(device):
        pattern, flex = patterns(side)["`Sliding(7)`"](), plain.flex(7, side)
        *maps, table = pattern.inputs(side, head_width)
    expected = pattern.ours(*maps).float()
    assert (flex(*maps) - expected).norm() < 0.02 * expected.norm(), "flex_attention does not compute the same"
    steps = [partial(one_pass, pattern.ours, [*maps, table], False), partial(one_pass, flex, maps, False)]
    ours, theirs = milliseconds(steps, rounds)
    rival = "compiled `flex_attention`, without the bias"
    return ["`Sliding(7)`", str(head_width), f"{ours:.1f}", f"{theirs / ours:.2f}x", "", "", rival]


def times(device: str, side: int, rounds: int) -> list[list[str]]:
    rows = [time_flex(side, width, rounds, device) for width in HEAD_WIDTHS]
    for name in patterns(side):
        rows += [time_pattern(name, side, width, rounds, device) for width in HEAD_WIDTHS]
    return rows


def peak_bytes(name: str, side: int) -> int:
    one_pass((small := patterns(32)[name]()).ours, small.inputs(32, HEAD_WIDTHS[0]), True)  # loads what PyTorch needs
    pattern = patterns(side)[name]()
    inputs, peak = pattern.inputs(side, HEAD_WIDTHS[0]), watch_memory("cpu")
    one_pass(pattern.ours, inputs, True)
    return peak()


def in_new_process(function: Callable[[], Any], environment: dict[str, str]) -> Any:
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--side", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device, side = options.device, options.side
    command = f"python -m benchmarks.patterns --device {device} --side {side}"
    rows = in_new_process(partial(times, device, side, options.rounds), KEEP_MEMORY)
    dtype = "float32" if device == "cpu" else "bf16"
    note = f"One map, {HEADS} heads, {dtype}, with a learned bias unless it says otherwise."
    write_table(f"{device}-patterns", command, device, TIMES, rows, note)
    if device == "cpu":
        sides, returning = (side, LARGE_SIDE), {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory goes back at once
        rows = [
            [name, *(f"{in_new_process(partial(peak_bytes, name, each), returning) / each**2:,.0f}" for each in sides)]
            for name in patterns(side)
        ]
        header = ["Pattern", *(f"Bytes a pixel at {each}x{each}" for each in sides)]
        note = f"The peak of a forward and a backward pass above their inputs, with {HEADS} heads of {HEAD_WIDTHS[0]}."
        write_table("cpu-patterns-memory", command, device, header, rows, note)


if __name__ == "__main__":
    main()
