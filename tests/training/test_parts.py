import numpy as np
import pytest
import torch
from torch.testing import assert_close

from attnlayers.imaging.bicubic import quantise, reduce
from attnlayers.training.data import Patches, split_images
from attnlayers.training.optimizers import Muon, update_average
from attnlayers.training.recipe import Data

from ..helpers import noise, write


def test_muon_follows_torchs():
    start = [torch.randn(shape) for shape in [(8, 16), (8, 16), (16, 8)]]
    ours, theirs = ([x.clone().requires_grad_() for x in start] for _ in range(2))
    optimizers = [
        Muon(ours, 0.01, 0.1, torch.float32),
        torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - x).norm()  # torch's iterates in bfloat16


def test_the_average_starts_fast_and_ends_at_its_decay():
    average, model = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    torch.nn.init.ones_(model.weight)
    for step, expected in [(0, 1.0), (10, 0.5), (10**6, 0.01)]:
        torch.nn.init.zeros_(average.weight)
        update_average(average, model, 0.99, step)
        assert average.weight.item() == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_an_input_patch_is_the_reduction_of_its_target(scale):
    settings = Data(patch=8, draws=2, permute_colours=True)
    inputs, targets = Patches([noise(8 * scale, 8 * scale)], scale, 3, seed=0).batch(settings, 0, range(16))
    assert_close(inputs, quantise(reduce(targets, scale)))
    assert len(targets.unique(dim=0)) > 8


def test_a_sample_does_not_depend_on_the_rest_of_its_batch():
    patches = Patches([noise(50, 60), noise(40, 40, 1, np.uint16)], 2, 3, seed=0)
    assert_close(
        [x[1::2] for x in patches.batch(Data(patch=8), 7, range(6))], patches.batch(Data(patch=8), 7, [1, 3, 5])
    )


def test_validation_images_are_not_trained_on(tmp_path):
    for index in range(20):
        write(tmp_path / ("val" if index < 3 else "") / f"{index}.png", noise(2, 2))
    for folder, counts in [(None, (18, 2)), (tmp_path / "val", (17, 3))]:
        training, held = split_images(tmp_path, folder)
        assert (len(training), len(held)) == counts
        assert not set(training) & set(held)
