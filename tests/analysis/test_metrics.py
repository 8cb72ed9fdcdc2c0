import numpy as np
import pytest
import torch
from skimage import color, data, metrics

import attnlayers as al
from attnlayers.analysis.metrics import psnr, ssim
from attnlayers.imaging.bicubic import enlarge, reduce
from attnlayers.imaging.pixels import to_float


@pytest.mark.parametrize("border", [0, 4])
def test_psnr_and_ssim_equal_scikit_images(border):
    truth = to_float(data.astronaut()[:120, 100:260], torch.float64)
    output = enlarge(reduce(truth, 4), 4) * 1.1  # neither rounded nor within [0, 1]
    rounded = ((x.clamp(0, 1) * 255).round().permute(1, 2, 0).numpy().astype(np.uint8) for x in (output, truth))
    x, y = (color.rgb2ycbcr(image)[border : 120 - border, border : 160 - border, 0] for image in rounded)
    assert psnr(output, truth, border) == pytest.approx(metrics.peak_signal_noise_ratio(y, x, data_range=255), abs=1e-9)
    expected = metrics.structural_similarity(x, y, data_range=255, gaussian_weights=True, use_sample_covariance=False)
    assert ssim(output, truth, border) == pytest.approx(expected, abs=1e-9)


def test_grey_scores_as_the_channels_of_its_rgb_copy():
    x, y = torch.rand(2, 1, 20, 20)
    assert psnr(x, y) == pytest.approx(psnr(x.expand(3, -1, -1), y.expand(3, -1, -1), rgb=True))


def test_images_that_cannot_be_compared():
    with pytest.raises(ValueError, match="too small"):
        ssim(torch.rand(3, 18, 30), torch.rand(3, 18, 30), 4)
    with pytest.raises(ValueError, match="alike"):
        psnr(torch.rand(3, 18, 30), torch.rand(1, 18, 30))


@pytest.mark.parametrize("score", [psnr, ssim])
def test_integers_are_scaled_and_batches_are_averaged(score):
    x, y = torch.randint(256, (2, 2, 3, 16, 16), dtype=torch.uint8)
    y[0] = x[0] // 2
    expected = (score(x[0] / 255, y[0] / 255) + score(x[1] / 255, y[1] / 255)) / 2
    assert score(x, y) == pytest.approx(expected)
    assert score((x.int() * 257).to(torch.uint16), y / 255) == pytest.approx(expected)


@pytest.mark.parametrize(
    "wrong", [torch.full((3, 16, 16), 100.0), torch.full((3, 16, 16), -1.0), torch.ones(3, 16, 16).long()]
)
@pytest.mark.parametrize(
    "measure",
    [
        psnr,
        ssim,
        al.sifid,
        lambda x, y: al.diversity(y, [x, x]),
        lambda x, y: al.attribute(torch.nn.Conv2d(3, 3, 1), x),
        lambda x, y: al.block_cka(al.create_model("mlaan-x2", depth=2), x),
    ],
)
def test_values_on_another_scale_are_refused(measure, wrong):
    with pytest.raises(ValueError, match="float"):
        measure(wrong, torch.rand(3, 16, 16))


def test_rgb_scores_equal_scikit_images():
    truth = data.astronaut()[:60, 100:180]
    output = np.roll(truth, 1, 0)
    x, y = (torch.tensor(image).permute(2, 0, 1) for image in (output, truth))
    options = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    assert psnr(x, y, rgb=True) == pytest.approx(metrics.peak_signal_noise_ratio(truth, output))
    assert ssim(x, y, rgb=True) == pytest.approx(metrics.structural_similarity(truth, output, **options))
