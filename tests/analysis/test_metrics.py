import numpy as np
import pytest
import torch
from skimage import color, data, metrics

from attnlayers.analysis.metrics import psnr, ssim
from attnlayers.imaging.bicubic import enlarge, reduce
from attnlayers.imaging.files import to_float


@pytest.mark.parametrize("border", [0, 4])
def test_psnr_and_ssim_equal_scikit_images(border):
    truth = to_float(data.astronaut()[:120, 100:260], torch.float64)
    output = enlarge(reduce(truth, 4), 4) * 1.1  # neither rounded nor within [0, 1]
    rounded = ((x.clamp(0, 1) * 255).round().permute(1, 2, 0).numpy().astype(np.uint8) for x in (output, truth))
    x, y = (color.rgb2ycbcr(image)[border : 120 - border, border : 160 - border, 0] for image in rounded)
    assert psnr(output, truth, border) == pytest.approx(metrics.peak_signal_noise_ratio(y, x, data_range=255), abs=1e-9)
    expected = metrics.structural_similarity(x, y, data_range=255, gaussian_weights=True, use_sample_covariance=False)
    assert ssim(output, truth, border) == pytest.approx(expected, abs=1e-9)


def test_grey_scores_as_its_rgb_copy():
    x, y = torch.rand(2, 1, 20, 20)
    assert psnr(x, y) == pytest.approx(psnr(x.expand(3, -1, -1), y.expand(3, -1, -1)))


def test_images_that_cannot_be_compared():
    with pytest.raises(ValueError, match="too small"):
        ssim(torch.rand(3, 18, 30), torch.rand(3, 18, 30), 4)
    with pytest.raises(ValueError, match="alike"):
        psnr(torch.rand(3, 18, 30), torch.rand(1, 18, 30))
