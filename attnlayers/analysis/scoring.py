"""How one output is compared with its original. Evaluation, validation and saved results all score through this."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices import is_out_of_memory
from ..imaging.pixels import FLOATS, Depth, with_channels
from .metrics import SSIM_WINDOW, levels, psnr_of, ssim_of

Metrics = Mapping[str, Callable[[Tensor, Tensor], Any]]
"""Functions from an output and its target, both (1, C, H, W), to one number."""


class ImageScore(NamedTuple):
    psnr: float
    ssim: float


@dataclass(frozen=True)
class Scores:
    """What `evaluate` returns."""

    psnr: float
    """The mean over the images, in dB."""
    ssim: float
    """The mean over the images."""
    images: dict[str, ImageScore]
    """The ``psnr`` and ``ssim`` of each image, by its name, or by its index in a Dataset."""
    notes: list[str]
    """What was found in the folder, where the inputs came from, and what was left out."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The mean of each of your own metrics."""

    @classmethod
    def of(cls, images: dict[str, ImageScore], notes: list[str], metrics: dict[str, float]) -> "Scores":
        mean_psnr, mean_ssim = map(fmean, zip(*images.values(), strict=True))
        return cls(mean_psnr, mean_ssim, images, notes, metrics)

    def __repr__(self) -> str:
        metrics = f", metrics={self.metrics}" if self.metrics else ""
        return f"Scores(psnr={self.psnr:.3f}, ssim={self.ssim:.4f}{metrics}, notes={self.notes})"


class Reference(NamedTuple):
    """A (C, H, W) original, and how to score against it. By default, both images are taken as they are."""

    name: str
    image: Tensor
    depth: Depth = FLOATS  # both images are rounded to this
    border: int = 0
    rgb: bool = True  # if not, three channels are scored on their luma

    def matched(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Give the two the same channels. If one is grey and the other RGB, both get three, as in the papers."""
        channels = max(len(output), len(self.image))
        return with_channels(output, channels), with_channels(with_channels(self.image, len(output)), channels)

    def psnr(self, output: Tensor) -> float:
        return psnr_of(*self._levels(output))

    def score(self, output: Tensor) -> ImageScore:
        """The SSIM is NaN for an image that is smaller than its window."""
        x, y = self._levels(output)
        return ImageScore(psnr_of(x, y), ssim_of(x, y) if min(x.shape[2:]) >= SSIM_WINDOW else math.nan)

    def _levels(self, output: Tensor) -> list[Tensor]:
        return levels(*self.matched(output), self.depth, self.border, self.rgb, smallest=1)


class Tally:
    """The means of a user's metrics. Each gets copies of the images, on its weights' device or else on ``device``."""

    def __init__(self, metrics: Metrics | None, device: torch.device) -> None:
        check_metrics(metrics)
        self.metrics, self.device = metrics or {}, device
        self.values: dict[str, list[float]] = {name: [] for name in self.metrics}

    @torch.no_grad()
    def add(self, output: Tensor, reference: Reference) -> None:
        for name, metric in self.metrics.items():
            weights = [*metric.parameters(), *metric.buffers()] if isinstance(metric, nn.Module) else []
            device = weights[0].device if weights else self.device
            images = (reference.depth.rounded(image)[None] for image in reference.matched(output))
            value = metric(*(image.to(device, torch.float32, copy=True) for image in images))
            try:
                self.values[name].append(float(value))
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"the metric {name!r} must return one number") from None

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items()}


def check_metrics(metrics: Metrics | None) -> None:
    is_table = isinstance(metrics, Mapping) and all(isinstance(k, str) and callable(v) for k, v in metrics.items())
    if metrics is not None and not is_table:
        raise TypeError("metrics takes a dictionary from names to functions of (output, target)")


def output_for(network: Callable[[Tensor], Tensor], image: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """Run a network on one (C, H, W) image, which it may change in place, for an output of this ``shape``."""
    try:
        output = network(image[None])
    except (RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())
        raise ValueError(f"the model fails on {name}, whose (C, H, W) is {tuple(image.shape)}: {cause}") from error
    check_output(output, (1, *shape), name)
    return output[0]


def check_output(output: Any, shape: tuple[int, ...], name: str) -> None:
    """Refuse a model's output that does not have its target's shape, since a loss would broadcast it."""
    if not isinstance(output, Tensor):
        raise ValueError(f"for {name} the model returns a {type(output).__name__}, and not a tensor")
    if output.shape != shape:
        shapes = f"{tuple(output.shape)}, and the target has {tuple(shape)}"
        raise ValueError(f"for {name} the model's output has the shape {shapes}")


def describe_scoring(border: int, rgb: bool) -> str:
    colour = "RGB" if rgb else "BT.601 Y (grey and other bands as they are)"
    return f"output rounded to 8 bits (or the original's depth), {colour}, {border} border pixels cropped"
