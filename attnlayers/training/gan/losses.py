"""What the discriminator sees, and our two additions to the generator's loss. Images are (1, C, H, W), in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.lagan import PatchDiscriminator
from ...ops import rearrange
from ..schemas import Crops

STATISTICS_DEPTH = 2  # how many of the discriminator's convolutions give features
PATCH_SIDE = 5
PATCH_COUNT = 1024  # drawn from each image in a step


def extended(image: Tensor, settings: Crops) -> Tensor:
    """Extend an image, because unpadded convolutions would hardly see its outermost pixels."""
    return F.pad(image, [settings.mirror] * 4, "reflect") if settings.mirror else image


def draw_crops(height: int, width: int, settings: Crops) -> list[tuple[slice, slice]]:
    """The rows and columns of random crops, or of the whole image if that is no larger than all the crops."""
    size = settings.size
    if size is None or height * width <= settings.count * size**2:
        return [(slice(None), slice(None))]

    def span(length: int) -> slice:
        # A crop that would stick out is moved inside. Otherwise, almost no crop would hold the border.
        start = max(0, min(int(torch.randint(length, ())) - size // 2, length - size))
        return slice(start, start + size)

    return [(span(height), span(width)) for _ in range(settings.count)]


def cropped(image: Tensor, crops: list[tuple[slice, slice]]) -> Tensor:
    return torch.cat([image[:, :, rows, columns] for rows, columns in crops])


def statistics_loss(discriminator: PatchDiscriminator, fake: Tensor, real: Tensor, bands: int) -> Tensor:
    """The relative errors of the mean and the covariance of the discriminator's first features, summed.

    Each is taken over horizontal bands, and averaged. With one band, texture may gather in one part of the image.
    """
    with torch.no_grad():
        targets = _moments(discriminator, real, bands)
    errors = [
        ((moment - target).norm(dim=(1, 2)) / target.norm(dim=(1, 2)).clamp_min(_floor(target))).mean()
        for moment, target in zip(_moments(discriminator, fake, bands), targets, strict=True)
    ]
    return torch.stack(errors).sum()


def _floor(target: Tensor) -> Tensor:
    """A flat band has no covariance, so its error is relative to a share of the other bands'."""
    return 0.1 * target.norm(dim=(1, 2)).mean() + 1e-4


def _moments(discriminator: PatchDiscriminator, image: Tensor, bands: int) -> list[Tensor]:
    moments = []
    for features in discriminator.features(image, STATISTICS_DEPTH):
        spare = features.shape[2] % bands  # rows, which are left out at the top
        pixels = rearrange(features[0, :, spare:], "c (bands h) w -> bands (h w) c", bands=bands)
        mean = pixels.mean(1, keepdim=True)
        centred = pixels - mean
        moments += [mean, centred.mT @ centred / pixels.shape[1]]
    return moments


def nearest_patch_loss(fake: Tensor, real: Tensor) -> Tensor:
    """The mean RMS distance from a random patch of ``fake`` to the nearest of some random patches of ``real``.

    It removes colours that the picture does not have. Alone, it would make an image of the flattest patch.
    """
    patches, candidates = _random_patches(fake), _random_patches(real)
    with torch.no_grad():  # a patch's own norm is the same for every candidate
        nearest = torch.addmm(candidates.square().sum(1), patches, candidates.T, alpha=-2).min(1).indices
    return ((patches - candidates[nearest]).square().mean(1) + 1e-5).sqrt().mean()


def _random_patches(image: Tensor) -> Tensor:
    """Patches in [-1, 1], one in each row. Unfolding all of them would take far longer."""
    height, width = image.shape[2:]
    index = torch.arange(height * width, device=image.device).view(height, width)
    corners = index[: height - PATCH_SIDE + 1, : width - PATCH_SIDE + 1].flatten()
    corners = corners[torch.randperm(len(corners), device=image.device)[:PATCH_COUNT]]
    chosen = corners[:, None] + index[:PATCH_SIDE, :PATCH_SIDE].flatten()
    pixels = rearrange(image[0], "c h w -> (h w) c")
    return 2 * pixels.index_select(0, chosen.flatten()).view(len(corners), -1) - 1
