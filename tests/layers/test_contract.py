"""The layer contract of docs/layers/contract.md, points 1 to 7, for every layer. test_plainness.py has 8 and 9."""

import copy
import inspect
import re

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import attnlayers as al
from attnlayers.models.base import ModelWithSettings

from ..helpers import gradients, randomise
from .cases import CASES

every_layer = pytest.mark.parametrize("case", CASES, ids=str)
drop_ins = pytest.mark.parametrize("case", [case for case in CASES if case.arguments == ("x",)], ids=str)
sides = st.integers(1, 40)  # past two default windows
sizes = st.tuples(sides, st.integers(1, 13)).flatmap(st.permutations)  # the oracles are slow for large areas
EXACT = {"rtol": 1e-9, "atol": 1e-9}


def multiply_adds(case, height, width, dim):
    layer = case.build(dim, **({"shift": False} if "shift" in case.signature() else {}))
    return al.count_cost(layer, *(x.shape for x in case.inputs(1, dim, height, width, device="meta"))).multiply_adds


def test_every_public_layer_is_in_the_suite():
    classes = [each for each in map(al.__getattr__, al.__all__) if inspect.isclass(each)]
    layers = {each for each in classes if issubclass(each, torch.nn.Module) and not issubclass(each, ModelWithSettings)}
    assert layers - {al.TokenAdapter} == {case.layer for case in CASES}  # that one wraps a layer, and takes tokens


# 1. Construction


@every_layer
def test_signature(case):
    dim, *rest = case.signature().values()
    assert dim.name == "dim"
    assert [(p.name, p.default) for p in rest[-2:]] == [("device", None), ("dtype", None)]
    assert all(p.kind == p.KEYWORD_ONLY or p.name == "out_dim" for p in rest)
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


# 2 and 3. Any size in any memory format, equal to the oracle


@every_layer
@given(data=st.data(), batch=st.integers(1, 2), dim=st.sampled_from([8, 24]), size=sizes)
def test_output_and_gradients_equal_the_oracles(case, data, batch, dim, size):
    height, width = size
    torch.manual_seed(height * width)
    settings = data.draw(case.settings())
    memory_format = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    layer = randomise(case.build(dim, **settings, dtype=torch.float64))
    inputs = [
        (x.contiguous(memory_format=memory_format) if x.ndim == 4 else x).requires_grad_()
        for x in case.inputs(batch, dim, height, width, dtype=torch.float64)
    ]
    actual, expected = layer(*inputs), case.expected(layer, inputs, settings)
    assert_close(actual, expected, **EXACT)
    leaves = [*inputs, *layer.parameters()]
    assert_close(gradients(actual, leaves), gradients(expected, leaves), **EXACT)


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


@every_layer
@given(data=st.data(), size=sizes)
def test_the_reference_forms_that_tracers_record_equal_the_oracle(case, data, size):
    settings = data.draw(case.settings())
    layer = randomise(case.build(8, **settings, dtype=torch.float64))
    inputs = case.inputs(2, 8, *size, dtype=torch.float64)
    with al.attention_backend("reference"), torch.no_grad():
        assert_close(layer(*inputs), case.expected(layer, inputs, settings), **EXACT)


@drop_ins
@given(height=sides, width=sides)
def test_a_map_keeps_its_shape_and_comes_out_channels_last(case, height, width):
    layer, x = case.small(), torch.randn(2, 16, height, 2 * width)[..., ::2]
    assert layer(x).shape == x.shape
    assert layer(x.contiguous()).is_contiguous(memory_format=torch.channels_last)
    assert_close(layer(x), layer(x.contiguous()))


@drop_ins
def test_a_map_of_the_wrong_shape_is_named(case):
    with pytest.raises(ValueError, match=r"\(B, 16, H, W\), not \(1, 5, 7, 16\)"):
        case.small()(torch.randn(1, 5, 7, 16))


# 4. Independence


@every_layer
def test_samples_do_not_affect_each_other(case):
    layer, inputs = randomise(case.small(dtype=torch.float64)), case.inputs(3, 16, 9, 6, dtype=torch.float64)
    together = [y[1:2] for y in tree_leaves(layer(*inputs))]
    assert_close(together, tree_leaves(layer(*(x[1:2] for x in inputs))), **EXACT)


