"""The discriminator's crops, and our additions to the generator's loss."""

import pytest
import torch
import torch.nn.functional as F

from attnlayers.training.gan.losses import draw_crops, nearest_patch_loss, statistics_loss
from attnlayers.training.schemas import Crops

from ...helpers import small


def test_crops_are_whole_and_see_the_borders_about_half_as_often_as_the_middle():
    seen = torch.zeros(188, 250)
    for rows, columns in (crop for _ in range(20) for crop in draw_crops(188, 250, Crops(size=48, count=20))):
        assert seen[rows, columns].shape == (48, 48)
        seen[rows, columns] += 1
    borders = torch.stack([seen[0].mean(), seen[-1].mean(), seen[:, 0].mean(), seen[:, -1].mean()])
    assert borders.mean() > 0.4 * seen[48:-48, 48:-48].mean()


def test_an_image_no_larger_than_its_crops_is_seen_whole():
    assert draw_crops(48, 96, Crops(size=48, count=2)) == [(slice(None), slice(None))]


def test_the_patch_loss_is_the_mean_distance_to_the_nearest_patch():
    fake, real = torch.rand(1, 3, 12, 17), torch.rand(1, 3, 20, 11)
    distances = torch.cdist(*(F.unfold(2 * image - 1, 5)[0].T for image in (fake, real))) / 75**0.5
    assert nearest_patch_loss(fake, real).item() == pytest.approx(distances.amin(1).mean().item(), rel=1e-4)


@pytest.mark.parametrize("after", [1, 2])
def test_the_statistics_are_the_means_and_covariances_after_two_convolutions(after):
    critic = small("lagan", attention_after=after).discriminator().eval()
    fake, real, expected = torch.rand(1, 3, 20, 30) ** 2, torch.rand(1, 3, 20, 30), 0
    for count in (1, 3 if after == 1 else 2):
        first = torch.nn.Sequential(*list(critic)[:count])
        ours, theirs = (first(2 * image - 1)[0].flatten(1) for image in (fake, real))
        for moment in (lambda x: x.mean(1), lambda x: x.cov(correction=0)):
            expected += (moment(ours) - moment(theirs)).norm() / moment(theirs).norm()
    assert statistics_loss(critic, fake, real, 1).item() == pytest.approx(expected.item(), rel=1e-4)


def test_only_bands_notice_texture_at_the_wrong_height():
    critic = small("lagan").discriminator().eval()
    real = torch.full((1, 3, 84, 40), 0.5)
    real[:, :, 8:34] = torch.rand(1, 3, 26, 40)
    moved = real.roll(42, 2)
    assert statistics_loss(critic, moved, real, 1) < 1e-3
    assert statistics_loss(critic, moved, real, 2) > 1
