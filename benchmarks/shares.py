"""Each fused layer's share of the rate of oneDNN's matrix product: ``python -m benchmarks.shares``."""

import math
import os
import subprocess
import sys
import time

import torch
from torch.utils._pytree import tree_leaves

import attnlayers as al

from .layers import FAMILIES, Row
from .report import write_table
from .speed import KEEP_MEMORY, product_rate

ROUNDS = 4
SHAPES = {  # by whether it is training. The kernels were tuned on the first of each.
    False: [(1, 64, 128, 128), (1, 48, 150, 110), (1, 96, 75, 101)],
    True: [(8, 64, 48, 48), (4, 48, 56, 40), (3, 96, 45, 37)],
}


def share(row: Row, shape: tuple[int, int, int, int], training: bool) -> float:
    """The layer and the product take turns, and the best time of each counts."""
    layer, inputs = row.build(*shape)
    flops = 2 * al.count_cost(layer, *(x.shape for x in inputs)).multiply_adds * (3 if training else 1)
    leaves = [*(x.requires_grad_(training) for x in inputs), *al.fuse(layer).train(training).parameters()]
    seconds, rate = math.inf, 0.0
    for _ in range(ROUNDS):
        began = time.perf_counter()
        with torch.set_grad_enabled(training):
            out = tree_leaves(layer(*inputs))[0]
        if training:
            torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
        seconds = min(seconds, time.perf_counter() - began)
        rate = max(rate, product_rate("cpu", bf16=False, rounds=2))
    return flops / seconds / rate


def main() -> None:
    if not KEEP_MEMORY.keys() <= os.environ.keys():
        sys.exit(subprocess.call([sys.executable, "-m", __spec__.name], env=os.environ | KEEP_MEMORY))
    rows = [row for family in FAMILIES.values() for row in family]
    rows.insert([row.name for row in rows].index("MLAAB"), Row("MLAAB", ""))
    columns = [(shape, training) for training, shapes in SHAPES.items() for shape in shapes]
    header = [f"{'Training' if training else 'Inference'}, {'x'.join(map(str, shape))}" for shape, training in columns]
    table = [[row.cell(), *(f"{share(row, *column):.0%}" for column in columns)] for row in rows]
    note = (
        f"The best of {ROUNDS} runs in float32. oneDNN's product gave {product_rate('cpu', False) / 1e9:,.0f} GFLOP/s."
    )
    write_table("cpu-shares", "python -m benchmarks.shares", "cpu", ["Layer", *header], table, note)


if __name__ == "__main__":
    main()
