"""Our networks beside spandrel's, on the same weights: ``python -m benchmarks.speed --help``.

Each suite writes its table, and the scaling suite its plot, to ``docs/results``. Needs Linux.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

from attnlayers.ops.backends.native import library

from .contenders import REAL_ESRGAN, SIDES, Contender, serve
from .report import RESULTS, hardware, write_table

Race = list[Contender]  # the baseline is the fastest of those that have the first one's side and size

# Page faults are very costly on some machines, and would then decide the race. With these, glibc keeps its memory.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "16000000000", "MALLOC_MMAP_MAX_": "0"}
ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
HEADER = [
    "Network",
    "Work",
    "Run as",
    "Seconds",
    "Speed-up",
    "GFLOP/s",
    "Seconds, default allocator",
    "Peak MB",
]


class Timing(NamedTuple):
    seconds: list[float]
    peak: int


class Result(NamedTuple):
    fair: Timing | None  # with an allocator that keeps its memory; None if it ran out of memory
    default: Timing | None  # also None if it is compiled, since the compiler's own memory would count


def has_bf16(device: str) -> bool:
    return device == "cuda" or (library.active is not None and library.active.instruction_set.has_bf16)


def suites(device: str) -> dict[str, list[Race]]:
    gpu = device == "cuda"

    def race(baseline: Contender, *variations: dict) -> Race:
        """The baseline and each variation of it. On a GPU, all are in bf16, and Triton takes the place of fusing."""
        everyone = [baseline, *(replace(baseline, **variation) for variation in variations)]
        if gpu:
            everyone = [replace(each, bf16=True, side=each.side.replace("fused", "triton")) for each in everyone]
        return [each for each in dict.fromkeys(everyone) if has_bf16(device) or not each.bf16]

    def versus(subject: str, *variations: dict, **common: object) -> Race:
        return race(Contender(subject, "spandrel", **common), *variations)

    plain, fused, bf16 = {"side": "plain"}, {"side": "fused"}, {"bf16": True}
    every_way = [plain, fused, fused | bf16]
    patches = {"size": 64, "batch": 8 if gpu else 2, "training": True}
    compiled, last = {"compiler": "inductor"}, {"channels_last": True}
    mlaans = [way | {"subject": "mlaan-x4"} for way in every_way]
    whole_or_cut = {"size": 256} if gpu else {"size": 192, "depths": (6,)}
    uncompiled = fused | {"compiler": None}
    mlaan_step = Contender("mlaan-x4", "plain", training=True, compiler="inductor")
    recipes = [{"batch": 16, "size": 48}, {"batch": 4, "size": 32}]  # of mlaan/x4 and finetune
    return {
        "targets": [
            *(versus(REAL_ESRGAN, last, last | bf16, *mlaans, size=size) for size in (256, 181)),
            race(Contender("mlaan-x4", size=192), *({"size": size, "repeats": 20} for size in (24, 37))),
        ],
        "compiled": [
            *(
                versus(name, last, last | compiled, last | bf16, *every_way, **whole_or_cut)
                for name in ("hat-x2", "atd-light-x4")
            ),
            race(
                Contender(REAL_ESRGAN, "spandrel", **last, **compiled),
                {"subject": "mlaan-x4", "compiler": None, "channels_last": False} | fused,
            ),
        ],
        "large": [versus("atd-light-x4", *every_way), versus("hat-x4", *every_way)],
        "training": [
            race(replace(mlaan_step, **batch, bf16=rounded), uncompiled)
            for batch in recipes
            for rounded in ([False, True] if has_bf16(device) and not gpu else [False])
        ],
        "networks": [
            *(
                versus(name, plain, fused, bf16, fused | bf16, size=256 if gpu else 128)
                for name in ("hat-s-x4", "atd-x4")
            ),
            *(versus(name, plain, plain | bf16, **patches) for name in ("hat-s-x4", "atd-light-x4")),
        ],
        "scaling": [
            versus("atd-light-x4", fused, size=size) for size in ((128, 256, 512, 1024) if gpu else (128, 256, 384))
        ],
    }


def measure(race: Race, device: str, rounds: int) -> list[Result]:
    """Run the race with each allocator. Only the default one shows how much memory is needed."""
    with mock.patch.dict(os.environ, KEEP_MEMORY):
        fair = dict(zip(race, run_race(race, device, rounds), strict=True))
    eager = [each for each in race if not each.compiler]
    default = fair if device == "cuda" else dict(zip(eager, run_race(eager, device, 1), strict=True))
    return [Result(fair[each], None if each.compiler else default[each]) for each in race]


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

    # A first run compiles or tunes kernels, and faults in the memory. With the default allocator, spandrel's eager
    # networks fault in their memory on every run, so there a first run would only add minutes.
    is_fair = device == "cuda" or KEEP_MEMORY.keys() <= os.environ.keys()
    for contender, pipe in zip(race, pipes, strict=True):
        if is_fair or contender.side != "spandrel":
            once(pipe)
    laps = [[once(pipe) for pipe in pipes] for _ in range(rounds)]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return [_timing(runs) for runs in zip(*laps, strict=True)]


def _timing(runs: tuple[tuple[float, int] | None, ...]) -> Timing | None:
    if None in runs:
        return None
    seconds, peaks = zip(*runs, strict=True)
    return Timing(list(seconds), max(peaks))


def product_rate(device: str, bf16: bool, rounds: int = 50) -> float:
    """FLOP/s of a large matrix product: oneDNN's on the CPU, where it is a 1x1 convolution."""
    n = 4096 if device == "cuda" else 1024
    a, b = torch.randn(2, n, n, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    image, weight = a[None, None].permute(0, 3, 1, 2), b[..., None, None]
    best = 0.0
    for _ in range(rounds):
        began = time.perf_counter()
        product = (
            a @ b if device == "cuda" else torch.mkldnn_convolution(image, weight, None, [0, 0], [1, 1], [1, 1], 1)
        )
        product[(0,) * product.ndim].item()
        best = max(best, 2 * n**3 / (time.perf_counter() - began))
    return best


def describe(race: Race, results: list[Result], rates: dict[bool, float]) -> list[list[str]]:
    rows, first = [], race[0]
    timings = {each: result.fair for each, result in zip(race, results, strict=True) if result.fair}
    peers = [each for each in timings if (each.side, each.size) == (first.side, first.size)]
    for each, (fair, default) in zip(race, results, strict=True):
        subject = each.subject + (", one group" if each.depths else "")
        work = each.work()
        if fair is None or (default is None and not each.compiler):
            rows.append([subject, work, each.how(), "out of memory", "", "", "", ""])
            continue
        alike = [peer for peer in peers if peer.bf16 == each.bf16] or peers
        best = min(alike, key=lambda peer: median(timings[peer].seconds), default=None)
        speed_up = "the baseline" if each == best else ""
        if best and each != best:
            ratio = median(a / b for a, b in zip(timings[best].seconds, fair.seconds, strict=True))
            name = "plain, compiled" if best.side == "plain" else SIDES[best.side]
            if each.size != best.size:
                ratio, name = ratio * (each.size / best.size) ** 2, f"the rate per pixel at {best.size}x{best.size}"
            speed_up = f"{ratio:.2f}x {name if best.subject == each.subject else best.subject}"
        rate = each.flops() / median(fair.seconds)
        achieved = f"{rate / 1e9:,.0f} ({rate / rates[each.bf16]:.0%})"
        by_default = [f"{median(default.seconds):.3g}", f"{default.peak / 1e6:,.0f}"] if default else ["", ""]
        rows.append([subject, work, each.how(), f"{median(fair.seconds):.3g}", speed_up, achieved, *by_default])
    return rows


def plot(races: list[Race], results: list[list[Result]], device: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    figure.suptitle(f"{races[0][0].subject} inference on {hardware(device)}", fontsize=10)
    measures = {
        "seconds": lambda r: median(r.fair.seconds),
        "peak memory above idle (MB)": lambda r: r.default.peak / 1e6,
    }
    for axes, (label, read) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        for index, contender in enumerate(races[0]):
            points = [
                (race[0].size ** 2 / 1e3, read(row[index]))
                for race, row in zip(races, results, strict=True)
                if all(row[index])
            ]
            axes.plot(*zip(*points, strict=True), "o-", label=SIDES[contender.side].replace("ours", "attnlayers"))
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
        if name not in (options.suite or [name]):
            continue
        device = options.device
        rates = {bf16: product_rate(device, bf16) for bf16 in {False, has_bf16(device)}}
        results = [measure(race, device, options.rounds) for race in races]
        kernels = library.active.name if library.active else "sdpa"
        products = " and ".join(
            f"{rates[bf16] / 1e9:,.0f} GFLOP/s in {'bf16' if bf16 else 'float32'}" for bf16 in sorted(rates)
        )
        write_table(
            f"cpu-targets-{kernels}" if (device, name) == ("cpu", "targets") else f"{device}-{name}",
            f"python -m benchmarks.speed --device {device} --suite {name} --rounds {options.rounds}",
            device,
            HEADER,
            [row for race, each in zip(races, results, strict=True) for row in describe(race, each, rates)],
            f"{'A' if device == 'cuda' else 'The oneDNN'} matrix product gave {products}.",
        )
        if name == "scaling":
            plot(races, results, device)
        if (device, name) == ("cpu", "targets") and kernels in ("amx", "avx512_bf16", "avx512"):
            again = [sys.executable, "-m", __spec__.name, "--suite=targets", f"--rounds={options.rounds}"]
            subprocess.run(again, env=os.environ | ONLY_AVX2, check=True)


if __name__ == "__main__":
    main()
