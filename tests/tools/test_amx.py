import pytest
import torch
from accelerate import Accelerator

import attnlayers as al
from attnlayers.training.schemas import Data, SuperresRecipe
from tools.amx.__main__ import Learner
from tools.amx.fused import run_blocks


def relative_errors(function, blocks, x, grad):
    def results(function):
        y = function(x)
        return [y - x, *torch.autograd.grad(y, [x, *blocks.parameters()], grad)]

    return [((a - b).norm() / b.norm()).item() for a, b in zip(results(function), results(blocks), strict=True)]


@pytest.mark.parametrize("side", [32, 64])
def test_the_kernel_equals_the_blocks_or_refuses_a_processor_without_amx(side):
    blocks = al.from_pretrained("mlaan-x4").blocks[10:12].requires_grad_()
    x, grad = torch.randn(2, 3, 64, side, side, generator=torch.Generator().manual_seed(0))
    if torch.cpu._init_amx():
        errors = relative_errors(lambda x: run_blocks(blocks, x), blocks, x.requires_grad_(), grad)
        assert max(errors) < 4 * torch.finfo(torch.bfloat16).eps
    else:
        with pytest.raises(ValueError, match="no AMX"):
            run_blocks(blocks, x)


@pytest.mark.parametrize(
    ("settings", "precision", "patch"),
    [({"window_size": 4}, "bf16", 32), ({"head_split": [4, 2, 2]}, "bf16", 32), ({}, "float32", 32), ({}, "bf16", 48)],
)
def test_what_the_kernel_does_not_compute_is_refused(settings, precision, patch):
    recipe = SuperresRecipe(model="mlaan-x4", steps=1, precision=precision, data=Data(patch=patch))
    with pytest.raises(ValueError, match="the AMX kernel trains only"):
        Learner(al.MLAAN(depth=1, **settings), recipe, Accelerator())
