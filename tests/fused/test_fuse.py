"""What `fuse` promises: results that are never different from the plain module's."""

import copy
import io
import math
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import attnlayers as al
from attnlayers.fused import buffers, tails
from attnlayers.fused.fuse import fused_view
from attnlayers.ops.backends.native import library

from ..helpers import Recorder, gradients, noise, operators_of, randomise, run, small, write
from ..layers.cases import BY_NAME
from ..native.libraries import needs_kernels, running_on

pytestmark = needs_kernels
KERNELS = {f"attnlayers.{name}" for name in ("mlaab", "hat_block", "atd_layer", "atd_dictionary", "atd_pool")}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
BLOCKS = ["MLAAB-additive", "MLAAB-softmax", "HAB", "OCAB", "ATDLayer"]
LAYERS = ["ShiftConv", "FEM", "EAA", "MLAW-additive", "MLAW-softmax", "OCA", "TDCA", "ADR", "SlidingAttention"]
every_block = pytest.mark.parametrize("case", [BY_NAME[name] for name in BLOCKS + LAYERS], ids=str)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def made(case):
    return randomise(case.small(), 0.2).eval(), case.inputs(2, 16, 9, 6)


@pytest.mark.parametrize("family", ["mlaan", "mlaan-softmax", "hat", "atd", "atd-light", "carn", "carn-m"])
@pytest.mark.parametrize("scale", [1, 3, 4])
def test_a_fused_network_equals_the_plain_one(family, scale, monkeypatch):
    monkeypatch.setattr(tails, "BAND_PIXELS", 1)
    model, image = small(f"{family}-x4", dim=32, scale=scale), torch.rand(2, 3, 37, 6)
    types, fused = [type(module) for module in model.modules()], fused_view(model)
    assert_close(fused(image), model(image), rtol=0, atol=1e-5)
    assert family == "carn-m" or operators_of(fused, image) & {*KERNELS, "attnlayers.convolution"}
    assert isinstance(fused, type(model))
    assert [type(module) for module in model.modules()] == types
    assert [(name, id(x)) for name, x in fused.named_parameters()] == [
        (name, id(x)) for name, x in model.named_parameters()
    ]


@pytest.mark.parametrize("name", ["hat-x4", "carn-x4"])
def test_a_heavy_tail_never_holds_its_whole_map_unless_it_is_watched(name):
    model, image, seen = small(name), torch.rand(1, 3, 256, 128), []
    last = model.tail.image if name == "hat-x4" else model.tail
    fused, whole = fused_view(model), last.in_channels * 1024 * 512
    with Recorder() as recorder:
        fused(image)
    assert recorder.largest < whole / 2
    last.register_forward_hook(lambda module, inputs, out: seen.append(inputs[0].numel()))
    fused(image)
    assert seen == [whole]


def test_other_peoples_modules_stay_as_they_are():
    block = al.MLAAB(32, kernel="additive")
    model, x = (
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), block, nn.BatchNorm2d(32), block),
        torch.randn(2, 32, 5, 7),
    )
    fused = fused_view(model)
    assert (fused[0], fused[2], fused[3]) == (model[0], model[2], fused[1])
    assert fused[1] is not block
    expected = model(x)
    assert_close(fused(x), expected, **CLOSE)
    assert al.fuse(model) is model
    assert [type(part) for part in model] == [type(part) for part in fused]
    assert_close(model(x), expected, **CLOSE)
    with pytest.raises(TypeError, match="not str"):
        al.fuse("mlaan-x4")


@every_block
def test_a_fused_block_follows_the_weights(case):
    layer, inputs = made(case)
    fused = fused_view(layer)
    changes = [
        lambda: randomise(layer, 0.1),
        lambda: layer.load_state_dict(made(case)[0].state_dict(), assign=True),
        lambda: layer.to(memory_format=torch.channels_last),
    ]
    for change in changes:
        fused(*inputs)
        change()
        assert_close(fused(*inputs), layer(*inputs), **CLOSE)
        assert operators_of(fused, *inputs) & KERNELS
    layer.double()
    assert_close(fused(*(x.double() for x in inputs)), layer(*(x.double() for x in inputs)), rtol=0, atol=0)


@every_block
def test_a_hook_on_any_part_is_called_whenever_it_was_added(case):
    layer, inputs = made(case)
    fused = al.fuse(layer)
    for name, part in layer.named_modules():
        calls = []
        with part.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            fused(*inputs)
        assert calls == [1], name


