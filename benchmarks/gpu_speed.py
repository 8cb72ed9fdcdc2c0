"""The speed part of the GPU report. It prints each row when it is measured, so that a crash loses no earlier row."""

import argparse
import gc
import time
import warnings
from dataclasses import replace
from statistics import median

import torch

from attnlayers.devices import synchronise

from .contenders import Contender, prepare, watch_memory
from .report import failure, markdown_row, markdown_table

ROUNDS = 5
HEADER = ["Network", "Work", "Run as", "Milliseconds", "Speed-up over spandrel, eager", "Peak MB"]


def contenders(device: str) -> list[Contender]:
    """Triton comes last, because a fault in a kernel can leave the device unusable."""
    tasks = [Contender("hat-x4"), Contender("hat-x4", size=64, batch=4, training=True), Contender("atd-light-x4")]
    if device == "cpu":
        tasks = [replace(task, size=16, batch=1, depths=(2,)) for task in tasks]
    compiler = "eager" if device == "cpu" else "inductor"
    ways = [("spandrel", None), ("sdpa", None), ("spandrel", compiler), ("sdpa", compiler)]
    if device == "cuda":  # Triton's interpreter would take many minutes for HAT's windows
        ways += [("triton", None), ("triton", compiler)]
    return [
        replace(task, side=side, compiler=compiler, bf16=device == "cuda")
        for side, compiler in ways
        for task in tasks
        if compiler is None or task.subject == "hat-x4"
    ]


def measure(contender: Contender, device: str) -> tuple[float, int]:
    """Return the median seconds and the peak bytes."""
    step = prepare(contender, device)
    step()  # compiles, and tunes kernels
    peak, seconds = watch_memory(device), []
    for _ in range(ROUNDS if device == "cuda" else 1):
        synchronise(torch.device(device))
        began = time.perf_counter()
        step()
        synchronise(torch.device(device))
        seconds.append(time.perf_counter() - began)
    return median(seconds), peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--only", type=int, help="the index of one contender, to fill the compiler's cache")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    everyone, baselines, failures = contenders(options.device), {}, 0
    print(markdown_table(HEADER, []), flush=True)
    for contender in everyone if options.only is None else [everyone[options.only]]:
        cells = [contender.subject, contender.work(), contender.how()]
        try:
            seconds, peak = measure(contender, options.device)
        except Exception as error:  # the report is there to show it
            failures += 1
            cells += [failure(error), "", ""]
        else:
            task = (contender.subject, contender.training)
            if contender.side == "spandrel" and contender.compiler is None:
                baselines[task] = seconds
            speed_up = f"{baselines[task] / seconds:.2f}x" if task in baselines else ""
            cells += [f"{seconds * 1e3:,.1f}", speed_up, f"{peak / 1e6:,.0f}"]
        print(markdown_row(cells), flush=True)
        torch.compiler.reset()
        gc.collect()
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
