"""Every layer's cost and speed, and pictures of its reach: ``python -m benchmarks.layers``."""

import math
import time
from statistics import median
from typing import NamedTuple

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

import attnlayers as al

from .report import PICTURES, write_table

DIM, SIDE, ROUNDS = 64, 128, 5
MAP, PIXEL = 48, (21, 27)
ADDITIVE = {"kernel": "additive"}


class Row(NamedTuple):
    name: str
    reach: str
    settings: dict = {}  # noqa: RUF012
    arguments: tuple[str, ...] = ("x",)

    def __str__(self) -> str:
        return ", ".join([self.name, *(key if value is True else value for key, value in self.settings.items())])

    def build(self, side: int) -> tuple[nn.Module, list[Tensor]]:
        torch.manual_seed(0)
        made = {
            "x": torch.randn(1, DIM, side, side).contiguous(memory_format=torch.channels_last),
            "dictionary": torch.randn(64, DIM),
            "similarity": torch.rand(1, side * side, 64),
        }
        return getattr(al, self.name)(DIM, **self.settings).eval(), [made[name] for name in self.arguments]


FAMILIES = {
    "mlaan": [
        Row("ShiftConv", "Its four neighbours"),
        Row("FEM", "Two such steps"),
        Row("EAA", "A summary of the image"),
        Row("MLAW", "Its row, column and window"),
        Row("MLAW", "A summary of each of those", ADDITIVE),
        Row("MLAAB", "`FEM`, then `MLAW`", ADDITIVE),
    ],
    "hat": [
        Row("WindowAttention", "Its 16x16 window"),
        Row("OCA", "24x24 around its window"),
        Row("CAB", "5x5, and the global mean"),
        Row("HAB", "Its window, and `CAB`", {"shift": True}),
        Row("OCAB", "As `OCA`"),
        Row("RHAG", "Six `HAB`s and an `OCAB`"),
    ],
    "atd": [
        Row("TDCA", "Itself and a dictionary", arguments=("x", "dictionary")),
        Row("ACMSA", "128 like pixels, anywhere", arguments=("x", "similarity")),
        Row("ADR", "(Updates the dictionary)", arguments=("dictionary", "similarity", "x")),
        Row("ATDLayer", "Window, category, dictionary", arguments=("x", "dictionary")),
        Row("ATDBlock", "Six `ATDLayer`s"),
    ],
    "carn": [
        Row("ResidualBlock", "5x5"),
        Row("EfficientResidualBlock", "5x5"),
        Row("CascadingBlock", "13x13, or as its units"),
    ],
    "lagan": [Row("LinearAttention", "A summary of the image"), Row("SelfAttention", "Every pixel")],
}


@torch.no_grad()
def measure(row: Row) -> list[str]:
    layer, inputs = row.build(SIDE)
    cost, seconds = al.count_cost(layer, *(x.shape for x in inputs)), []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        layer(*inputs)
        seconds.append(time.perf_counter() - began)
    name, comma, settings = str(row).partition(",")
    residual = "Yes" if "Residual: it adds its own" in layer.__doc__ else "No"
    figures = (cost.parameters / 1e3, cost.multiply_adds / SIDE**2 / 1e3, median(seconds[1:]) * 1e3)
    return [f"`{name}`{comma}{settings}", row.reach, residual, *(f"{each:,.{int(each < 10)}f}" for each in figures)]


def reach(row: Row) -> Tensor:
    """The norm of one output pixel's gradient at each input pixel, as a share of the largest."""
    layer, (x, *others) = row.build(MAP)
    output = layer(x.requires_grad_(), *others)
    pixel = (output[0] if isinstance(output, tuple) else output)[0, :, PIXEL[0], PIXEL[1]]
    norms = torch.autograd.grad(pixel, x, torch.randn_like(pixel))[0][0].norm(dim=0)
    return norms / norms.max()


def draw(maps: dict[str, Tensor], name: str, columns: int) -> None:
    lines = math.ceil(len(maps) / columns)
    figure = Figure(figsize=(1.7 * columns, 1.9 * lines), layout="constrained")
    for index, (title, norms) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(lines, columns, index, xticks=[], yticks=[])
        axes.imshow(norms.numpy(), "viridis", LogNorm(1e-6, 1), interpolation="nearest")
        axes.plot(PIXEL[1], PIXEL[0], "o", color="red", fillstyle="none", markersize=7)
        axes.set_title(title, fontsize=9)
    figure.savefig(PICTURES / f"{name}.png", dpi=100)


def main() -> None:
    everything = {}
    for family, rows in FAMILIES.items():
        maps = {str(row): reach(row) for row in rows if row.arguments[0] == "x"}
        draw(maps, f"reach-{family}", len(maps))
        everything |= maps
    draw(everything, "reach", 6)
    header = ["Layer", "An output pixel sees", "Own residual", "Parameters (K)", "MACs per pixel (K)", "ms"]
    note = f"Inference in float32 on a 1x{DIM}x{SIDE}x{SIDE} map, with default settings; the median of {ROUNDS} runs."
    table = [measure(row) for rows in FAMILIES.values() for row in rows]
    write_table("cpu-layers", "python -m benchmarks.layers", "cpu", header, table, note)


if __name__ == "__main__":
    main()
