"""After ``to_empty``, one ``reset_parameters()`` starts a network as its constructor does."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import attnlayers as al

from ..helpers import SMALL, small
from .parts import SLOTS_OF, START, Bend


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def rotary(dim):
    part = nn.Identity()
    part.register_buffer("turns", torch.full((dim,), 1j), persistent=False)
    return part


def emptied(model):
    for tensor in tensors(model.to_empty(device="cpu")).values():
        tensor.detach().fill_(1000)
    return model


@pytest.mark.parametrize("by_context", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in SLOTS_OF),
        ("mlaan-x2", {"attn_layer": rotary}),
        ("carn-x2", {"init": "paper"}),
        ("swinir-x2", {"connection": "3conv", "dtype": torch.float64}),
        ("hat-x2", {"act_layer": Bend, "norm_layer": "batchnorm", "attn_layer": "eaa"}),
    ],
)
def test_the_same_seed_gives_the_same_network(name, settings, by_context):
    with torch.device("meta" if by_context else "cpu"):
        model = small(name, **settings, **({} if by_context else {"device": "meta"}))
    assert all(tensor.is_meta for tensor in tensors(model).values())
    before = tensors(emptied(model))
    torch.manual_seed(1)
    model.reset_parameters()
    torch.manual_seed(1)
    assert_close(before, tensors(small(name, **settings)), rtol=0, atol=0)


def test_parts_that_were_added_or_swapped_in_reset_themselves():
    class Extended(al.MLAAN):
        def __init__(self):
            super().__init__(**SMALL["mlaan"], act_layer=Bend)
            self.extra, self.blocks[0].attention = nn.PReLU(init=0.125), nn.PReLU(init=0.5)

    model = emptied(al.fuse(Extended()))
    model.reset_parameters()
    assert (model.extra.weight, model.blocks[0].attention.weight) == (0.125, 0.5)
    assert model.blocks[0].fem.act.conv.weight == START
    assert model.blocks[1].attention.proj.weight.abs().max() <= 0.1 / 16**0.5


def test_what_transformers_has_loaded_stays_while_it_initialises_the_rest(monkeypatch):
    model = emptied(small("mlaan-x2"))
    model.head.weight._is_hf_initialized = True
    with monkeypatch.context() as patch:
        patch.setattr(nn.init, "zeros_", lambda tensor: tensor.detach().zero_())
        model.reset_parameters()
    assert [name for name, tensor in tensors(model).items() if (tensor == 1000).any()] == ["head.weight"]
    model.reset_parameters()
    assert model.head.weight.max() < 1
