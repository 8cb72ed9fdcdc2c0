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
    adapter = al.TokenAdapter(al.MLAW(16))
    with pytest.raises(ValueError, match="17 tokens are no map"):
        adapter(torch.randn(1, 17, 16))
    with pytest.raises(ValueError, match="cannot mask"):
        adapter(torch.randn(1, 16, 16), attn_mask=torch.ones(16, 16))
