"""Masks and contexts of the attention layers, and the new patterns against other libraries' layers."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from timm.models import maxxvit, swin_transformer, xcit
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops

from ..helpers import assert_near, randomise

WITH_CONTEXT = {
    "window": partial(al.WindowAttention, window_size=(3, 4), shift=True),
    "dilated": partial(al.WindowAttention, window_size=2, dilation=2),
    "oca": partial(al.OCA, window_size=4),
    "self": partial(al.SelfAttention, num_heads=2),
    "simplified": partial(al.SelfAttention, simplified=True),
    "sliding": partial(al.SlidingAttention, window_size=3),
}
WITH_MASK = WITH_CONTEXT | {
    "mlaw": partial(al.MLAW, window_size=4),
    "additive": partial(al.MLAW, window_size=4, kernel="additive"),
    "eaa": al.EAA,
    "linear": partial(al.LinearAttention, num_heads=2),
    "transposed": al.TransposedAttention,
    "depthwise": partial(al.TransposedAttention, depthwise=True),
}
CROPS = [(6, 9), (11, 2), (1, 1)]


def crop_mask():
    mask = torch.zeros(len(CROPS) + 1, 11, 13, dtype=torch.bool)  # the last sample keeps nothing
    for sample, (height, width) in enumerate(CROPS):
        mask[sample, :height, :width] = True
    return mask


@pytest.mark.parametrize("backend", ["sdpa", "reference", None])
@pytest.mark.parametrize("name", [each for each in WITH_MASK if each != "sliding"])
def test_a_masked_crop_is_that_crop_alone(name, backend):
    layer, mask = randomise(WITH_MASK[name](16)), crop_mask()
    x = torch.randn(4, 16, 11, 13).where(mask[:, None], 50 * torch.randn(4, 16, 11, 13)).requires_grad_()
    with al.attention_backend(backend) if backend else nullcontext():
        out = layer(x, mask=mask)
    for sample, (height, width) in enumerate(CROPS):
        assert_near(out[sample, :, :height, :width], layer(x[None, sample, :, :height, :width])[0], 1e-5)
    assert all(each.isfinite().all() for each in (out, *torch.autograd.grad(out.sum(), [x, *layer.parameters()])))


def test_a_sliding_window_stays_and_loses_its_masked_keys():
    layer, x = randomise(al.SlidingAttention(16, window_size=3)), torch.randn(4, 16, 11, 13)
    assert_near(layer(x, mask=crop_mask())[0, :, :5, :8], layer(x[:1, :, :6, :9])[0, :, :5, :8], 1e-5)
    assert al.attention_map(layer, x[:1], x[:1], pixel=(5, 8))[0].count_nonzero() == 9

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x, mask=crop_mask()[:1])

    assert al.attention_map(Masked(), x[:1], pixel=(5, 8))[0].nonzero().tolist() == [[4, 7], [4, 8], [5, 7], [5, 8]]


@pytest.mark.parametrize("name", WITH_CONTEXT)
def test_queries_come_from_the_input_and_keys_and_values_from_the_context(name):
    layer, x = randomise(WITH_CONTEXT[name](16)), torch.randn(2, 16, 7, 9)
    is_global = isinstance(layer, al.SelfAttention)
    context = torch.randn(2, 16, 4, 11) if is_global else torch.randn_like(x)
    project = layer.qkv or (lambda tokens: tokens.repeat(1, 1, 1, 3))
    (q, _, _), (_, k, v) = (ops.split_qkv(project(ops.to_tokens(each)), layer.num_heads) for each in (x, context))
    if is_global:
        expected = x + ops.to_map(ops.merge_heads(ops.attention(q, k, v, ops.WHOLE, scale=1)))
    else:
        expected = ops.to_map(layer.proj(ops.merge_heads(ops.attention(q, k, v, layer.windows, layer.bias_table))))
    assert_near(layer(x, context), expected, 1e-5)
    assert_near(torch.fx.symbolic_trace(layer)(x, context), expected, 1e-5)
    assert_near(layer(x, context=x), layer(x), 1e-5)


@pytest.mark.parametrize("name", WITH_MASK)
def test_a_mask_under_the_compiler_and_count_cost_and_a_wrong_one(name):
    layer, x, mask = WITH_MASK[name](16), torch.randn(4, 16, 11, 13), crop_mask()
    torch.compiler.reset()
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x, mask=mask), layer(x, mask=mask))
    assert al.count_cost(layer, (1, 16, 12, 12), mask=torch.ones(1, 12, 12).bool()) == al.count_cost(
        layer, (1, 16, 12, 12)
    )
    for wrong in (mask.float(), mask[:, None], mask[:, :5]):
        with pytest.raises(ValueError, match="boolean mask of shape"):
            layer(x, mask=wrong)


def test_a_wrong_context_is_named():
    layer, x = al.WindowAttention(8), torch.randn(2, 8, 5, 5)
    for context, message in ((x[:1], "2 samples"), (x[:, :4], r"\(B, 8, H, W\)"), (x[:, :, :4], "two sizes")):
        with pytest.raises(ValueError, match=message):
            layer(x, context)


def test_transposed_attention_equals_timms_xca():
    theirs, ours = randomise(xcit.XCA(24, num_heads=3, qkv_bias=True)), al.TransposedAttention(24, num_heads=3)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 24, 5, 7)
    assert_near(ours(x).flatten(2).mT, theirs(x.flatten(2).mT), 1e-5)


def test_rectangles_equal_timms_swin():
    theirs = randomise(swin_transformer.WindowAttention(24, num_heads=3, window_size=(3, 5), qkv_bias=False))
    ours = al.WindowAttention(24, num_heads=3, window_size=(3, 5), qkv_bias=False)
    ours.load_state_dict({key.replace("relative_position_", ""): x for key, x in theirs.state_dict().items()})
    x = torch.randn(2, 24, 3, 5)
    assert_near(ours(x).flatten(2).mT, theirs(x.flatten(2).mT), 1e-5)


def test_the_grid_equals_timms_maxvit():
    q, k, v = torch.randn(3, 2, 12, 20, 1, 8)
    groups = (maxxvit.grid_partition(x.flatten(3), [3, 5]).flatten(1, 2) for x in (q, k, v))
    expected = maxxvit.grid_reverse(nn.functional.scaled_dot_product_attention(*groups), [3, 5], [12, 20])
    assert_near(ops.attention(q, k, v, ops.Tiles(None, None, dilation=4)).flatten(3), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_sliding_windows_equal_flex_attention():
    (q, k, v), table = torch.randn(3, 1, 9, 12, 2, 8), torch.randn(81, 2)

    def biased(score, sample, head, query, key):
        y, x, key_y, key_x = query // 12, query % 12, key // 12, key % 12
        is_near = ((y.clamp(2, 6) - key_y).abs() <= 2) & ((x.clamp(2, 9) - key_x).abs() <= 2)
        row = ((y - key_y + 4) * 9 + x - key_x + 4).clamp(0, 80)
        return torch.where(is_near, score + table[row, head], -torch.inf)

    expected = flex_attention(*(x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)), biased)
    assert_near(ops.attention(q, k, v, ops.Sliding(5), table).flatten(1, 2).transpose(1, 2), expected, 1e-5)


def test_a_strangers_layer_has_an_attention_map_and_a_cost():
    class Pairs(nn.Module):
        def forward(self, x):
            positions = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(2, -1).T
            heads = ops.split_heads(ops.to_tokens(x), 2)
            return ops.to_map(ops.merge_heads(ops.attention(heads, heads, heads, ops.Groups(positions, positions))))

    model = nn.Sequential(nn.Conv2d(3, 8, 1, stride=2, bias=False), Pairs())
    weights = al.attention_map(model, torch.rand(3, 8, 10), pixel=(1, 2))
    assert weights[1].nonzero().tolist() == [[1, 2], [3, 2]]
    assert_close(weights.sum((1, 2)), torch.ones(2))
    assert al.count_cost(model, (1, 3, 8, 10)).multiply_adds == 20 * (3 * 8 + 2 * 2 * 8)


@pytest.mark.parametrize(
    ("layer", "window"),
    [
        ("sliding", ops.Sliding(15)),
        (al.SlidingAttention, ops.Sliding(15)),
        (partial(al.SlidingAttention, dilation=2), ops.Sliding(15, 2)),
    ],
)
def test_a_sliding_window_in_a_slot_is_odd(layer, window):
    assert al.HAB(8, attn_layer=layer).attention.windows == window
    with pytest.raises(ValueError, match="use 15 or 17"):
        al.SlidingAttention(8, 16)


@pytest.mark.parametrize("settings", [{"window_size": (4, 8)}, {"dilation": 2}, {"qkv_bias": False}])
def test_fusing_keeps_the_new_settings_of_a_window(settings):
    block, x = al.HAB(16, window_size=4, attn_layer=partial(al.WindowAttention, **settings)), torch.randn(1, 16, 11, 13)
    with torch.no_grad():
        expected = randomise(block)(x)
        assert_near(al.fuse(block)(x), expected, 1e-5)


def test_the_imports_that_the_manual_of_0_4_0_showed():
    from attnlayers.layers import layout

    assert all(
        getattr(layout, name) is getattr(ops, name) for name in ("merge_heads", "split_qkv", "to_map", "to_tokens")
    )