@every_block
def test_any_replaced_part_is_used(case):
    class Doubled(nn.Module):
        def __init__(self, part):
            super().__init__()
            self.part = part

        def forward(self, *inputs):
            return torch.utils._pytree.tree_map(lambda y: 2 * y, self.part(*inputs))

    layer, inputs = made(case)
    fused = al.fuse(copy.deepcopy(layer))
    for name, part in list(layer.named_modules())[1:]:
        own = fused.get_submodule(name)
        layer.set_submodule(name, Doubled(part))
        fused.set_submodule(name, Doubled(own))
        assert_close(fused(*inputs), layer(*inputs), **CLOSE, msg=name)
        layer.set_submodule(name, part)
        fused.set_submodule(name, own)


def test_our_layers_keep_their_kernels_in_any_block():
    block = al.MLAAB(16, kernel="additive", norm_layer=lambda dim: nn.GroupNorm(1, dim))
    model, x = nn.Sequential(block, al.ShiftConv(16), al.EAA(16), al.MLAW(16)), torch.randn(2, 16, 5, 7)
    assert_close(fused_view(model)(x), model(x), **CLOSE)
    ran = operators_of(fused_view(model), x)
    assert {name for name in ran if "attnlayers" in name or "mm" in name} == {
        "attnlayers.mlaab",
        "attnlayers.hat_block",
    }


@pytest.mark.parametrize(
    ("name", "path", "part"),
    [
        ("MLAAB-additive", "attention.proj", lambda: nn.Linear(16, 16, bias=False)),
        ("MLAAB-additive", "attention", lambda: al.MLAW(16, kernel="additive", window_size=2, head_split=(0, 1, 1))),
        ("MLAAB-additive", "attention.heads", lambda: al.MLAW(16, kernel="additive", window_size=2).heads),
        ("MLAAB-additive", "attention.heads", lambda: al.EAA(16, num_heads=4).heads),
        ("MLAAB-additive", "fem", lambda: al.FEM(16, mlp_ratio=3)),
        ("MLAAB-additive", "norm2", lambda: type(al.MLAAB(16).norm2)(16, eps=1.0)),
        ("MLAAB-softmax", "attention", lambda: al.MLAW(16, window_size=2, head_split=(0, 1, 1))),
        ("MLAAB-softmax", "norm2", lambda: type(al.MLAAB(16).norm2)(16, eps=1.0)),
        ("FEM", "act", lambda: nn.GELU("tanh")),
        ("OCA", "qkv", lambda: nn.Linear(16, 48, bias=False)),
        ("HAB", "attention", lambda: al.WindowAttention(16, window_size=2, dilation=2)),
        ("HAB", "attention", lambda: al.WindowAttention(16, window_size=(2, 4), shift=True)),
        ("HAB", "attention", lambda: al.OCA(16, window_size=4)),
        ("HAB", "cab.compress", lambda: nn.Conv2d(16, 5, 3, padding=1, padding_mode="reflect")),
        ("HAB", "cab.compress", lambda: nn.Conv2d(16, 5, 3, padding=2, dilation=2)),
        ("HAB", "feed_forward.mlp.fc1", lambda: nn.Conv2d(16, 32, 1, groups=2)),
        ("HAB", "feed_forward.mlp.act", lambda: nn.GELU("tanh")),
        ("ATDLayer", "acmsa", lambda: al.ACMSA(16, num_heads=4, category_size=7, projected=True)),
        ("ATDLayer", "feed_forward.depthwise", lambda: nn.Conv2d(16, 16, 3, padding=1)),
        ("ATDLayer", "feed_forward.depthwise", lambda: nn.Conv2d(16, 16, (5, 3), padding=(2, 1), groups=16)),
    ],
)
def test_a_part_of_the_stock_class_with_other_settings_is_respected(name, path, part):
    layer, inputs = made(BY_NAME[name])
    layer.set_submodule(path, randomise(part(), 0.3))
    assert_close(fused_view(layer)(*inputs), layer(*inputs), rtol=1e-5, atol=1e-5)


