"""`check_layer` over our layers, and the promises of docs/layers/contract.md on their signatures and results."""

import inspect
import re
from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import attnlayers as al
from attnlayers.models.base import ModelWithSettings
from attnlayers.testing import POINTS

from ..helpers import gradients, randomise
from .cases import CASES
from .printed_cost import printed_cost

every_layer = pytest.mark.parametrize("case", CASES, ids=str)
drop_ins = pytest.mark.parametrize("case", [case for case in CASES if case.arguments == ("x",)], ids=str)
# The compiler and the exporters take long, and they see all of these blocks' code within another case.
WITHIN_OTHERS = {"FEM", "MLAAB-softmax", "MLAAB-none", "HAB", "OCAB", "ATDLayer"}
sides = st.integers(1, 40)  # past two default windows


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow) if str(c) in ("RHAG", "ATDBlock") else c for c in CASES], ids=str
)
@pytest.mark.filterwarnings("error:.* keeps the contract, but")  # our exported graphs hold at every size
def test_the_contract(case):
    case.check(slow=str(case) not in WITHIN_OTHERS)


@every_layer
def test_multiply_adds_equal_the_formula_that_the_manual_prints(case):
    whole_windows = case.settings() | ({"shift": [False]} if "shift" in case.drawn else {})
    cost = partial(printed_cost, case.layer)
    case.check(cost=cost, settings=whole_windows, dims=[16, 40, 216], skip=set(POINTS) - {"cost"})


def test_a_printed_cost_is_the_sum_of_its_terms():
    def layer(dim, window_size=(2, 3), use_fem=True):
        """Cost: ``2`` times that of `FEM` if ``use_fem``, less ``H (Mh Mw)^2``, where ``Mh, Mw = window_size``."""

    assert printed_cost(layer, 5, 7, 8) == 2 * (4 * 35 * 8**2) - 5 * 6**2
    assert printed_cost(layer, 5, 7, 8, window_size=3, use_fem=False) == -5 * 9**2


def test_every_public_layer_is_in_the_suite():
    classes = [each for each in map(al.__getattr__, al.__all__) if inspect.isclass(each)]
    layers = {each for each in classes if issubclass(each, torch.nn.Module) and not issubclass(each, ModelWithSettings)}
    assert layers - {al.TokenAdapter, al.LayerNorm2d} == {case.layer for case in CASES}  # a wrapper, and PyTorch's own


@every_layer
def test_every_setting_is_drawn(case):
    drawn = {name for other in CASES if other.layer is case.layer for name in other.settings()}
    undrawn = case.signature().keys() - drawn - {"dim", "device", "dtype", "projected"}  # ATDLayer's parts use that
    assert {name for name in undrawn if not name.endswith("_layer")} == set()


# Construction


@every_layer
def test_signature(case):
    dim, *rest = case.signature().values()
    assert dim.name == "dim"
    assert [(p.name, p.default) for p in rest[-2:]] == [("device", None), ("dtype", None)]
    assert all(p.kind == p.KEYWORD_ONLY or p.name == "out_dim" or case.layer is al.SlidingAttention for p in rest)
    assert all(p.default is not p.empty for p in rest)


@every_layer
@given(dim=st.integers(1, 128).map(lambda n: 8 * n))
def test_the_width_alone_is_enough(case, dim):
    parameters = list(case.build(dim, device="meta", dtype=torch.float64).parameters())
    assert all(p.is_meta and p.dtype == torch.float64 and p.numel() for p in parameters)


@every_layer
def test_runs_at_the_narrowest_width_and_at_its_papers(case):
    for dim in (8, *case.widths):
        assert all(y.isfinite().all() for y in tree_leaves(case.build(dim)(*case.inputs(1, dim, 3, 2))))


