"""Ours beside spandrel and the oracles, on the same weights: ``python -m benchmarks.speed --help``.

Each suite writes its table, and the scaling suite its plot, to ``docs/results``. Needs Linux.
"""

import argparse
import multiprocessing
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .contenders import LAYERS, Contender, serve
from .report import RESULTS, hardware, write_table

Race = list[Contender]  # the first is the baseline


class Timing(NamedTuple):
    seconds: list[float]
    peak: int


def suites(device: str) -> dict[str, list[Race]]:
    gpu = device == "cuda"

    def versus(subject: str, *variations: dict, **common: object) -> Race:
        """Spandrel's default, and each variation of it. On a GPU, all in bf16 and Triton too."""
        peer = Contender(subject, "spandrel", bf16=gpu, **common)
        race = [peer, *(replace(peer, **variation) for variation in variations)]
        return list(
            dict.fromkeys(race + [replace(each, side="triton") for each in race if gpu and each.side == "ours"])
        )

    ours, ours_bf16 = {"side": "ours"}, {"side": "ours", "bf16": True}
    patches = {"size": 64, "batch": 8 if gpu else 2, "training": True}
    compiled = [{"compiled": True}, ours, ours | {"compiled": True}]
    whole_or_cut = {"size": 256} if gpu else {"size": 128, "groups": 1}
    return {
        "targets": [
            versus("hat-x4", ours, ours_bf16),
            [*versus("atd-light-x4", ours, ours_bf16), Contender("mlaan-x4", bf16=gpu)],
            versus("hat-s-x4", ours, ours_bf16, **patches),
            versus("atd-light-x4", ours, ours_bf16, **patches),
        ],
        "networks": [
            versus(name, ours, {"bf16": True}, ours_bf16, size=256 if gpu else 128) for name in ("hat-s-x4", "atd-x4")
        ],
        "compiled": [
            versus("hat-x4", *compiled, *(each | {"bf16": True} for each in compiled), **whole_or_cut),
            versus("atd-light-x4", *compiled, **whole_or_cut),
            versus("hat-s-x4", *compiled, **whole_or_cut | patches),
        ],
        "oracles": [
            [Contender(name, side, size=128) for side in ("oracle", "ours")]
            for name in ("carn-x4", "carn-m-x4", "mlaan-x4", *LAYERS)
            if not gpu
        ],
        "scaling": [
            versus("atd-light-x4", ours, size=size) for size in ((128, 256, 512, 1024) if gpu else (128, 256, 448))
        ],
    }


def run_race(race: Race, device: str, rounds: int) -> list[Timing | None]:
    """Time the contenders in turn, round after round, so that a noisy spell hits them all."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for contender in race:
        near, far = context.Pipe()
        processes.append(context.Process(target=serve, args=(contender, device, far), daemon=True))
        processes[-1].start()
        far.close()
        pipes.append(near)
    for pipe in pipes:
        pipe.recv()

    def once(pipe: Connection) -> tuple[float, int] | None:
        pipe.send(True)
        return pipe.recv()

    # A first run compiles or tunes kernels. For eager runs on the CPU that is slight, and the median drops it.
    warming = [pipe for pipe, each in zip(pipes, race, strict=True) if device == "cuda" or each.compiled]
    for pipe in warming:
        pipe.send(True)
    for pipe in warming:
        pipe.recv()
    laps = [[once(pipe) for pipe in pipes] for _ in range(rounds)]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return [None if None in runs else Timing([run[0] for run in runs], runs[-1][1]) for runs in zip(*laps, strict=True)]


def product_rate(device: str, bf16: bool) -> float:
    """FLOP/s of a large matrix product, through whichever of BLAS and a 1x1 convolution is faster."""
    n = 4096 if device == "cuda" else 1024
    a, b = torch.randn(2, n, n, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    best = 0.0
    for product in [lambda: a @ b, lambda: F.conv2d(a[None, None].permute(0, 3, 1, 2), b[..., None, None])] * 10:
        began = time.perf_counter()
        product().flatten()[0].item()
        best = max(best, 2 * n**3 / (time.perf_counter() - began))
    return best


def describe(race: Race, timings: list[Timing | None], rates: dict[bool, float]) -> list[list[str]]:
    rows, baseline = [], timings[0]
    for each, timing in zip(race, timings, strict=True):
        subject = each.subject + (f", {each.groups} group" if each.groups else "")
        work = f"{'step' if each.training else 'inference'}, {each.batch}x{each.size}x{each.size}"
        how = f"{each.side}, {'bf16' if each.bf16 else 'float32'}" + ", compiled" * each.compiled
        if timing is None:
            rows.append([subject, work, how, "out of memory", "", "", ""])
            continue
        ratios = [a / b for a, b in zip(baseline.seconds, timing.seconds, strict=True)] if baseline else []
        rate = each.flops() / median(timing.seconds)
        speed_up = f"{median(ratios):.2f}x" if ratios else ""
        memory = "" if each.compiled else f"{timing.peak / 1e6:,.0f}"  # the compiler's own memory would count
        achieved = f"{rate / 1e9:,.0f} ({rate / rates[each.bf16]:.0%})"
        rows.append([subject, work, how, f"{median(timing.seconds):.3g}", speed_up, memory, achieved])
    return rows


def plot(races: list[Race], timings: list[list[Timing | None]], device: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    figure.suptitle(f"{races[0][0].subject} inference on {hardware(device)}", fontsize=10)
    measures = {"seconds": lambda t: median(t.seconds), "peak memory above idle (MB)": lambda t: t.peak / 1e6}
    for axes, (label, measure) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        for index, contender in enumerate(races[0]):
            points = [
                (race[0].size ** 2 / 1e3, measure(row[index]))
                for race, row in zip(races, timings, strict=True)
                if row[index]
            ]
            axes.plot(*zip(*points, strict=True), "o-", label=contender.side.replace("ours", "attnlayers"))
        axes.set(xlabel="thousands of input pixels", ylabel=label, xlim=0, ylim=0)
        axes.legend(frameon=False)
    figure.savefig(RESULTS / f"{device}-scaling.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--suite", choices=list(suites("cpu")), action="append", help="all of them if left out")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name, races in suites(options.device).items():
        if not races or name not in (options.suite or [name]):
            continue
        rates = {bf16: product_rate(options.device, bf16) for bf16 in (False, True)}
        timings = [run_race(race, options.device, options.rounds) for race in races]
        write_table(
            f"{options.device}-{name}",
            f"python -m benchmarks.speed --device {options.device} --suite {name} --rounds {options.rounds}",
            options.device,
            ["Subject", "Work", "Run as", "Seconds", "Speed-up", "Peak MB", "GFLOP/s (of a product's)"],
            [row for race, each in zip(races, timings, strict=True) for row in describe(race, each, rates)],
            f"A matrix product gave {rates[False] / 1e9:,.0f} GFLOP/s in float32, {rates[True] / 1e9:,.0f} in bf16.",
        )
        if name == "scaling":
            plot(races, timings, options.device)


if __name__ == "__main__":
    main()