def test_blocks_that_are_alike_share_one_call_until_one_of_them_changes():
    class Calls(Recorder):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += str(operator.overloadpacket) == "attnlayers.mlaab"
            return operator(*args, **(kwargs or {}))

    plain, x, seen = randomise(small("mlaan-x2", depth=3), 0.2).blocks, torch.randn(3, 16, 19, 11), []
    fused, before = al.fuse(copy.deepcopy(plain)), x.clone()
    assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x), plain(x), **CLOSE)
    changes = [
        (1, lambda blocks: blocks[2].norm1.weight.mul_(2)),
        (3, lambda blocks: setattr(blocks[1].norm2, "eps", 1.0)),
        (3, lambda blocks: setattr(blocks[1], "attention", None)),
        (1, lambda blocks: blocks.pop(1)),
        (3, lambda blocks: blocks[1].register_forward_hook(lambda *_: seen.append(1))),
    ]
    for calls, change in changes:
        change(plain), change(fused)
        with Calls() as recorder, running_on(library.active.name, threads=2):
            out = fused(x)
        assert recorder.count == calls
        assert_close(out, plain(x), **CLOSE)
    assert len(seen) == 2
    assert x.equal(before)


def test_drop_path_follows_the_mode():
    layer, x = al.HAB(8, drop_path=0.9), torch.randn(8, 8, 3, 3)
    fused = fused_view(layer)
    assert not fused(x).allclose(fused(x))
    layer.eval()
    assert operators_of(fused, x) & KERNELS


@every_block
def test_gradients_and_their_gradients_equal_the_plain_ones(case):
    layer, inputs = made(case)
    leaves = [inputs[0].requires_grad_(), *layer.parameters()]

    @torch.enable_grad()
    def derivatives(module):
        (slope,) = torch.autograd.grad(tree_leaves(module(*inputs))[0].sin().sum(), inputs[0], create_graph=True)
        return gradients(module(*inputs), leaves), gradients(slope, leaves)

    assert_close(derivatives(fused_view(layer)), derivatives(layer), rtol=1e-3, atol=1e-3)


@every_block
def test_calls_that_the_kernels_cannot_take(case):
    layer, inputs = made(case)
    fused, expected = fused_view(layer), layer(*inputs)
    with al.attention_backend("sdpa"):
        assert not operators_of(fused, *inputs) & KERNELS
    with pytest.raises(ValueError, match=r"\(B, 16, H, W\)"):
        fused(*(x[:, 1:] if x.ndim == 4 else x for x in inputs))
    for graph in (torch.fx.symbolic_trace(fused), torch.export.export(fused, tuple(inputs)).module()):
        assert not [name for name in operators_of(graph, *inputs) if name in KERNELS]
        assert_close(graph(*inputs), expected, **CLOSE)
    assert al.count_cost(fused, *(x.shape for x in inputs)) == al.count_cost(layer, *(x.shape for x in inputs))


@every_block
def test_the_kernels_run_under_vmap_autocast_and_the_compiler(case):
    torch.compiler.reset()
    layer, inputs = made(case)
    fused, expected = fused_view(layer), layer(*inputs)
    mapped = torch.vmap(fused)(*(x[:, None] for x in inputs))
    assert_close([y[:, 0] for y in tree_leaves(mapped)], tree_leaves(expected), **CLOSE)
    with torch.autocast("cpu"):
        halves = [x.bfloat16() for x in inputs]
        assert tree_leaves(fused(*halves))[0].dtype == tree_leaves(layer(*halves))[0].dtype
        assert operators_of(fused, *halves) & KERNELS or case.layer is al.SlidingAttention
    graphs = []
    compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(*inputs), expected, **CLOSE)
    assert any(kernel in graphs[0] for kernel in KERNELS)


@every_block
def test_the_operators_are_registered_correctly_and_count_their_work(case):
    calls = []

    class Calls(Recorder):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args, kwargs or {}))
            return operator(*args, **(kwargs or {}))

    layer, inputs = case.small().requires_grad_(False), case.inputs(2, 16, 8, 12)
    with Calls():
        fused_view(layer)(*inputs)
    ours = [(operator, arguments) for operator, arguments, _ in calls if str(operator.overloadpacket) in KERNELS]
    assert ours
    for operator, arguments in ours:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
    with FlopCounterMode(display=False) as counter:  # its hooks would send a module down the plain path
        for operator, arguments, keywords in calls:
            operator(*arguments, **keywords)
    assert counter.get_total_flops() // 2 == al.count_cost(layer, *(x.shape for x in inputs)).multiply_adds