@every_layer
def test_bad_settings_raise_at_construction(case):
    for dim in (0, -8, 8.0, "8"):
        with pytest.raises(ValueError, match="dim must be an integer"):
            case.build(dim)
    unused = {"num_heads", "head_split"} if case.fixed.get("kernel") == "none" else set()
    for name in case.signature().keys() - {"dim", "device", "dtype", *case.fixed, *unused}:
        for value in (-1, float("nan")):
            with pytest.raises(ValueError, match=name):
                case.build(16, **{name: value})
    if "num_heads" in case.signature().keys() - unused:
        with pytest.raises(ValueError, match=r"use 4 or 8$"):
            case.build(64, num_heads=6)


# Results


@every_layer
def test_float32_with_default_settings_past_two_windows_equals_the_oracle(case):
    shift = {"shift": True} if "shift" in case.drawn else {}
    layer = randomise(case.build(8, **shift, **({"depth": 2} if "depth" in case.drawn else {})), 0.2)
    defaults = {key: case.signature()[key].default for key in case.drawn}
    heads = [part.num_heads for part in layer.modules() if hasattr(part, "num_heads")]
    settings = (
        defaults
        | shift
        | {key: value for key, value in (("depth", 2), ("num_heads", min(heads, default=0))) if key in defaults}
    )
    inputs = case.inputs(1, 8, 35, 41)
    actual = tree_leaves(layer(*inputs))
    expected = case.expected(layer.double(), [x.double() for x in inputs], settings)
    assert_close(actual, [y.float() for y in tree_leaves(expected)])


@drop_ins
@given(height=sides, width=sides)
def test_a_map_keeps_its_shape_and_comes_out_channels_last(case, height, width):
    layer, x = case.small(), torch.randn(2, 16, height, 2 * width)[..., ::2]
    assert layer(x).shape == x.shape
    assert layer(x.contiguous()).is_contiguous(memory_format=torch.channels_last)


@drop_ins
def test_a_map_of_the_wrong_shape_is_named(case):
    with pytest.raises(ValueError, match=r"\(B, 16, H, W\), not \(1, 5, 7, 16\)"):
        case.small()(torch.randn(1, 5, 7, 16))


@every_layer
def test_bf16_autocast_is_within_three_percent(case):
    layer, inputs = case.small(), case.inputs(2, 16, 9, 6)
    exact = tree_leaves(layer(*inputs))
    with torch.autocast("cpu", torch.bfloat16):
        rough = tree_leaves(layer(*inputs))
    for y, z in zip(exact, rough, strict=True):
        assert (y - z).norm() < 0.03 * y.norm()


# Other compilers and hosts


def check_compiled(case, backend, sizes):
    torch.compiler.reset()
    layer = randomise(case.small(), 0.1)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for size in sizes:
        inputs = [x.requires_grad_() for x in case.inputs(2, 16, *size)]
        leaves = [*inputs, *layer.parameters()]
        actual, expected = compiled(*inputs), layer(*inputs)
        assert_close(actual, expected)
        assert_close(gradients(actual, leaves), gradients(expected, leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", [c for c in CASES if str(c) in ("MLAAB-additive", "OCAB", "ACMSA")], ids=str)
@pytest.mark.slow
def test_compiles_with_inductor(case):
    check_compiled(case, "inductor", [(8, 4)])


@pytest.mark.parametrize(
    "case", [c for c in CASES if str(c) in ("MLAW-softmax", "WindowAttention", "OCA", "SlidingAttention")], ids=str
)
def test_compiles_again_with_symbolic_sizes(case):
    check_compiled(case, "eager", [(8, 8), (13, 12)])


@every_layer
def test_after_a_call_it_runs_on_another_device(case):
    layer, inputs = case.small(), case.inputs(2, 16, 9, 6)
    layer(*inputs)
    assert tree_leaves(layer.to("meta")(*(x.to("meta") for x in inputs)))[0].is_meta


@drop_ins
def test_as_timms_attn_layer(case):
    block = timm.models.resnet.BasicBlock(16, 16, attn_layer=case.layer)
    assert isinstance(block.se, case.layer)
    assert block(torch.randn(2, 16, 7, 7)).shape == (2, 16, 7, 7)


# Documentation


@every_layer
def test_docstring(case):
    assert re.search("Paper:.*Equation:.*Shapes:.*Cost:.*Residual:.*>>> ", case.layer.__doc__, re.DOTALL)
