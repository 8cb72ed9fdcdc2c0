import pytest
import torch
from torch.testing import assert_close

import attnlayers as al
from attnlayers.fused.fuse import fused_view

from ..helpers import randomise, small

HEIGHT, WIDTH, PIXEL = 10, 13, (5, 6)


def seen(weights):
    rows, columns = weights.nonzero().T
    return int(rows.min()), int(rows.max()), int(columns.min()), int(columns.max())


@pytest.mark.parametrize(
    ("layer", "more", "extents"),
    [
        (al.MLAW(16, window_size=4), [], [(5, 5, 0, 12), (0, 9, 6, 6), (4, 7, 4, 7), (4, 7, 4, 7)]),
        (al.MLAAB(16, window_size=4, kernel="additive"), [], [(5, 5, 0, 12), (0, 9, 6, 6), (4, 7, 4, 7), (4, 7, 4, 7)]),
        (al.HAB(16, window_size=4, shift=True, num_heads=1), [], [(2, 5, 6, 9)]),
        (al.OCA(16, window_size=4, num_heads=1), [], [(3, 8, 3, 8)]),
        (al.EAA(16, num_heads=1), [], [(0, 9, 0, 12)]),
        (al.SelfAttention(16), [], [(0, 9, 0, 12)]),
        (al.LinearAttention(16, num_heads=2), [], [(0, 9, 0, 12)] * 2),
        (al.TDCA(16), [torch.ones(64, 16).cumsum(0).sin()], [(0, 9, 0, 12)]),
        (al.ACMSA(16, num_heads=1, category_size=13), [torch.ones(1, 130, 1)], [(5, 5, 0, 12)]),
    ],
)
def test_each_head_sums_to_one_over_the_pixels_that_it_sees(layer, more, extents):
    weights = al.attention_map(fused_view(layer), torch.randn(16, HEIGHT, WIDTH), *more, pixel=PIXEL)
    assert [seen(head) for head in weights] == extents
    assert_close(weights.sum((1, 2)), torch.ones(len(extents)))


def test_the_weights_are_those_of_the_equations():
    x, softmax, additive = torch.randn(8, HEIGHT, WIDTH), al.SelfAttention(8, simplified=True), al.EAA(8, num_heads=1)
    tokens = x.flatten(1).T
    assert_close(al.attention_map(softmax, x, pixel=PIXEL).flatten(), (tokens @ x[:, *PIXEL]).softmax(0))
    pooling = (additive.heads.query(tokens) @ additive.heads.pool[0] / 8**0.5).softmax(0)
    assert_close(al.attention_map(additive, x, pixel=PIXEL).flatten(), pooling)


def test_a_chosen_layer_of_a_network_gets_its_own_input():
    net, image, inputs = randomise(small("mlaan-x2")), torch.rand(3, HEIGHT, WIDTH), []
    layer = net.blocks[1].attention
    with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        weights = al.attention_map(net, image, pixel=PIXEL, layer=net.blocks[1])
    assert_close(weights, al.attention_map(layer, inputs[0], pixel=PIXEL))
    assert all(parameter.grad is None for parameter in net.parameters())
    with pytest.raises(ValueError, match="row must be"):
        al.attention_map(net, image, pixel=(HEIGHT, 0))
    with pytest.raises(ValueError, match="no attention layer"):
        al.attention_map(net, image, pixel=PIXEL, layer=net.head)