@torch.enable_grad()
def test_a_fused_model_trains_under_the_compiler_and_with_checkpointing():
    torch.compiler.reset()
    model, image = small("mlaan-x2"), torch.rand(2, 3, 9, 6)
    leaves, fused = list(model.parameters()), fused_view(model)
    expected = gradients(model(image), leaves)
    assert_close(gradients(torch.compile(fused, fullgraph=True, backend="aot_eager")(image), leaves), expected, **CLOSE)
    fused.set_grad_checkpointing()
    assert_close(gradients(fused(image), leaves), expected, **CLOSE)


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "carn-x2"])
def test_a_fused_model_can_be_copied_pickled_and_saved(name, tmp_path):
    fused, image, file = al.fuse(small(name)), torch.rand(1, 3, 5, 7), io.BytesIO()
    torch.save(fused, file)
    al.save_pretrained(fused, tmp_path)
    others = (
        copy.deepcopy(fused),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        al.from_pretrained(tmp_path),
    )
    for other in others:
        assert_close(other(image), fused(image), **CLOSE)


def test_results_are_ordinary_tensors_and_little_memory_is_kept(monkeypatch):
    monkeypatch.setattr(buffers, "WORKSPACE_FLOATS", 2**18)
    monkeypatch.setattr(buffers, "_thread", threading.local())
    layer = al.fuse(al.MLAAB(16, kernel="additive"))
    inputs = [torch.randn(1, 16, side, 64) for side in (64, 8, 90, 1100)]
    results = [layer(x) for x in inputs]
    assert 0 < len(buffers._thread.memory) <= 2**18
    for x, result in zip(inputs, results, strict=True):
        assert result.equal(layer(x))
        assert result.resize_(2, *result.shape).shape == (2, *x.shape)


def test_what_fuse_returns_follows_every_later_change():
    class Host(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 1)

    plain, x = Host(randomise(al.HAB(16, window_size=4)), nn.Conv2d(16, 4, 1)), torch.randn(1, 16, 9, 9)
    host = copy.deepcopy(plain)
    fused = al.fuse(host)
    for change in (Host.eval, lambda m: m.__setitem__(1, nn.Identity()), lambda m: setattr(m[0], "cab_weight", 1.0)):
        before = fused(x)
        change(host), change(plain)
        assert_close(fused(x), plain(x), **CLOSE)
        assert operators_of(fused, x) & KERNELS
        assert not fused(x).equal(before)
    model = small("mlaan-x2")
    fused = al.fuse(model)
    model.set_grad_checkpointing()
    assert fused.blocks.grad_checkpointing


@every_block
def test_a_changed_number_in_any_part_is_respected(case):
    layer, inputs = made(case)
    for part in layer.modules():
        for name, value in list(vars(part).items()):
            if isinstance(value, float):
                setattr(part, name, 2 * value + 0.25)
                assert_close(fused_view(layer)(*inputs), layer(*inputs), **CLOSE, msg=name)
                setattr(part, name, value)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [(0, 0), (5, 6), (7, 8), (12, 13)])
def test_a_value_that_is_not_finite_spreads_as_far_as_in_the_plain_convolution(bad, place):
    block, x = al.ResidualBlock(40), torch.randn(2, 40, 13, 14)
    x[1, 37, *place] = bad
    for name in ("conv1", "conv2"):
        fused, plain = (each.get_submodule(name) for each in (fused_view(block), block))
        assert "attnlayers.convolution" in operators_of(fused, x)
        assert_close(fused(x), plain(x), **CLOSE, equal_nan=True)


def test_our_tools_leave_the_model_unfused():
    model = small("carn-x2", dim=32)
    types = [type(part) for part in model.modules()]
    assert "attnlayers.convolution" in operators_of(al.upscale, model, noise(8, 8))
    assert [type(part) for part in model.modules()] == types


def test_upscale_eval_and_the_trainer_fuse_by_themselves(tmp_path):
    write(tmp_path / "images/a.png", noise(40, 40))
    al.save_pretrained(small("mlaan-x2"), tmp_path / "model")
    assert operators_of(al.upscale, small("hat-x2"), noise(8, 8)) & KERNELS
    assert operators_of(run, "eval", tmp_path / "model", tmp_path / "images", "--device=cpu") & KERNELS
    options = [f"--set=init={tmp_path / 'model'}", "--set=steps=1", "--set=data.patch=8", "--set=compile=true"]
    with torch.enable_grad():
        ran = operators_of(run, "train", "finetune", "--data", tmp_path / "images", "--out", tmp_path / "run", *options)
    assert "attnlayers.mlaab_backward" in ran or torch.cuda.is_available()


def test_upscaling_with_mlaan_loads_neither_timm_nor_the_compiler():
    code = (
        "import sys, torch, attnlayers as al; al.upscale(al.create_model('mlaan-x2', depth=1), torch.rand(3, 8, 8));"
        "print([name for name in ('timm', 'torch._dynamo') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
