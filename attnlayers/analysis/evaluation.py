"""Scoring a model on a set of images."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_int
from ..imaging.bicubic import crop_to_multiple, enlarge, quantise, reduce
from ..imaging.datasets import ImageSet, find_set
from ..imaging.pixels import to_float, with_channels
from ..imaging.reading import read_colours, read_header
from ..imaging.upscaling.in_memory import upscale
from ..models.adapter import as_image_model
from ..models.image_model import ImageModel
from .metrics import SSIM_WINDOW, psnr, ssim

BICUBIC_SCALE = 4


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
    """The ``psnr`` and ``ssim`` of each image, by its name."""
    notes: list[str]
    """What was found in the folder, where the inputs came from, and what was left out."""

    def __repr__(self) -> str:
        return f"Scores(psnr={self.psnr:.3f}, ssim={self.ssim:.4f}, notes={self.notes})"


def evaluate(
    model: nn.Module | Literal["bicubic"],
    folder: str | os.PathLike[str],
    *,
    inputs: str | os.PathLike[str] | None = None,
    scale: int | None = None,
    rgb: bool = False,
) -> Scores:
    """Score a model by PSNR and SSIM, as the papers do. The model is left as it is.

    Args:
        model: Any image-to-image module, or ``"bicubic"``.
        folder: A folder of high-resolution originals, with or without their low-resolution inputs.
        inputs: The folder of those inputs, if they are not found by themselves. With ``"none"``, every image of
            ``folder`` is an original.
        scale: The upscaling factor of ``"bicubic"``, which is 4 by default. A model has its own.
        rgb: Score the three colours, as denoising papers do, and not luma (Y).

    Returns:
        The means, and the scores of each image.

    Raises:
        ValueError: If an image is unreadable, lacks its partner, or has the wrong size.
    """
    network = None if isinstance(model, str) and model == "bicubic" else as_image_model(model)
    scale = scale_of(network, scale)
    found = checked_set(Path(folder).expanduser(), scale, None if inputs is None else Path(inputs).expanduser())
    return score_set(network, found, scale, rgb)


def scale_of(network: ImageModel | None, asked: int | None) -> int:
    """Return the scale to score at. In this file, a ``network`` of None stands for bicubic enlargement."""
    if asked is not None:
        check_int("scale", asked)
    if network is not None and asked not in (None, network.scale):
        raise ValueError(f"the model enlarges by {network.scale}, not by {asked}")
    return (asked or BICUBIC_SCALE) if network is None else network.scale


def checked_set(folder: Path, scale: int, inputs: Path | None = None) -> ImageSet:
    found = find_set(folder, scale, inputs)
    if found.problems:
        raise ValueError(found.problems[0])
    if scale == 1 and not all(found.supplied.values()):
        raise ValueError(
            f"{folder}: at scale 1 each image would be its own input; name the degraded ones with --inputs"
        )
    return found


def protocol(scale: int, rgb: bool) -> str:
    colour, border = "RGB" if rgb else "BT.601 Y (one grey channel as it is)", _border(scale, rgb)
    return f"output rounded to 8 bits, {colour}, {border} border pixels cropped, float32, mean over images"


def score_set(
    network: ImageModel | None, found: ImageSet, scale: int, rgb: bool, advance: Callable[[], object] = lambda: None
) -> Scores:
    images, root = {}, os.path.commonpath({path.parent for path in found.supplied})
    is_grey = network is None and all(read_header(path).channels < 3 for path in found.supplied)
    channels = network.in_chans if network is not None else 1 if is_grey else 3
    for original, supplied in found.supplied.items():
        image, truth = _read_pair(original, supplied, scale)
        images[original.relative_to(root).as_posix()] = score_image(network, with_channels(image, channels), truth, rgb)
        advance()
    mean_psnr, mean_ssim = map(fmean, zip(*images.values(), strict=True))
    return Scores(mean_psnr, mean_ssim, images, found.describe("MATLAB's bicubic"))


def score_image(network: ImageModel | None, image: Tensor, truth: Tensor, rgb: bool = False) -> ImageScore:
    """Enlarge a (C, H, W) input, whole if memory allows, and compare it with its original."""
    scale = truth.shape[-1] // image.shape[-1]
    if network is None:
        output = enlarge(image, scale).clamp(0, 1)
    else:
        output = upscale(network, image, tile=max(image.shape) + network.tiling().multiple, precision="float32")
    (output, truth), border = alike(output, truth), _border(scale, rgb)
    return ImageScore(psnr(output, truth, border, rgb=rgb), ssim(output, truth, border, rgb=rgb))


def alike(output: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Give the two the same channels. If either has three, both get three, and so are scored on Y as in the papers."""
    channels = max(len(output), len(truth))
    return with_channels(output, channels), with_channels(with_channels(truth, len(output)), channels)


def _border(scale: int, rgb: bool) -> int:
    """Super-resolution papers crop ``scale`` pixels from each side, and denoising papers crop nothing."""
    return 0 if rgb and scale == 1 else scale


def _read_pair(original: Path, supplied: Path | None, scale: int) -> tuple[Tensor, Tensor]:
    truth = crop_to_multiple(to_float(read_colours(original), torch.float64), scale)
    height, width = truth.shape[1:]
    if min(height, width) < SSIM_WINDOW + 2 * scale:
        raise ValueError(f"{original}: too small to score at x{scale}")
    image = quantise(reduce(truth, scale)) if supplied is None else to_float(read_colours(supplied), torch.float64)
    if image.shape[1:] != (height // scale, width // scale):
        sizes = f"{image.shape[2]}x{image.shape[1]}, not {width // scale}x{height // scale}"
        raise ValueError(f"{supplied}: is {sizes}, which is its original reduced by {scale}")
    return image, truth
