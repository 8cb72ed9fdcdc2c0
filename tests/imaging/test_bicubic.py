import pytest
import torch
from torch.testing import assert_close

from attnlayers.imaging.bicubic import crop_to_multiple, enlarge, quantise, reduce, resize
from attnlayers.imaging.datasets import find_set
from attnlayers.imaging.files import find_images
from attnlayers.imaging.pixels import to_float, with_channels
from attnlayers.imaging.reading import read_colours


def level_differences(folder, scale):
    for pair in find_set(folder, scale).supplied.items():
        original, supplied = (to_float(read_colours(path), torch.float64) for path in pair)
        yield ((quantise(reduce(original, scale)) - supplied) * 255).round().abs().flatten()


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_reduction_equals_matlabs(data, scale):
    differences = torch.cat(list(level_differences(data / "bench/Set14", scale)))
    assert differences.max() <= 1
    assert differences.mean() < 0.0002
    assert torch.cat(list(level_differences(data / "bench/Set5", scale))).max() <= 2  # it was rounded twice


def test_resizing_set5s_luma_gives_the_published_28_42(data):
    scores = []
    for path in find_images(data / "bench/Set5/HR"):
        luma = with_channels(crop_to_multiple(to_float(read_colours(path), torch.float64), 4), 1)
        truth = quantise((16 + 219 * luma) / 255)
        error = quantise(enlarge(quantise(reduce(truth, 4)), 4)) - truth
        scores.append(-10 * error[:, 4:-4, 4:-4].square().mean().log10())
    assert round(torch.stack(scores).mean().item(), 2) == 28.42


def test_enlargement_has_the_cubics_weights_and_mirrors_the_edge():
    impulse = torch.tensor([[1.0, 0, 0, 0]])
    taps = [111 + 29, 111 - 9, 29 - 3, -9, -3, 0, 0, 0]  # 128 times the kernel at 1/4, 3/4, 5/4 and 7/4
    assert_close(enlarge(impulse, 2)[0] * 128, torch.tensor(taps, dtype=torch.float32))


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (7, 3)])
def test_a_flat_image_stays_flat_at_any_size(size):
    assert_close(resize(torch.full((2, 3, 1, 5), 0.3), size), torch.full((2, 3, *size), 0.3))
