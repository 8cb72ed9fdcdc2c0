"""What a slot takes, what it is called with, and the registry of layers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.layers import slots

from ..helpers import randomise
from ..models.parts import Bend, Mixer


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(slots, "_registered", dict(slots._registered))


@pytest.mark.parametrize("slot", ["attn_layer", "norm_layer", "mlp_layer"])
@pytest.mark.parametrize(
    ("block", "settings", "expected"),
    [
        (al.HAB, {"shift": True}, (4, 16, True)),
        (al.OCAB, {"num_heads": 2, "window_size": 4}, (2, 4, "own")),
        (al.ATDLayer, {"window_size": 5}, (4, 5, False)),
        (al.MLAAB, {}, (8, 8, "own")),
    ],
)
def test_a_part_gets_the_settings_that_it_names(block, settings, expected, slot):
    calls = set()

    def part(dim, num_heads, window_size, shift="own", *, mlp_ratio="own", device, dtype, **others):
        calls.add((dim, num_heads, window_size, shift, mlp_ratio, device, dtype, *others))
        return nn.Identity()

    block(32, **settings, **{slot: part}, device="cpu", dtype=torch.float64)
    assert calls == {(32, *expected, "own", "cpu", torch.float64)}


def test_a_partial_keeps_its_arguments():
    assert al.HAB(16, shift=True, attn_layer=partial(Mixer, window_size=5)).attention.given == (5, True)


def test_a_part_that_takes_no_device_or_dtype_gets_the_blocks():
    block = al.HAB(16, attn_layer=lambda dim: nn.Conv2d(dim, dim, 1), act_layer=Bend, device="meta", dtype=torch.half)
    assert {(p.device.type, p.dtype) for p in block.parameters()} == {("meta", torch.half)}


def test_blocks_compute_their_equations_with_their_parts():
    parts, x = dict.fromkeys(["attn_layer", "norm_layer", "mlp_layer"], Mixer), torch.randn(2, 8, 5, 7)
    hab, mlaab = randomise(al.HAB(8, use_cab=False, **parts)), randomise(al.MLAAB(8, **parts))
    atd = randomise(al.ATDLayer(8, use_tdca=False, **parts))
    for block, attention, out in ((hab, hab.attention, hab(x)), (atd, atd.window, atd(x, None)[0])):
        middle = x + attention(block.norm(x))
        assert_close(out, middle + block.feed_forward.mlp(block.feed_forward.norm(middle)))
    middle = x + mlaab.fem(mlaab.norm1(x))
    assert_close(mlaab(x), middle + mlaab.attention(mlaab.norm2(middle)))
    assert atd.qkv is None


def test_in_atd_a_replacement_gets_the_normalised_map_beside_the_shared_projection():
    stock, inputs = randomise(al.ATDLayer(16, window_size=4)), (torch.randn(2, 16, 5, 7), torch.randn(64, 16))
    layer = al.ATDLayer(16, window_size=4, attn_layer="window")
    layer.load_state_dict(stock.state_dict() | stock.qkv.state_dict(prefix="window.qkv."))
    assert_close(layer(*inputs), stock(*inputs))


def test_a_group_shifts_every_second_replacement_and_keeps_its_overlapping_attention():
    group = al.RHAG(16, depth=3, window_size=4, attn_layer=Mixer)
    assert [block.attention.given for block in group.blocks] == [(4, False), (4, True), (4, False)]
    assert type(group.overlap[0].attention) is al.OCA


@pytest.mark.parametrize("name", ["RHAG", "MLAAB", "ATDBlock", "CascadingBlock", "EfficientResidualBlock"])
def test_no_activation_of_the_paper_is_left(name):
    block = getattr(al, name)(16, act_layer="silu", **({"use_gate": False} if name == "RHAG" else {}))
    nodes = torch.fx.symbolic_trace(block).graph.nodes
    called = {type(block.get_submodule(node.target)) if node.op == "call_module" else node.target for node in nodes}
    assert nn.SiLU in called
    assert not called & {nn.GELU, nn.ReLU, F.gelu, F.relu, "relu"}


@pytest.mark.parametrize("block", [al.HAB, al.MLAAB])
def test_each_of_our_names_fills_a_slot(block):
    assert {"window", "mlaw", "eaa", "test-mixer"} <= set(al.list_layers())
    for name in slots._LAYERS:
        layer = block(16, attn_layer=name)
        assert layer(torch.randn(2, 16, 5, 7)).shape == (2, 16, 5, 7)
        assert slots.registered_name(type(layer.attention)) == name
    for name in slots._ACTIVATIONS:
        assert slots.registered_name(type(al.FEM(16, act_layer=name).act)) == name


def test_only_mlaw_needs_a_multiple_of_four_heads():
    assert al.MLAAN(dim=6, depth=1, num_heads=2, attn_layer="window").blocks[0].attention.num_heads == 2


def test_a_name_has_one_owner_which_may_be_defined_again():
    for factor in (1, 2):

        @al.register_layer
        def scaled(dim, factor=factor):
            return nn.Conv2d(dim, dim, factor)

    assert al.HAB(8, attn_layer="scaled").attention.kernel_size == (2, 2)
    for name, layer in [("scaled", Mixer), ("window", Mixer), ("window", partial(al.WindowAttention, window_size=3))]:
        with pytest.raises(ValueError, match=f"the name '{name}' belongs to"):
            al.register_layer(name)(layer)
    with pytest.raises(ValueError, match="made of letters"):
        al.register_layer("my layer")
    with pytest.raises(TypeError, match="not an instance of Mixer"):
        al.register_layer("built")(Mixer(8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attn_layer": "windw"}, "unknown attn_layer 'windw'; did you mean 'window'.*--plugin"),
        ({"attn_layer": "torch.nn:Identity"}, "unknown attn_layer"),
        ({"attn_layer": ""}, "unknown attn_layer"),
        ({"act_layer": "ReLU"}, "did you mean 'relu'"),
        ({"attn_layer": "relu"}, "attn_layer cannot be the activation 'relu'"),
        ({"attn_layer": nn.Identity()}, "attn_layer must build a layer.*not an instance of Identity"),
        ({"mlp_layer": lambda dim: None}, "mlp_layer must build a layer.*returns a module"),
        ({"attn_layer": lambda dim, depth: None}, "cannot be built from dim, window_size.*'depth'"),
        ({"act_layer": "window"}, "cannot be built from nothing"),
        ({"act_layer": F.gelu}, "cannot be built from nothing"),
        ({"norm_layer": nn.LayerNorm}, "would normalise the width"),
        ({"attn_layer": "eaa", "kernel": "none"}, "leave out one"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        al.MLAAB(16, **settings)
