"""What our training loop adds to a hand-written one over the same Dataset and model: ``python -m benchmarks.loop``."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import attnlayers as al

from .report import write_table
from .speed import KEEP_MEMORY

SCALE, INTERVAL, INTERVALS = 2, 20, 3  # the run calls `on_log` after each interval of steps
STEPS = INTERVAL * (1 + INTERVALS)  # the first interval warms up
CASES = {  # the width, the number of hidden convolutions, the batch and the side of an input
    "8 convolutions of 32 channels, 16 inputs of 32x32": (32, 6, 16, 32),
    "4 convolutions of 32 channels, 8 inputs of 24x24": (32, 2, 8, 24),
}


class Crops(Dataset):
    def __init__(self, side: int) -> None:
        self.photo, self.side = torch.rand(3, 512, 512), SCALE * side

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        top, left = torch.randint(512 - self.side, (2,)).tolist()
        target = self.photo[:, top : top + self.side, left : left + self.side]
        return F.avg_pool2d(target, SCALE), target


def network(width: int, depth: int) -> nn.Module:
    """Plain PyTorch, so that none of our kernels helps our side."""
    hidden = [part for _ in range(depth) for part in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())]
    tail = [nn.Conv2d(width, 3 * SCALE**2, 3, padding=1), nn.PixelShuffle(SCALE)]
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *hidden, *tail)


def adam(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 2e-4, fused=True)


def by_hand(model: nn.Module, dataset: Dataset, batch: int, tick: Callable[[int], None]) -> None:
    """The least that trains: no moving average, schedule, seeding, checks or log."""
    optimizer = adam(list(model.parameters()))
    for step, (inputs, targets) in zip(range(1, STEPS + 1), DataLoader(dataset, batch, shuffle=True), strict=False):
        F.l1_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        tick(step)


def by_us(model: nn.Module, dataset: Dataset, batch: int, tick: Callable[[int], None]) -> None:
    def on_log(step: int, values: dict[str, float]) -> None:
        if "train/loss" in values:
            tick(step)

    with tempfile.TemporaryDirectory() as out:
        overrides = {"steps": STEPS, "data.batch": batch}
        al.train(
            "hat/x2",
            dataset,
            out,
            model=model,
            optimizer=adam,
            on_log=on_log,
            overrides=overrides,
            device="cpu",
            quiet=True,
        )


def measure(loop: Callable, case: tuple[int, int, int, int]) -> tuple[float, float]:
    """The CPU seconds of one step after the warm-up, and those of the call besides its steps."""
    width, depth, batch, side = case
    torch.manual_seed(0)
    model, dataset, times, began = network(width, depth), Crops(side), {}, time.process_time()
    loop(model, dataset, batch, lambda step: times.update({step: time.process_time()}))
    per_step = (times[STEPS] - times[INTERVAL]) / (STEPS - INTERVAL)
    return per_step, time.process_time() - began - STEPS * per_step


def row_of(name: str, rounds: int) -> list[str]:
    torch.set_num_threads(1)
    laps = [(measure(by_hand, CASES[name])[0], *measure(by_us, CASES[name])) for _ in range(rounds)]
    hand, ours, fixed = map(median, zip(*laps, strict=True))
    added = median(our_step / hand_step - 1 for hand_step, our_step, _ in laps)
    return [name, f"{1e3 * hand:.1f}", f"{1e3 * ours:.1f}", f"{added:+.1%}", f"{fixed:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, KEEP_MEMORY), multiprocessing.get_context("spawn").Pool(1) as process:
        rows = process.starmap(row_of, [(name, rounds) for name in CASES])
    header = ["Work", "By hand (ms a step)", "`al.train` (ms a step)", "Added", "Start and end of a run (s)"]
    note = (
        f"CPU time, as the median of {rounds} alternating rounds of {STEPS - INTERVAL} steps, with an allocator that "
        "keeps its memory. Ours includes the moving average, the schedule, seeding, the items' checks and the log."
    )
    write_table("cpu-loop", "python -m benchmarks.loop", "cpu", header, rows, note)


if __name__ == "__main__":
    main()
