"""What our layers promise beyond `check_layer`: they are plain modules, which the older tracers can record too."""

import copy
import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import attnlayers as al

from ..helpers import gradients, randomise, small
from .cases import CASES

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
every_layer = pytest.mark.parametrize("case", CASES, ids=str)
TRACED = (9, 6)
OTHER_SIZES = [(8, 12), (3, 2), (21, 34), (1, 1)]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def made(case):
    unshared = {"shared": False} if "shared" in case.drawn else {}  # a shared unit is called once for each step
    return randomise(case.small(**unshared), 0.1).eval(), tuple(case.inputs(2, 16, *TRACED))


def parts(layer):
    """Every descendant but the lists, which are never called."""
    return [(name, part) for name, part in layer.named_modules() if name and not name.endswith(("units", "fusions"))]


def check_other_sizes(case, layer, graph):
    for size in OTHER_SIZES:
        inputs = case.inputs(2, 16, *size)
        assert_close(tree_leaves(graph(*inputs)), tree_leaves(layer(*inputs)), **CLOSE)


def in_onnxruntime(graph):
    session = onnxruntime.InferenceSession(graph)

    def run(*inputs):
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    return run


# Hooks and children


@every_layer
def test_a_hook_on_any_child_is_called_once_and_what_it_keeps_never_changes(case):
    layer, inputs = made(case)[0], case.inputs(1, 16, 270, 20)
    calls = {name: [] for name, _ in parts(layer)}
    for name, part in parts(layer):
        part.register_forward_hook(
            lambda _, given, out, name=name: calls[name].append(((given, out), copy.deepcopy((given, out))))
        )
    with torch.no_grad():
        layer(*inputs)
    for name, ((kept, copied),) in calls.items():
        assert_close(kept, copied, rtol=0, atol=0, msg=name)
        maps = [x for x in tree_leaves(kept) if x is not None and x.ndim == 4 and ".gate." not in f".{name}"]
        assert all((270, 20) in (x.shape[1:3], x.shape[2:]) for x in maps), name


class Scaled(nn.Module):
    """It has none of the attributes of the part that it stands in for."""

    def __init__(self, part):
        super().__init__()
        self.hidden = [part]

    def forward(self, *inputs):
        return tree_map(lambda y: 1.5 * y, self.hidden[0](*inputs))


@every_layer
@torch.no_grad()
def test_any_child_can_be_replaced(case):
    layer, inputs = made(case)
    before = tree_leaves(layer(*inputs))
    for name, part in parts(layer):
        with part.register_forward_hook(lambda _, given, out: tree_map(lambda y: 1.5 * y, out)):
            expected = layer(*inputs)
        layer.set_submodule(name, Scaled(part))
        assert_close(layer(*inputs), expected, rtol=0, atol=0, msg=name)
        assert not all(map(torch.equal, tree_leaves(expected), before)), name
        layer.set_submodule(name, part)


@every_layer
def test_the_grad_mode_changes_no_bit_of_the_results(case):
    layer, inputs = made(case)
    expected = layer(*inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(layer(*inputs), expected, rtol=0, atol=0)


@every_layer
def test_linear_maps_are_stock_modules(case):
    kinds = {type(part) for part in case.small().modules() if isinstance(part, nn.Linear | nn.Conv2d)}
    assert kinds <= {nn.Linear, nn.Conv2d}


@every_layer
def test_reset_parameters_gives_a_layer_built_on_meta_its_usual_start(case):
    fresh, layer = case.small(64), randomise(case.small(64, device="meta").to_empty(device="cpu"), 1e3)
    layer.apply(lambda part: part.reset_parameters() if hasattr(part, "reset_parameters") else None)
    for (name, found), usual in zip(layer.named_parameters(), fresh.parameters(), strict=True):
        tolerance = 0.2 if usual.numel() >= 200 else 2 if usual.std(correction=0) else 0
        assert_close(found.square().mean().sqrt(), usual.square().mean().sqrt(), rtol=tolerance, atol=0, msg=name)


# Tracers


@every_layer
@needs_jit
def test_a_saved_jit_trace_is_right_at_every_size(case):
    (layer, inputs), file = made(case), io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, inputs, check_trace=False), file)
    with torch.jit.optimized_execution(False):
        check_other_sizes(case, layer, torch.jit.load(io.BytesIO(file.getvalue())))


@every_layer
def test_fx(case):
    layer, inputs = made(case)
    graph = torch.fx.symbolic_trace(layer)
    check_other_sizes(case, layer, graph)
    assert_close(*(gradients(each(*inputs), list(layer.parameters())) for each in (graph, layer)), **CLOSE)


@every_layer
def test_the_torchscript_onnx_exporter_is_right_at_every_size(case):
    (layer, inputs), file = made(case), io.BytesIO()
    axes = {"x": {2: "height", 3: "width"}, "dictionary": {}, "similarity": {1: "pixels"}}
    names = list(case.arguments)
    torch.onnx.export(layer, inputs, file, dynamo=False, input_names=names, dynamic_axes={n: axes[n] for n in names})
    check_other_sizes(case, layer, in_onnxruntime(file.getvalue()))


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-light-x2", "carn-m-x2"])
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=needs_jit), "fx", "onnx"])
@torch.no_grad()
def test_whole_networks_trace_fused_or_not(name, tracer):
    model, example, file = randomise(small(name), 0.1), torch.rand(1, 3, *TRACED), io.BytesIO()
    holder = nn.Sequential(al.fuse(model))
    if tracer == "onnx":
        axes = {"image": {0: "batch", 2: "height", 3: "width"}}
        torch.onnx.export(holder.eval(), (example,), file, dynamo=False, input_names=["image"], dynamic_axes=axes)
        graph = in_onnxruntime(file.getvalue())
    else:
        graph = (
            torch.fx.symbolic_trace(holder) if tracer == "fx" else torch.jit.trace(holder, example, check_trace=False)
        )
    for size in OTHER_SIZES:
        image = torch.rand(2, 3, *size)
        with torch.jit.optimized_execution(False):
            assert_close(tree_leaves(graph(image))[0], model(image), **CLOSE)
