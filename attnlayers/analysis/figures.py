"""The pictures of the analyses, of a comparison and of a training run. They need matplotlib."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..imaging.pixels import with_channels
from ..storage import atomic
from .attribution import Attribution

_CROP = 192
_CATEGORY_PANELS = 3
_CROP_INCHES, _LABEL_INCHES, _GAP_INCHES = 1.9, 0.45, 0.08
_PRINT_DPI = 300


def draw_curve(steps: Sequence[int], scores: Sequence[float], bicubic: float | None) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, scores, "o-", label="model")
    if bicubic is not None:
        axes.axhline(bicubic, color="grey", linestyle="--", label="bicubic")
    axes.set(xlabel="step", ylabel="validation PSNR (dB)")
    axes.legend(frameon=False)
    return figure


def draw_comparison(images: Mapping[str, Tensor]) -> Figure:
    """The centres of some (C, H, W) images, side by side under their titles."""
    figure, row = _panels(list(images))
    for axes, image in zip(row, images.values(), strict=True):
        top, left = (max(length - _CROP, 0) // 2 for length in image.shape[1:])
        axes.imshow(_rgb(image[:, top : top + _CROP, left : left + _CROP]), interpolation="nearest")
    return figure


def draw_crops(
    image: Tensor, title: str, box: tuple[int, int, int, int], crops: Sequence[tuple[str, Tensor]]
) -> Figure:
    """The picture with its box (left, top, width, height), and beside it the labelled crops, in one or two rows."""
    left, top, width, height = box
    rows = 1 if len(crops) < 4 else 2
    columns = math.ceil(len(crops) / rows)
    crop_size = (_CROP_INCHES, _CROP_INCHES * min(height / width, 2))
    across, down = crop_size[0] + _GAP_INCHES, crop_size[1] + _LABEL_INCHES
    picture_height = rows * down - _LABEL_INCHES
    picture_size = (picture_height * min(image.shape[2] / image.shape[1], 2), picture_height)
    inches = (_GAP_INCHES + picture_size[0] + _GAP_INCHES + columns * across, rows * down + _GAP_INCHES)
    figure = Figure(figsize=inches, dpi=_PRINT_DPI)

    def panel(picture: Tensor, label: str, x: float, y: float, size: tuple[float, float], resampling: str) -> Axes:
        axes = figure.add_axes((x / inches[0], y / inches[1], size[0] / inches[0], size[1] / inches[1]))
        axes.imshow(_rgb(picture), interpolation=resampling)
        axes.set(xticks=[], yticks=[], frame_on=False)
        longest = max(map(len, label.splitlines()))
        axes.set_xlabel(label, fontsize=min(9, 120 * size[0] / longest), parse_math=False)
        return axes

    whole = panel(image, title, _GAP_INCHES, _LABEL_INCHES, picture_size, "antialiased")
    whole.add_patch(Rectangle((left - 0.5, top - 0.5), width, height, fill=False, color="red", linewidth=1.5))
    for index, (label, crop) in enumerate(crops):
        row, column = divmod(index, columns)
        x, y = picture_size[0] + 2 * _GAP_INCHES + column * across, _LABEL_INCHES + (rows - 1 - row) * down
        panel(crop, label, x, y, crop_size, "nearest")
    return figure


def draw_attribution(image: Tensor, output: Tensor, result: Attribution) -> Figure:
    figure, row = _panels(["input", "output", f"attribution: diffusion index {result.diffusion_index:.2f}"])
    extent = (0, image.shape[2], image.shape[1], 0)
    shares = result.map.abs().double()
    strength = (shares / shares.max().clamp_min(1e-30)).sqrt().numpy()  # without the root, only the patch would show
    top, left, height, width = result.box
    for axes, picture in zip(row, (_rgb(image), _rgb(output), strength), strict=True):
        axes.imshow(picture, cmap="Reds", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        axes.add_patch(Rectangle((left, top), width, height, fill=False, color="deepskyblue"))
    return figure


def draw_cka(matrix: Tensor) -> Figure:
    figure = Figure(figsize=(4.8, 4), layout="compressed")
    axes, ends = figure.subplots(), (0.5, len(matrix) + 0.5)
    figure.colorbar(
        axes.imshow(matrix.numpy(), "magma", vmax=1, origin="lower", extent=(*ends, *ends)), label="linear CKA"
    )
    axes.set(xlabel="block", ylabel="block")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return figure


def draw_categories(image: Tensor, categories: Tensor) -> Figure:
    """The first, middle and last layers. The commonest categories get a colour each, and the rest are white."""
    layers = sorted(set(np.linspace(0, len(categories) - 1, _CATEGORY_PANELS).round().astype(int).tolist()))
    figure, row = _panels(["input", *(f"layer {n + 1}: {len(categories[n].unique())} categories" for n in layers)])
    row[0].imshow(_rgb(image), interpolation="nearest")
    palette = colormaps["tab20"].with_extremes(over="white")
    for axes, labels in zip(row[1:], categories[layers], strict=True):
        ranks = labels.flatten().bincount().argsort(descending=True, stable=True).argsort()
        axes.imshow(palette(ranks[labels].numpy()), interpolation="nearest")
    return figure


def save(figure: Figure, path: Path, replace: bool = True) -> None:
    with atomic(path, replace) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def _panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(3.2 * len(titles), 3.5), layout="constrained")
    row = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set_title(title, fontsize=11)
        axes.set(xticks=[], yticks=[])
    return figure, row


def _rgb(image: Tensor) -> np.ndarray:
    """The first three channels as colours, or else the first as grey."""
    shown = image.detach()[: 3 if len(image) >= 3 else 1].float().cpu()
    return with_channels(shown, 3).clamp(0, 1).permute(1, 2, 0).numpy()
