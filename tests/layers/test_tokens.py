import pytest
import torch
from torch.testing import assert_close

import attnlayers as al


def test_the_tokens_after_the_prefix_are_the_map_row_by_row():
    layer, prefix, x = al.MLAW(16), torch.randn(2, 3, 16), torch.randn(2, 16, 4, 6)
    tokens = torch.cat([prefix, x.flatten(2).mT], 1)
    expected = torch.cat([prefix, layer(x).flatten(2).mT], 1)
    assert_close(al.TokenAdapter(layer, num_prefix_tokens=3, grid_size=(4, 6))(tokens), expected)
    assert_close(al.TokenAdapter(layer, num_prefix_tokens=3)(tokens, (4, 6)), expected)
    assert_close(
        torch.fx.symbolic_trace(torch.nn.Sequential(al.TokenAdapter(layer, num_prefix_tokens=3, grid_size=(4, 6))))(
            tokens
        ),
        expected,
    )


def test_tokens_that_are_no_map_and_masks_are_refused():
    adapter = al.TokenAdapter(al.MLAW(16), grid_size=(4, 4))
    with pytest.raises(ValueError, match="17 tokens are no map"):
        adapter(torch.randn(1, 17, 16))
    with pytest.raises(ValueError, match="cannot mask"):
        adapter(torch.randn(1, 16, 16), attn_mask=torch.ones(16, 16))


def test_a_grid_is_never_guessed():
    with pytest.raises(ValueError, match=r"16 tokens do not show .* set grid_size"):
        al.TokenAdapter(al.MLAW(16))(torch.randn(1, 2 * 8, 16))


@pytest.mark.parametrize("channels_first", [False, True])
def test_four_axes_keep_their_layout(channels_first):
    layer, x = al.MLAW(16), torch.randn(2, 16, 4, 16)
    axes = (0, 1, 2, 3) if channels_first else (0, 2, 3, 1)
    adapter = al.TokenAdapter(layer, channels_first=channels_first)
    for each in (adapter, torch.fx.symbolic_trace(torch.nn.Sequential(adapter))):
        assert_close(each(x.permute(axes)), layer(x).permute(axes))
        assert each(x.permute(axes)).is_contiguous()


def test_further_arguments_are_dropped_only_if_they_are_empty_or_named():
    layer, x, other = al.MLAW(16), torch.randn(2, 3, 5, 16), torch.ones(2, 8)
    adapter = al.TokenAdapter(layer)
    assert adapter(x, None, temb=other, attention_mask=None, is_causal=False).equal(adapter(x))
    assert al.TokenAdapter(layer, ignore=["rope"])(x, rope=other).equal(adapter(x))
    assert al.TokenAdapter(layer, ignore=True)(x, other, rope=other).equal(adapter(x))
    with pytest.raises(ValueError, match=r"ignore=\['encoder_hidden_states'\]"):
        adapter(x, encoder_hidden_states=other)
    with pytest.raises(ValueError, match="ignore=True"):
        adapter(x, other)


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"grid_size": 4}, (1, 16, 16), r"grid_size must be \(height, width\)"),
        ({"grid_size": (-4, -4)}, (1, 16, 16), "each side of grid_size"),
        ({"grid_size": (4, 4)}, (1, 2, 8, 16), "a map of 2x8"),
        ({"num_prefix_tokens": 1}, (1, 2, 8, 16), "no prefix tokens"),
        ({"channels_first": True, "grid_size": (4, 4)}, (1, 16, 16), r"\(B, C, H, W\)"),
        ({"ignore": "temb"}, (1, 2, 8, 16), "a list of names"),
    ],
)
def test_mistakes_are_named(settings, shape, message):
    with pytest.raises(ValueError, match=message):
        al.TokenAdapter(al.MLAW(16), **settings)(torch.randn(shape))
