"""How an input is made from an original: as in the benchmarks, or as real pictures come."""

import math
from typing import get_args

import numpy as np
import pyvips
import torch
import torch.nn.functional as F
from torch import Tensor

from ...imaging.bicubic import crop_to_multiple, quantise, reduce
from ...imaging.pixels import from_float, to_float
from ...imaging.reading import pixels
from ..degradation_tables import RealMix, Resampling

JPEG_BLOCK = 16  # with chroma subsampling
LANCZOS_LOBES = 3


def degrade(original: Tensor, scale: int, mix: RealMix | None, random: np.random.Generator, margin: int = 0) -> Tensor:
    """Reduce a (C, H, W) original by ``scale``, crop ``margin`` pixels from each side, and round to 8 bits.

    Without a mix the reduction is MATLAB's bicubic. With one, the steps are blur, a reduction, noise and
    compression. Each but the reduction is often left out, so that a model also learns to leave a clean image alone.
    """
    if mix is None:
        return quantise(trim(reduce(original, scale), margin))
    image = crop_to_multiple(original, scale)
    if random.random() < mix.blur:
        image = _blur(image, random.uniform(*mix.blur_sigma, 2) * scale, random.uniform(0, math.pi))
    lots = [name for name in get_args(Resampling) for _ in range(mix.resampling.get(name, 0))]
    image = trim(_reduce(image, scale, random.choice(lots)), margin)
    if random.random() < mix.noise:
        image = image + _noise(image, mix, random)
    codec = random.random()
    if codec < mix.jpeg:
        return _jpeg(image, mix, random)
    if codec < mix.jpeg + mix.webp:
        return _webp(image, int(random.integers(*mix.webp_quality, endpoint=True)))
    return quantise(image)


def trim(image: Tensor, margin: int) -> Tensor:
    height, width = image.shape[-2:]
    return image[..., margin : height - margin, margin : width - margin]


def _reduce(image: Tensor, scale: int, resampling: Resampling) -> Tensor:
    match resampling:
        case "bicubic":
            return reduce(image, scale)
        case "box":
            return F.avg_pool2d(image, scale)
        case "bilinear" | "aliased":
            size = (image.shape[1] // scale, image.shape[2] // scale)
            return F.interpolate(image[None], size, mode="bilinear", antialias=resampling == "bilinear")[0]
        case "lanczos":
            return _lanczos(image.shape[1], scale).to(image) @ image @ _lanczos(image.shape[2], scale).to(image).T


def _lanczos(length: int, scale: int) -> Tensor:
    """The weight of each of ``length`` pixels in each pixel of the reduction."""
    distance = (torch.arange(length) + 0.5) / scale - (torch.arange(length // scale)[:, None] + 0.5)
    weights = distance.sinc() * (distance / LANCZOS_LOBES).sinc() * (distance.abs() < LANCZOS_LOBES)
    return weights / weights.sum(1, keepdim=True)


def _blur(image: Tensor, sigmas: np.ndarray, angle: float) -> Tensor:
    """An elliptical Gaussian, with these deviations along and across the direction ``angle``."""
    along, across = sigmas
    radius = math.ceil(3 * max(sigmas))
    x = torch.arange(-radius, radius + 1, dtype=image.dtype)
    u, v = x * math.cos(angle) + x[:, None] * math.sin(angle), x[:, None] * math.cos(angle) - x * math.sin(angle)
    exponent = -((u / along) ** 2 + (v / across) ** 2) / 2
    kernel = exponent.clamp_min(-30).exp()  # the clamp keeps out subnormal numbers, which are slow
    kernels = (kernel / kernel.sum()).expand(len(image), 1, -1, -1)
    return F.conv2d(F.pad(image, [radius] * 4, mode="replicate"), kernels, groups=len(image))


def _noise(image: Tensor, mix: RealMix, random: np.random.Generator) -> Tensor:
    """Gaussian noise, coloured or grey. Grain is noise that neighbouring pixels share, as after demosaicing."""
    channels = len(image) if random.random() < 1 - mix.grey_noise else 1
    level = random.uniform(*mix.noise_level) / 255
    noise = torch.from_numpy(random.standard_normal((channels, *image.shape[1:]))).to(image)
    if mix.grain and random.random() < mix.grain:
        noise = _blur(noise, np.full(2, random.uniform(0.4, 0.8)), 0)
        noise = noise / noise.square().mean().sqrt()
    return level * noise


def _jpeg(image: Tensor, mix: RealMix, random: np.random.Generator) -> Tensor:
    """Half of the time the blocks do not start at the corner, as in a JPEG that was cropped afterwards."""
    lowest, highest = mix.jpeg_quality[random.integers(len(mix.jpeg_quality))]
    quality = int(random.integers(lowest, highest, endpoint=True))
    subsample = "on" if random.random() < mix.jpeg_subsampling else "off"
    top, left = random.integers(JPEG_BLOCK, size=2) if random.random() < 0.5 else (0, 0)
    padded = F.pad(image, [left, 0, top, 0], mode="replicate")
    encoded = _as_vips(padded).jpegsave_buffer(Q=quality, subsample_mode=subsample)
    return to_float(pixels(pyvips.Image.jpegload_buffer(encoded)))[:, top:, left:]


def _webp(image: Tensor, quality: int) -> Tensor:
    decoded = pyvips.Image.webpload_buffer(_as_vips(image).webpsave_buffer(Q=quality, effort=2))
    return to_float(pixels(decoded))[: len(image)]  # WebP stores grey as RGB


def _as_vips(image: Tensor) -> pyvips.Image:
    return pyvips.Image.new_from_array(from_float(image, np.dtype(np.uint8)), interpretation="auto")
