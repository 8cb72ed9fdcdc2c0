"""How inputs are made from a batch of originals: as in the benchmarks, or with the faults of real pictures.

All random choices are made on the host, as `Faults`. So `degrade` never has to wait for the device.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .....devices import send
from .....imaging.bicubic import crop_to_multiple, resize
from .....imaging.pixels import EIGHT_BITS, FLOATS, Depth
from ....degradation_schemas import NO_FAULT, RealMix, Resampling
from .compression import JPEG_BLOCK, through_jpeg, through_webp

RESAMPLINGS: tuple[Resampling, ...] = get_args(Resampling)
LANCZOS_LOBES = 3
_GRAIN_SIGMA = (0.4, 0.8)


class Faults(NamedTuple):
    """What happens to each image of a batch. A strength or a quality of 0 leaves that fault out."""

    blur_sigmas: np.ndarray  # (B, 2), in input pixels, along and across the direction ``blur_angle``
    blur_angle: np.ndarray
    resampling: np.ndarray  # an index into RESAMPLINGS
    noise_level: np.ndarray
    noise_is_grey: np.ndarray
    noise_seed: np.ndarray
    grain_sigma: np.ndarray
    jpeg_quality: np.ndarray
    jpeg_is_subsampled: np.ndarray
    jpeg_offset: np.ndarray  # (B, 2): how far the first block starts above and left of the image
    webp_quality: np.ndarray

    @classmethod
    def draw(cls, mix: RealMix | None, count: int, random: np.random.Generator) -> "Faults":
        """Draw the faults of ``count`` images. Without a mix, each gets the bicubic reduction alone."""
        mix = mix or NO_FAULT

        def happens(share: float) -> np.ndarray:
            return random.random(count) < share

        weights = np.array([mix.resampling.get(name, 0) for name in RESAMPLINGS])
        lowest_quality, highest_quality = random.choice(mix.jpeg_quality, count).T
        codec = random.random(count)
        is_jpeg, is_webp = codec < mix.jpeg, (codec >= mix.jpeg) & (codec < mix.jpeg + mix.webp)
        return cls(
            blur_sigmas=happens(mix.blur)[:, None] * random.uniform(*mix.blur_sigma, (count, 2)),
            blur_angle=random.uniform(0, math.pi, count),
            resampling=random.choice(len(weights), count, p=weights / weights.sum()),
            noise_level=happens(mix.noise) * random.uniform(*mix.noise_level, count) / 255,
            noise_is_grey=happens(mix.grey_noise),
            noise_seed=random.integers(2**32, size=count),
            grain_sigma=happens(mix.grain) * random.uniform(*_GRAIN_SIGMA, count),
            jpeg_quality=is_jpeg * random.integers(lowest_quality, highest_quality, endpoint=True),
            jpeg_is_subsampled=happens(mix.jpeg_subsampling),
            # Half of the JPEG images seem to have been cropped after they were saved.
            jpeg_offset=happens(0.5)[:, None] * random.integers(JPEG_BLOCK, size=(count, 2)),
            webp_quality=is_webp * random.integers(*mix.webp_quality, count, endpoint=True),
        )

    def of(self, images: np.ndarray) -> "Faults":
        """The faults of the images that this mask or index selects."""
        return Faults(*(field[images] for field in self))


def degrade(
    originals: Tensor, scale: int, faults: Faults, rounded: Callable[[Tensor], Tensor], margin: int = 0
) -> Tensor:
    """Blur and reduce (B, C, H, W) originals, crop ``margin`` pixels from each side, add noise, and compress.

    Before it is compressed, the result is ``rounded`` as a file would be. WebP needs the images on the CPU; all else
    works on any device.
    """

    def blur(images: Tensor, faults: Faults) -> Tensor:
        return _blur(images, faults.blur_sigmas * scale, faults.blur_angle)

    def jpeg(images: Tensor, faults: Faults) -> Tensor:
        return through_jpeg(images, faults.jpeg_quality, faults.jpeg_is_subsampled, faults.jpeg_offset)

    def webp(images: Tensor, faults: Faults) -> Tensor:
        return through_webp(images, faults.webp_quality)

    images = _apply(blur, crop_to_multiple(originals, scale), faults, where=faults.blur_sigmas[:, 0])
    images = trim(_reduce(images, scale, faults.resampling), margin)
    images = rounded(_apply(_add_noise, images, faults, where=faults.noise_level))
    images = _apply(jpeg, images, faults, where=faults.jpeg_quality)
    return _apply(webp, images, faults, where=faults.webp_quality)


def degrade_image(
    original: Tensor, scale: int, mix: RealMix | None, random: np.random.Generator, depth: Depth = EIGHT_BITS
) -> Tensor:
    """Degrade one whole (C, H, W) image of this ``depth`` on the CPU."""
    depth = depth if mix is None or mix.clips else FLOATS
    return degrade(original[None], scale, Faults.draw(mix, 1, random), depth.rounded)[0]


def trim(image: Tensor, margin: int) -> Tensor:
    height, width = image.shape[-2:]
    return image[..., margin : height - margin, margin : width - margin]


def _apply(fault: Callable[[Tensor, Faults], Tensor], images: Tensor, faults: Faults, where: np.ndarray) -> Tensor:
    """Apply ``fault`` to the images for which ``where`` is not zero."""
    chosen = np.flatnonzero(where)
    if not len(chosen):
        return images
    index = send(chosen, images.device)
    return images.index_copy(0, index, fault(images[index], faults.of(chosen)))


def _reduce(images: Tensor, scale: int, resampling: np.ndarray) -> Tensor:
    """Every reduction is linear and separable, so it is one matrix for the rows and one for the columns."""
    if scale == 1:
        return images
    kinds, kind_of_image = np.unique(resampling, return_inverse=True)
    index = send(kind_of_image, images.device)
    rows, columns = (
        torch.stack([_reduction_matrix(RESAMPLINGS[kind], length, scale, images.device) for kind in kinds])[index, None]
        for length in images.shape[2:]
    )
    return rows @ (images @ columns.mT)


@lru_cache(16)
def _reduction_matrix(resampling: Resampling, length: int, scale: int, device: torch.device) -> Tensor:
    """The weight of each of ``length`` pixels in each pixel of the reduction, shaped (length // scale, length)."""
    identity, size = torch.eye(length), (length // scale, length)
    match resampling:
        case "bicubic":
            weights = resize(identity, size)
        case "box":
            weights = F.avg_pool2d(identity[None], (scale, 1))[0]
        case "bilinear" | "aliased":
            antialias = resampling == "bilinear"
            weights = F.interpolate(identity[None, None], size, mode="bilinear", antialias=antialias)[0, 0]
        case "lanczos":
            distance = (torch.arange(length) + 0.5) / scale - (torch.arange(length // scale)[:, None] + 0.5)
            weights = distance.sinc() * (distance / LANCZOS_LOBES).sinc() * (distance.abs() < LANCZOS_LOBES)
            weights = weights / weights.sum(1, keepdim=True)
    return send(weights, device)


def _blur(images: Tensor, sigmas: np.ndarray, angles: np.ndarray) -> Tensor:
    """Blur each image by its own elliptical Gaussian, whose two deviations lie along and across its angle."""
    radii = np.ceil(3 * sigmas.max(1))
    reach = int(radii.max())
    x = np.arange(-reach, reach + 1)
    y = x[:, None]
    along, across, angle, radius = np.column_stack([sigmas, angles, radii]).T[:, :, None, None]
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    exponent = np.maximum(-((u / along) ** 2 + (v / across) ** 2) / 2, -30)  # subnormal numbers would be slow
    weights = np.exp(exponent) * (np.maximum(abs(x), abs(y)) <= radius)
    weights = (weights / weights.sum((1, 2), keepdims=True)).astype(np.float32)
    filters = send(weights.repeat(images.shape[1], 0)[:, None], images.device)  # one for each channel of each image
    planes = F.pad(images, [reach] * 4, mode="replicate").flatten(0, 1)
    return F.conv2d(planes, filters, groups=len(planes)).view(images.shape)


def _add_noise(images: Tensor, faults: Faults) -> Tensor:
    """Add Gaussian noise, coloured or grey. Grain is noise that neighbouring pixels share, as after demosaicing."""
    noise, generator = torch.empty(images.shape, device=images.device), torch.Generator(images.device)
    for sample, seed in zip(noise, faults.noise_seed, strict=True):
        sample.normal_(generator=generator.manual_seed(int(seed)))
    noise = torch.where(send(faults.noise_is_grey, images.device)[:, None, None, None], noise[:, :1], noise)
    noise = _apply(_as_grain, noise, faults, where=faults.grain_sigma)
    return images + send(faults.noise_level.astype(np.float32), images.device)[:, None, None, None] * noise


def _as_grain(noise: Tensor, faults: Faults) -> Tensor:
    grain = _blur(noise, faults.grain_sigma[:, None].repeat(2, 1), np.zeros(len(noise)))
    return grain / grain.square().mean((1, 2, 3), keepdim=True).sqrt()
