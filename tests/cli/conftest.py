import pytest
import torch

import attnlayers as al

from ..helpers import run, small


@pytest.fixture(scope="session")
def near_bicubic(tmp_path_factory):
    """A saved x2 model that is quick, and faithful enough for colours to be compared."""
    torch.manual_seed(0)
    model, folder = small("mlaan-x2", depth=1), tmp_path_factory.mktemp("model")
    model.tail.weight.data.mul_(0.01)
    model.tail.bias.data.zero_()
    al.save_pretrained(model, folder)
    return folder


@pytest.fixture
def upscale(near_bicubic):
    return lambda source, output, *options: run("upscale", source, "-o", output, "--model", near_bicubic, *options)
