"""How close generated images are to a real one, and how much they differ from each other."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..imaging.pixels import to_unit_range, with_channels
from ..pretrained.sources import hub_errors

INCEPTION = "inception_v3.tv_in1k"
SMALLEST_SIDE = 9  # gives the four positions of a 2x2 map
MAX_PIXELS = 25_000_000


class Statistics(NamedTuple):
    """The mean and the covariance of an image's Inception features over its positions, in float64."""

    mean: Tensor
    covariance: Tensor


def sifid(real: Tensor, fake: Tensor) -> float:
    """Compute the single-image Fréchet Inception distance (SIFID) between two images. Lower is closer.

    The features are the 64 channels before Inception v3's first pooling, of the image as it is, not resized.
    The first call downloads timm's ``inception_v3.tv_in1k``. A copy scores 0, so report `diversity` beside it.

    Args:
        real: The real image, (C, H, W), of floats in [0, 1], ``uint8`` or ``uint16``. Alpha is ignored.
        fake: A generated image of the same kind. Its size may differ.

    Returns:
        The distance, which is 0 for equal images.

    Raises:
        ValueError: If an image has a side below 9 pixels, or over 25 megapixels.
        OSError: If Inception's weights cannot be downloaded.
    """
    return frechet_distance(statistics(real), statistics(fake))


@torch.no_grad()
def statistics(image: Tensor) -> Statistics:
    if image.ndim != 3:
        raise ValueError(f"expected a (C, H, W) image, not {tuple(image.shape)}")
    check_size(*image.shape[1:])
    features = _inception_stem()(2 * _colours(to_unit_range(image), 3)[None].float() - 1)[0].flatten(1).double()
    return Statistics(features.mean(1), features.cov())


def check_size(height: int, width: int) -> None:
    if min(height, width) < SMALLEST_SIDE or height * width > MAX_PIXELS:
        raise ValueError(
            f"SIFID takes sides from {SMALLEST_SIDE} and up to {MAX_PIXELS:,} pixels, not {width}x{height}"
        )


def frechet_distance(first: Statistics, second: Statistics) -> float:
    """``|m1 - m2|^2 + tr(S1 + S2 - 2 (S1 S2)^(1/2))``."""
    # The last trace is the nuclear norm of the product of the roots, which is real even for singular matrices.
    cross = torch.linalg.matrix_norm(_root(first.covariance) @ _root(second.covariance), "nuc")
    distance = (first.mean - second.mean).square().sum() + (first.covariance + second.covariance).trace() - 2 * cross
    return max(float(distance), 0.0)


def diversity(real: Tensor, samples: Iterable[Tensor]) -> float:
    """Measure how much generated images differ from each other.

    This takes the standard deviation of each pixel's intensity over the samples, averages it over the pixels, and
    divides it by the standard deviation of the real image's intensity. Intensity is the mean of the colours.

    Args:
        real: The real image, (C, H, W), in [0, 1].
        samples: Two or more generated images, all of one size.

    Returns:
        The diversity. Copies of one image score 0, and images of shuffled pixels about 1.

    Raises:
        ValueError: If there are fewer than two samples, or their sizes differ.

    Examples:
        >>> real = torch.rand(3, 8, 8)
        >>> diversity(real, [real, real])
        0.0
    """
    count, mean, squares = 0, torch.zeros(()), torch.zeros(())
    for count, sample in enumerate(map(_intensity, samples), 1):  # Welford's method: one sample is held at a time
        if count > 1 and sample.shape != mean.shape:
            raise ValueError("diversity needs samples of one size")
        change = sample - mean
        mean = mean + change / count
        squares = squares + change * (sample - mean)
    if count < 2:
        raise ValueError("diversity needs at least two samples")
    return float((squares / (count - 1)).sqrt().mean() / _intensity(real).std())


def _colours(image: Tensor, channels: int) -> Tensor:
    return with_channels(image[:-1] if len(image) in (2, 4) else image, channels)


def _intensity(image: Tensor) -> Tensor:
    return _colours(to_unit_range(image), 3).mean(0)


def _root(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(0).sqrt() @ vectors.T


@cache
def _inception_stem() -> nn.Module:
    import timm

    with hub_errors(f"cannot download {INCEPTION}"), torch.random.fork_rng([]):
        inception = timm.create_model(INCEPTION, pretrained=True)
    return nn.Sequential(*map(inception.get_submodule, ("Conv2d_1a_3x3", "Conv2d_2a_3x3", "Conv2d_2b_3x3"))).eval()
