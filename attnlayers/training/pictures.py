"""The pictures that a finished run leaves in its folder."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from ..imaging.files import with_channels
from ..storage import atomic
from .checkpoint import Record

_CROP = 192


def draw_curve(record: Record, bicubic: float, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([score.step for score in record.scores], [score.psnr for score in record.scores], "o-", label="model")
    axes.axhline(bicubic, color="grey", linestyle="--", label="bicubic")
    axes.set(xlabel="step", ylabel="validation PSNR (dB)")
    axes.legend(frameon=False)
    _save(figure, path)


def draw_comparison(panels: dict[str, Tensor], path: Path) -> None:
    """The centres of some (C, H, W) images, side by side under their titles."""
    figure = Figure(figsize=(3 * len(panels), 3.3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        top, left = (max(length - _CROP, 0) // 2 for length in image.shape[1:])
        crop = with_channels(image[:, top : top + _CROP, left : left + _CROP].cpu(), 3)
        axes.imshow(crop.clamp(0, 1).permute(1, 2, 0).numpy(), interpolation="nearest")
        axes.set_title(title)
        axes.set_axis_off()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as partial:
        figure.savefig(partial, format="png")
