"""Scoring a model on a set of images."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..imaging.bicubic import crop_to_multiple, enlarge, quantise, reduce
from ..imaging.datasets import Pair
from ..imaging.pixels import to_float, with_channels
from ..imaging.reading import read_colours
from ..imaging.upscale import upscale
from ..models.network import Network
from .metrics import SSIM_WINDOW, psnr, ssim

PROTOCOL = "output rounded to 8 bits, BT.601 Y, {scale} border pixels cropped, float32, mean over images"


class Score(NamedTuple):
    name: str
    psnr: float
    ssim: float
    supplied: bool  # whether the set supplied the input


def evaluate(model: Network | None, pairs: dict[str, Pair], scale: int) -> Iterator[Score]:
    """Score each image of a set, whole if memory allows. ``None`` stands for bicubic enlargement."""
    for name, (original, supplied) in pairs.items():
        image, truth = _read_pair(original, supplied, scale, 3 if model is None else model.in_chans)
        if model is None:
            output = enlarge(image, scale).clamp(0, 1)
        else:
            output = upscale(model, image, tile=max(image.shape) + model.tiling().multiple, precision="float32")
        yield Score(name, psnr(output, truth, scale), ssim(output, truth, scale), supplied is not None)


def _read_pair(original: Path, supplied: Path | None, scale: int, channels: int) -> tuple[Tensor, Tensor]:
    if scale == 1 and supplied is None:
        raise ValueError(f"{original}: at scale 1 it would be its own input; name the degraded images with --inputs")
    truth = crop_to_multiple(to_float(read_colours(original), torch.float64), scale)
    height, width = truth.shape[1:]
    if min(height, width) < SSIM_WINDOW + 2 * scale:
        raise ValueError(f"{original}: too small to score at x{scale}")
    image = quantise(reduce(truth, scale)) if supplied is None else to_float(read_colours(supplied), torch.float64)
    if image.shape[1:] != (height // scale, width // scale):
        sizes = f"{image.shape[2]}x{image.shape[1]}, not {width // scale}x{height // scale}"
        raise ValueError(f"{supplied}: is {sizes}, which is its original reduced by {scale}")
    return with_channels(image, channels), with_channels(truth, channels)
