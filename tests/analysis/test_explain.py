"""Attribution, CKA and categories, on cases whose answers are known."""

import pytest
import torch
import torch.nn.functional as F
from skimage import data as samples
from skimage.filters import gaussian
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.analysis.attribution import diffusion_index, edge_strength

from ..helpers import randomise, read, run, small, write


def plain(kernel):
    return nn.Sequential(nn.Conv2d(3, 12, kernel, padding=kernel // 2), nn.PixelShuffle(2))


@pytest.mark.parametrize("kernel", [1, 3, 7])
def test_a_plain_convolutions_attribution_fills_its_receptive_field_and_no_more(kernel):
    result, reach = al.attribute(plain(kernel), torch.rand(3, 30, 40), centre=(10, 25)), kernel // 2
    expected = torch.zeros(30, 40, dtype=torch.bool)
    expected[8 - reach : 12 + reach, 23 - reach : 27 + reach] = True
    assert (result.box, (result.map != 0).equal(expected)) == ((8, 23, 4, 4), True)
    assert 0 < result.diffusion_index <= 100 * expected.float().mean()


def test_the_shares_add_up_to_the_edges_that_the_patch_gains():
    model, image = small("mlaan-x2").double(), torch.rand(3, 12, 14).double()
    blurred = torch.from_numpy(gaussian(image.numpy(), 1.2, mode="nearest", channel_axis=0, truncate=4 / 1.2))
    result = al.attribute(model, image, steps=60)
    sharp, soft = (edge_strength(model(x[None]), 12, result.box).item() for x in (image, blurred))
    assert result.map.sum().item() == pytest.approx(sharp - soft, rel=0.005)


def test_the_diffusion_index_runs_from_one_pixel_to_all():
    assert [diffusion_index(x) for x in (torch.eye(1, 100), torch.ones(10, 10), torch.zeros(5))] == pytest.approx(
        [1, 100, 0]
    )


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x3", "atd-x2", "carn-m-x4"])
def test_every_family_is_explained_and_left_as_it_was(name):
    model, image = small(name).train(), torch.rand(3, 9, 11)
    with torch.inference_mode():
        assert al.attribute(model, image, centre=(0, 10), steps=2).map.abs().sum() > 0
        matrix = al.block_cka(model, image)
    assert_close(matrix.diagonal(), torch.ones(len(model.repeated_blocks())).double())
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(("samples", "features"), [(200, 6), (6, 200)])
def test_cka_equals_its_definition_by_centred_gram_matrices(samples, features):
    x, y = torch.randn(samples, features).double(), torch.randn(samples, features + 1).double()
    centre = torch.eye(samples).double() - 1 / samples
    k, m = (centre @ each @ each.T @ centre for each in (x, y))
    assert al.cka(x, y) == pytest.approx(float((k * m).sum() / (k.norm() * m.norm())))
    assert al.cka(x, x) == pytest.approx(1)
    assert al.cka(x, 5 * x @ torch.linalg.qr(torch.randn(features, features).double()).Q + 2) == pytest.approx(1)


def test_block_cka_compares_whole_outputs_of_any_parts():
    model, image = randomise(small("mlaan-x2")), torch.rand(3, 37, 6)
    block, x = model.blocks[0], model.head(image[None] - 0.5)
    matrix = al.block_cka(model, image, [block.fem.reduce, model.head])
    assert matrix[0, 1] == matrix[1, 0] == pytest.approx(al.cka(x, block.fem(block.norm1(x))))


def test_the_category_is_the_nearest_token():
    class ModelWithSettings(nn.Module):
        def __init__(self):
            super().__init__()
            self.tdca = al.TDCA(3, num_tokens=3, reduced_dim=3)
            nn.init.eye_(self.tdca.query.weight), nn.init.eye_(self.tdca.key.weight)

        def forward(self, x):
            return self.tdca(F.pad(x, (0, 2, 0, 1)), torch.eye(3))[0]

    image = torch.rand(3, 5, 6)
    assert al.category_map(ModelWithSettings(), image).equal(image.argmax(0)[None])
    with pytest.raises(ValueError, match="no token dictionary"):
        al.category_map(small("hat-x2"), image)


@pytest.mark.parametrize(("name", "extra"), [("mlaan-x2", []), ("atd-x2", ["categories.png"])])
def test_the_command(tmp_path, name, extra):
    al.save_pretrained(small(name), tmp_path / "model")
    image = write(tmp_path / "in.png", samples.camera()[:100, 200:220, None])
    arguments = ["explain", tmp_path / "model", image, "-o", tmp_path / "out", "--at", "3, 99", "--steps", 2]
    assert "(at 3,99, within 20x64)" in run(*arguments).out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["attribution.png", *extra, "cka.png"]
    assert all(read(path).std() > 5 for path in (tmp_path / "out").iterdir())
    assert "pass --overwrite" in run(*arguments).err
    assert "from 0,0 to 19,99" in run(*arguments, "--overwrite", "--at", "20,0").err
    assert "is an input" in run(*arguments[:2], tmp_path / "out/cka.png", *arguments[3:], "--overwrite").err