@every_layer
def test_every_parameter_gets_a_gradient(case):
    layer = case.small(dtype=torch.float64)
    sum(y.sin().sum() for y in tree_leaves(layer(*case.inputs(2, 16, 9, 6, dtype=torch.float64)))).backward()
    for name, parameter in layer.named_parameters():
        assert parameter.grad is not None, name
        assert parameter.grad.any() or name.endswith("norm_bias"), name  # ADR's cancels in its softmax


@every_layer
@pytest.mark.parametrize("grad", [True, False])
def test_inputs_are_not_modified(case, grad):
    inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in case.inputs(1, 16, 8, 8)]
    before = copy.deepcopy(inputs)
    with torch.set_grad_enabled(grad):
        case.small()(*inputs)
    assert_close(inputs, before, rtol=0, atol=0)


# 5. Cost


@every_layer
@settings(max_examples=5)
@given(down=st.integers(1, 64), across=st.integers(1, 64), dim=st.integers(4, 64).map(lambda n: 8 * n))
def test_multiply_adds_equal_the_formula(case, down, across, dim):
    height, width = 16 * down, 16 * across  # the formulas are for whole windows
    assert multiply_adds(case, height, width, dim) == case.cost(height, width, dim)


# 6. PyTorch's features


@every_layer
def test_bf16_autocast(case):
    layer, inputs = case.small(), case.inputs(2, 16, 9, 6)
    exact = tree_leaves(layer(*inputs))
    with torch.autocast("cpu", torch.bfloat16):
        rough = tree_leaves(layer(*inputs))
    for y, z in zip(exact, rough, strict=True):
        assert (y - z).norm() < 0.03 * y.norm()
    assert all(each.isfinite().all() for each in gradients(rough, list(layer.parameters())))


@every_layer
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_after_a_change_of_dtype(case, dtype):
    layer = case.small()
    layer(*case.inputs(1, 16, 4, 4))
    outputs = tree_leaves(layer.to(dtype)(*case.inputs(1, 16, 9, 6, dtype=dtype)))
    assert outputs[0].dtype == dtype
    assert all(y.isfinite().all() for y in outputs)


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


@every_layer
def test_compiles_to_one_graph(case):
    check_compiled(case, "aot_eager", [(7, 6)])


@pytest.mark.parametrize("case", [c for c in CASES if str(c) in ("MLAAB-additive", "OCAB", "ACMSA")], ids=str)
def test_compiles_with_inductor(case):
    check_compiled(case, "inductor", [(8, 4)])


@pytest.mark.parametrize("case", [c for c in CASES if str(c) in ("MLAW-softmax", "WindowAttention", "OCA")], ids=str)
def test_compiles_again_with_symbolic_sizes(case):
    check_compiled(case, "eager", [(8, 8), (13, 12)])


@every_layer
def test_activation_checkpointing(case):
    layer, inputs = case.small(), case.inputs(2, 16, 9, 6, requires_grad=True)
    leaves = [*inputs, *layer.parameters()]
    assert_close(gradients(checkpoint(layer, *inputs, use_reentrant=False), leaves), gradients(layer(*inputs), leaves))


@every_layer
def test_nothing_is_cached(case):
    """After a call under inference_mode, it trains, with other weights, at another size, on another device."""
    layer, fresh = case.small(), randomise(case.small(), 0.1)
    with torch.inference_mode():
        layer(*case.inputs(2, 16, 9, 6))
    layer.load_state_dict(fresh.state_dict())
    for size in [(9, 6), (4, 11)]:
        inputs = case.inputs(2, 16, *size)
        assert_close(*(gradients(each(*inputs), list(each.parameters())) for each in (layer, fresh)))
    assert tree_leaves(layer.to("meta")(*case.inputs(2, 16, 4, 11, device="meta")))[0].is_meta


@drop_ins
def test_as_timms_attn_layer(case):
    block = timm.models.resnet.BasicBlock(16, 16, attn_layer=case.layer)
    assert isinstance(block.se, case.layer)
    assert block(torch.randn(2, 16, 7, 7)).shape == (2, 16, 7, 7)


# 7. Documentation


@every_layer
def test_docstring(case):
    assert re.search("Paper:.*Equation:.*Shapes:.*Cost:.*Residual:.*>>> ", case.layer.__doc__, re.DOTALL)
