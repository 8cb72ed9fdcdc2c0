"""What makes each layer special: which inputs an output depends on."""

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al

from ..helpers import randomise
from ..reference import carn, hat


def reach(layer, size, pixel, *others):
    """Which input pixels have a gradient from one output pixel."""
    x = torch.randn(1, 16, *size, dtype=torch.float64, requires_grad=True)
    randomise(layer.double(), 0.2)(x, *others)[0, :, pixel[0], pixel[1]].sin().sum().backward()
    return x.grad[0].any(0)


def boxes(size, *regions):
    mask = torch.zeros(size, dtype=torch.bool)
    for rows, columns in regions:
        mask[slice(*rows), slice(*columns)] = True
    return mask


@pytest.mark.parametrize("kernel", ["softmax", "additive"])
@pytest.mark.parametrize(("y", "x"), [(0, 0), (9, 12), (18, 20)])
def test_mlaw_sees_exactly_its_row_its_column_and_its_window(kernel, y, x):
    window = ((y // 8 * 8, y // 8 * 8 + 8), (x // 8 * 8, x // 8 * 8 + 8))
    expected = boxes((19, 21), ((y, y + 1), (0, 21)), ((0, 19), (x, x + 1)), window)
    assert reach(al.MLAW(16, kernel=kernel), (19, 21), (y, x)).equal(expected)


def test_eaa_is_unchanged_by_tiling_the_image_with_copies():
    layer, x = randomise(al.EAA(16).double()), torch.randn(1, 16, 5, 7, dtype=torch.float64)
    assert_close(layer(x.repeat(1, 1, 3, 2)), layer(x).repeat(1, 1, 3, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_eaa_stays_finite_on_zeros_and_on_many_tokens(dtype):
    layer = al.EAA(8, dtype=dtype)
    torch.nn.init.zeros_(layer.heads.query.bias)
    assert layer(torch.zeros(1, 8, 300, 300, dtype=dtype)).isfinite().all()


def test_shift_conv_moves_a_fifth_each_way():
    layer, x = al.ShiftConv(5), torch.zeros(1, 5, 3, 3)
    layer.load_state_dict({"mix.weight": torch.eye(5), "mix.bias": torch.zeros(5)})
    x[..., 1, 1] = 1
    assert layer(x)[0].nonzero().tolist() == [[0, 1, 0], [1, 1, 2], [2, 0, 1], [3, 2, 1], [4, 1, 1]]


@pytest.mark.parametrize(
    ("pixel", "window"), [((0, 0), ((0, 4), (0, 4))), ((5, 15), ((4, 12), (12, 16))), ((15, 4), ((12, 16), (4, 12)))]
)
def test_shifted_windows_never_wrap_around(pixel, window):
    assert reach(al.WindowAttention(16, window_size=8, shift=True), (16, 16), pixel).equal(boxes((16, 16), window))


@pytest.mark.parametrize(("pixel", "window"), [((0, 0), ((0, 10), (0, 10))), ((9, 17), ((6, 18), (14, 21)))])
def test_oca_reaches_a_quarter_window_further_on_every_side(pixel, window):
    assert reach(al.OCA(16, window_size=8), (24, 21), pixel).equal(boxes((24, 21), window))


def test_an_odd_overlap_names_ratios_that_work():
    with pytest.raises(ValueError, match=r"use 0\.4 or 0\.534"):
        al.OCA(16, window_size=15)
    assert [al.OCA(16, window_size=15, overlap_ratio=r).windows.reach for r in (0.4, 0.534)] == [3, 4]


def test_acmsa_groups_by_category_and_then_by_position():
    labels = torch.tensor([[1, 0, 1, 0, 0, 2, 0, 1, 0, 0]])  # sorted: 1 3 4 6 | 8 9 0 2 | 7 5, filled with 5 7
    similarity = torch.nn.functional.one_hot(labels).double()
    layer = al.ACMSA(16, category_size=4)
    seen = [reach(layer, (1, 10), (0, x), similarity)[0].nonzero().flatten().tolist() for x in (4, 0, 5)]
    assert seen == [[1, 3, 4, 6], [0, 2, 8, 9], [5, 7]]


def test_acmsa_undoes_its_sort():
    """In groups of one, each pixel gets its own value back, wherever the sort took it."""
    layer, qkv = al.ACMSA(16, category_size=1, projected=True), torch.randn(2, 48, 5, 7)
    layer.proj.load_state_dict({"weight": torch.eye(16), "bias": torch.zeros(16)})
    assert_close(layer(qkv, torch.rand(2, 35, 6)), qkv[:, 32:])


def test_tdca_treats_each_pixel_alone_and_its_similarities_sum_to_one():
    layer, x, dictionary = randomise(al.TDCA(16)), torch.randn(2, 16, 5, 7), torch.randn(64, 16)
    y, similarity = layer(x, dictionary)
    assert_close(similarity.sum(-1), torch.ones(2, 35))
    assert_close(layer(x[..., 2:3, 3:4], dictionary)[0], y[..., 2:3, 3:4])


def test_drop_path_spares_the_cab():
    layer, x = randomise(al.HAB(16, drop_path=1 - 1e-9, cab_weight=0.5)), torch.randn(2, 16, 5, 7)
    assert_close(layer(x), x + 0.5 * layer.cab(layer.norm(x)))


def test_the_cascade_takes_any_unit():
    window = {"num_heads": 2, "window_size": 4, "shift": False}
    layer = randomise(al.CascadingBlock(16, unit=lambda dim: al.HAB(dim, **window), dtype=torch.float64))
    x = torch.randn(1, 16, 5, 7, dtype=torch.float64)
    assert_close(layer(x), carn.cascade(layer.state_dict(), x, 3, lambda p, h: hat.hab(p, h, **window)))
