"""The fused blocks, on every instruction set, against the float64 oracles."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import attnlayers as al
from attnlayers.fused import convolution
from attnlayers.fused.fuse import fused_view
from attnlayers.ops.backends.native import library

from ..helpers import Recorder, assert_near, gradients, randomise
from ..layers.cases import BOTH, BY_NAME
from ..native.libraries import every_instruction_set, load, needs_kernels, running_on
from ..reference import atd, basics

LIMITS = {False: 2e-5, True: 3e-2}  # of the relative error's norm, without and with bfloat16
sides = st.integers(1, 40)
AXIAL = {
    "window_size": [8, 2, 3, 20],
    "head_split": [(1, 1, 2), (0, 0, 1), (2, 0, 0), (1, 3, 0)],
}
MLP = {"mlp_ratio": [2, 0.5, 2.7]}
WINDOW = {"num_heads": [2, 1, 4], "window_size": [16, 3, 4, 7], "shift": BOTH, "mlp_ratio": [2, 0.7]}
ATD = {
    "category_size": [128, 5, 24],
    "kernel_size": [7, 1, 3],
    "reduced_dim": [8, 3],
    "use_adr": BOTH,
    "use_acmsa": BOTH,
}
BLOCKS = {  # the operator that must run, and the values to draw for each setting
    "MLAAB-additive": ("mlaab_forward", AXIAL | MLP),
    "MLAAB-softmax": ("hat_block", AXIAL | MLP),
    "MLAW-softmax": ("hat_block", AXIAL),
    "MLAAB-none": ("mlaab_forward", MLP),
    "MLAW-additive": ("mlaab_forward", AXIAL),
    "EAA": ("mlaab_forward", {"num_heads": [1]}),
    "FEM": ("mlaab_forward", MLP),
    "ShiftConv": ("mlaab_forward", {"out_dim": [None, 7, 70]}),
    "HAB": ("hat_block", WINDOW | {"cab_weight": [0.5], "use_cab": [True, True, False], "use_gate": BOTH}),
    "WindowAttention": ("hat_block", {"num_heads": [2, 1], "window_size": [4, (3, 7)], "shift": BOTH}),
    "OCA": ("hat_block", {"num_heads": [2, 1], "window_size": [4], "overlap_ratio": [0.5, 0.0]}),
    # Its linear maps are fused.
    "SlidingAttention": ("mlaab_forward", {"num_heads": [2], "window_size": [3], "dilation": [1], "qkv_bias": [True]}),
    "TDCA": ("atd_dictionary", {"reduced_dim": [8, 3]}),
    "ADR": ("atd_pool", {}),
    "OCAB": ("hat_block", {"num_heads": [2, 1], "window_size": [16, 4], "overlap_ratio": [0.5, 0.0, 1.5]}),
    "ATDLayer": ("atd_layer", WINDOW | ATD | {"use_tdca": [True, True, False]}),
}


def has_close_categories(layer, x, dictionary):
    """Whether rounding could change a pixel's category, and with it the groups."""
    parameters = dict(layer.named_parameters())
    _, similarity = atd.tdca(basics.part(parameters, "tdca"), basics.layer_norm(parameters, "norm", x), dictionary)
    best, second = similarity.topk(2).values.unbind(-1)
    return (best / second).min() < 1 + 1e-5


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])
@pytest.mark.parametrize("name", BLOCKS)
@every_instruction_set
def test_blocks(instruction_set, name, bf16):
    if not load(instruction_set).instruction_set.has_bf16 and bf16:
        pytest.skip("this instruction set has no bfloat16 products")
    case, (operator, choices) = BY_NAME[name], BLOCKS[name]
    if bf16 and name == "SlidingAttention":
        pytest.skip("under autocast, linear maps are left to PyTorch")
    trains = operator == "mlaab_forward"

    @given(st.data(), st.integers(1, 3), st.sampled_from([24, 4, 20, 68]), sides, sides, st.sampled_from([1, 2, 3, 7]))
    def drawn(data, batch, dim, height, width, threads):
        torch.manual_seed(height * width)
        chosen = {key: data.draw(st.sampled_from(values)) for key, values in choices.items()}
        assume(not bf16 or dim > 4)  # rounding errors average out only over several channels
        # q / |q| has a pole at 0, and narrow heads come near it. There its gradient is mostly rounding error.
        assume("additive" not in name or dim // sum(chosen["head_split"]) >= 4)
        layer = randomise(case.build(dim, **chosen), dim**-0.5).eval()
        inputs = case.inputs(batch, dim, height, width)
        layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
        inputs = [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs]
        exact, wide = copy.deepcopy(layer).double(), [x.double() for x in inputs]
        assume(getattr(layer, "acmsa", None) is None or not has_close_categories(exact, *wide))
        with running_on(instruction_set, threads), torch.set_grad_enabled(trains):
            expected = case.expected(exact, [wide[0].requires_grad_(trains), *wide[1:]], chosen)
            with torch.autocast("cpu", enabled=bf16), Recorder() as recorder:
                actual = fused_view(layer)(inputs[0].requires_grad_(trains), *inputs[1:])
            assert f"attnlayers.{operator}" in recorder.operators
            (out, *others), (exact_out, *exact_others) = tree_leaves(actual), tree_leaves(expected)
            if "Residual: it adds its own" in type(layer).__doc__:  # that would hide an error in the rest
                out, exact_out = out - inputs[0], exact_out - wide[0]
            assert_near([out, *others], [exact_out, *exact_others], LIMITS[bf16])
            if trains:
                found = gradients(actual, [inputs[0], *layer.parameters()])
                assert_near(found, gradients(expected, [wide[0], *exact.parameters()]), 5 * LIMITS[bf16])

    drawn()


@every_instruction_set
def test_products_deeper_than_one_part_and_rows_longer_than_a_strip(instruction_set):
    layer = randomise(al.MLAAB(200, kernel="additive", head_split=(2, 1, 2)), 0.07)
    exact, x = copy.deepcopy(layer).double(), torch.randn(1, 200, 3, 401)
    expected = BY_NAME["MLAAB-additive"].expected(exact, [x.double()], {"window_size": 8, "head_split": (2, 1, 2)})
    wanted = gradients(expected, list(exact.parameters()))
    for bf16 in {False, load(instruction_set).instruction_set.has_bf16}:
        with running_on(instruction_set, threads=2):
            with torch.autocast("cpu", enabled=bf16):
                actual = fused_view(layer)(x)
            assert_near(
                [actual - x, *gradients(actual, list(layer.parameters()))], [expected - x, *wanted], LIMITS[bf16]
            )
        assert ((actual - expected).norm() > 1e-4 * (expected - x).norm()) == bf16  # the products really are rounded


@every_instruction_set
def test_long_strips_and_logits_far_apart(instruction_set):
    layer = randomise(al.MLAAB(16, kernel="additive", window_size=5), 0.25)
    layer.attention.heads.pool.data *= 100
    exact, x = copy.deepcopy(layer).double(), torch.randn(2, 16, 59, 123)
    expected = BY_NAME["MLAAB-additive"].expected(exact, [x.double()], {"window_size": 5, "head_split": (1, 1, 2)})
    with running_on(instruction_set, threads=5):
        actual = fused_view(layer)(x)
        found = [actual - x, *gradients(actual, list(layer.parameters()))]
    assert_near(found, [expected - x, *gradients(expected, list(exact.parameters()))], 5 * LIMITS[False])


@needs_kernels
@torch.no_grad()
def test_adr_takes_similarities_of_any_range():
    layer, (dictionary, similarity, x) = randomise(al.ADR(16), 1), BY_NAME["ADR"].inputs(2, 16, 5, 7)
    for offset in (-50, 50):
        inputs = dictionary, torch.randn_like(similarity) + offset, x
        assert_near(fused_view(layer)(*inputs), layer(*inputs), 1e-4)


@every_instruction_set
def test_the_convolution(instruction_set):
    load(instruction_set)

    @settings(max_examples=20)
    @given(st.integers(1, 2), sides, sides, st.integers(1, 70), st.integers(1, 70), st.integers(1, 3))
    def drawn(batch, height, width, inputs, outputs, threads):
        torch.manual_seed(height * width)
        x, weight, bias = (
            torch.randn(batch, inputs, height, width),
            torch.randn(outputs, inputs, 3, 3),
            torch.randn(outputs),
        )
        with running_on(instruction_set, threads):
            actual = convolution._convolution(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
        assert_near(actual, F.conv2d(x.double(), weight.double(), bias.double(), padding=1), 3e-6)

    drawn()


@every_instruction_set
def test_gelu_and_its_slope_over_the_whole_range(instruction_set):
    block = al.MLAAB(1, kernel="none", mlp_ratio=400).requires_grad_(False)  # its norm gives 0, so only biases count
    values = torch.cat([torch.tensor([-1e30, -50, 0, 50]), torch.linspace(-9, 9, 396)])
    bias = block.fem.expand.mix.bias.copy_(values).requires_grad_()
    weight = block.fem.reduce.mix.weight.fill_(1).requires_grad_()
    with running_on(instruction_set):
        al.fuse(block)(torch.zeros(1, 1, 3, 3))[0, 0, 1, 1].backward()
    exact = values.double().requires_grad_()
    basics.gelu(exact).sum().backward()
    assert_close(weight.grad[0].double(), basics.gelu(exact), rtol=2e-7, atol=1e-6)
    assert_close(bias.grad.double(), exact.grad, rtol=0, atol=1.5e-6)


@every_instruction_set
@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "ADR"])
def test_nan_reaches_the_output_and_spares_other_samples(instruction_set, name):
    case = BY_NAME[name]
    inputs = case.inputs(2, 16, 5, 19)
    inputs[0][0, 3, 2, 2] = torch.nan
    with running_on(instruction_set), torch.no_grad():
        out = tree_leaves(al.fuse(case.small().eval())(*inputs))[0]
    assert out[0, :, 1:4, 1:4].isnan().all(0).any() if name in ("FEM", "ShiftConv") else out[0, :, 2, 2].isnan().all()
    assert out[1].isfinite().all()


@needs_kernels
@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("layer", [lambda: al.MLAAB(16, kernel="additive"), lambda: al.OCA(16, window_size=4)])
def test_sums_are_taken_in_one_order_from_any_python_thread(layer, openmp, monkeypatch):
    layer, x = al.fuse(layer()), torch.randn(4, 16, 40, 70, requires_grad=True)

    def step(_):
        torch.set_num_threads(3)
        out = layer(x)
        return out, *gradients(out, [x, *layer.parameters()])

    with running_on(library.active.name, threads=3), ThreadPoolExecutor(3) as pool:
        if not openmp:
            monkeypatch.setattr(library.active, "_parallel", None, raising=False)
        first, *others = pool.map(step, range(6))
    for other in others:
        assert_close(other, first, rtol=0, atol=0)
