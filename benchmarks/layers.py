"""Every layer's cost and speed, and pictures of its reach: ``python -m benchmarks.layers``."""

import math
import time
from statistics import median
from typing import NamedTuple

import torch
from matplotlib.colors import LogNorm, to_rgb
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
        words = (
            key if value is True else value if isinstance(value, str) else f"{key} {value}"
            for key, value in self.settings.items()
        )
        return ", ".join([self.name, *words])

    def cell(self) -> str:
        name, comma, settings = str(self).partition(",")
        return f"`{name}`{comma}{settings}"

    def build(self, batch: int, dim: int, height: int, width: int) -> tuple[nn.Module, list[Tensor]]:
        torch.manual_seed(0)
        made = {
            "x": torch.randn(batch, dim, height, width).contiguous(memory_format=torch.channels_last),
            "dictionary": torch.randn(64, dim),
            "similarity": torch.rand(batch, height * width, 64),
        }
        return getattr(al, self.name)(dim, **self.settings).eval(), [made[name] for name in self.arguments]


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
    "sliding": [
        Row("SlidingAttention", "7x7 around it"),
        Row("SlidingAttention", "7x7, three pixels apart", {"dilation": 3}),
        Row("TransposedAttention", "The channels' correlations"),
        Row("TransposedAttention", "The same, and 3x3", {"depthwise": True}),
    ],
}


@torch.no_grad()
def measure(row: Row) -> list[str]:
    layer, inputs = row.build(1, DIM, SIDE, SIDE)
    cost, seconds = al.count_cost(layer, *(x.shape for x in inputs)), []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        layer(*inputs)
        seconds.append(time.perf_counter() - began)
    residual = "Yes" if "Residual: it adds its own" in layer.__doc__ else "No"
    figures = (cost.parameters / 1e3, cost.multiply_adds / SIDE**2 / 1e3, median(seconds[1:]) * 1e3)
    return [row.cell(), row.reach, residual, *(f"{each:,.{int(each < 10)}f}" for each in figures)]


def reach(row: Row) -> Tensor:
    """The norm of one output pixel's gradient at each input pixel, as a share of the largest."""
    layer, (x, *others) = row.build(1, DIM, MAP, MAP)
    output = layer(x.requires_grad_(), *others)
    pixel = (output[0] if isinstance(output, tuple) else output)[0, :, PIXEL[0], PIXEL[1]]
    norms = torch.autograd.grad(pixel, x, torch.randn_like(pixel))[0][0].norm(dim=0)
    return norms / norms.max()


def draw(maps: dict[str, Tensor], name: str, columns: int) -> None:
    lines = math.ceil(len(maps) / columns)
    figure = Figure(figsize=(1.9 * columns, 2.1 * lines), layout="constrained")
    for index, (title, norms) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(lines, columns, index, xticks=[], yticks=[])
        axes.imshow(norms.numpy(), "viridis", LogNorm(1e-6, 1), interpolation="nearest")
        axes.plot(PIXEL[1], PIXEL[0], "o", color="red", fillstyle="none", markersize=7)
        axes.set_title(title, fontsize=8)
    figure.savefig(PICTURES / f"{name}.png", dpi=100)


def draw_patterns() -> None:
    """The keys of three queries in each neighbourhood, as the gradients of their results."""
    side, queries = 24, {(1, 1): "tab:blue", (10, 13): "tab:orange", (21, 6): "tab:green"}
    names = [
        "Tiles(4, 8)",
        "Tiles(8, 8, 4, 4)",
        "Tiles(3, None)",
        "Tiles(4, 4, dilation=2)",
        "Tiles(None, None, dilation=6)",
    ]
    names += ["Sliding(7)", "Sliding(5, 2)", "Overlapping(4, 2)"]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    for index, name in enumerate(names, 1):
        axes, picture = figure.add_subplot(2, 4, index, xticks=[], yticks=[]), torch.ones(side, side, 3)
        values = torch.zeros(1, side, side, 1, 1, requires_grad=True)
        for (row, column), colour in queries.items():
            out = al.ops.attention(values.detach(), values.detach(), values, eval(name, vars(al.ops)))
            picture[torch.autograd.grad(out[0, row, column], values)[0].squeeze() > 0] = torch.tensor(to_rgb(colour))
            axes.plot(column, row, "o", color="black", markersize=3)
        axes.imshow(picture.numpy(), interpolation="nearest")
        axes.set_title(name, fontsize=9)
    figure.savefig(PICTURES / "patterns.png", dpi=100)


def main() -> None:
    draw_patterns()
    everything = {}
    for family, rows in FAMILIES.items():
        maps = {str(row): reach(row) for row in rows if row.arguments[0] == "x"}
        draw(maps, f"reach-{family}", len(maps))
        everything |= maps
    draw(everything, "reach", 5)
    header = ["Layer", "An output pixel sees", "Own residual", "Parameters (K)", "MACs per pixel (K)", "ms"]
    note = f"Inference in float32 on a 1x{DIM}x{SIDE}x{SIDE} map, with default settings; the median of {ROUNDS} runs."
    table = [measure(row) for rows in FAMILIES.values() for row in rows]
    write_table("cpu-layers", "python -m benchmarks.layers", "cpu", header, table, note)


if __name__ == "__main__":
    main()
