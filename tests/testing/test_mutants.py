"""Our own layers, each with one fault. `check_layer` must name the right point and the smallest failing input."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnlayers as al
from attnlayers.testing import POINTS, check_layer

from ..layers.printed_cost import printed_cost
from ..reference import hat, mlaan
from .test_check_layer import all_but


def failure(layer, **options):
    """The point, the reason and the input that the error names."""
    with pytest.raises(AssertionError) as caught:
        check_layer(layer, **{"dims": [8, 16]} | options)
    form = r"\w+ breaks the point '(\w+)': (.*)\nSmallest failing input: (.*)\nTo leave .* pass skip=\['\1'\]\."
    return re.fullmatch(form, str(caught.value), re.DOTALL).groups()


def mutant(forward, base=al.ShiftConv):
    """A layer of ours whose forward pass is ``forward(self, x, y)``, where y is the right result."""

    class Mutant(base):
        def forward(self, x):
            return forward(self, x, super().forward(x))

    return Mutant


def ignoring(layer, name):
    return lambda dim, **settings: layer(dim, **{key: value for key, value in settings.items() if key != name})


def at(*shape, settings="", name="Mutant"):
    return f"{name}({shape[1]}{settings}) on a map of shape {shape}"


# An ignored setting


@pytest.mark.parametrize(("name", "values"), [("mlp_ratio", [2, 1]), ("use_cab", [True, False])])
def test_an_ignored_setting(name, values):
    window = {"num_heads": 2, "window_size": 4, "shift": False}
    layer, settings = partial(ignoring(al.HAB, name), **window), {name: values}
    point, _, smallest = failure(layer, settings=settings, oracle=partial(hat.hab, **window), skip=["growth"])
    assert (point, smallest) == ("oracle", at(1, 8, 1, 1, settings=f", {name}={values[1]}", name="layer"))
    point, reason, _ = failure(layer, settings=settings, skip=all_but("settings"))
    assert (point, reason.split(":")[0]) == ("settings", f"it ignores the setting {name}")


def test_an_ignored_setting_changes_the_cost():
    options = {"settings": {"mlp_ratio": [2, 3]}, "cost": partial(printed_cost, al.FEM)}
    point, _, smallest = failure(ignoring(al.FEM, "mlp_ratio"), **options)
    assert (point, smallest) == ("cost", at(1, 8, 18, 18, settings=", mlp_ratio=3", name="layer"))


# A leak between samples


class HiddenLeak(al.EAA):
    """The leak is behind a gate that starts at zero."""

    def __init__(self, dim):
        super().__init__(dim)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + 1e-6 * self.gate * x.mean(0)


def test_a_small_leak_between_samples():
    point, _, smallest = failure(HiddenLeak)
    assert (point, smallest) == ("independence", at(2, 8, 1, 1, name="HiddenLeak"))


def test_a_leak_in_training_alone():
    point, reason, _ = failure(mutant(lambda self, x, y: y + x.mean(0) if self.training else y))
    assert (point, reason.split(",")[0]) == ("independence", "in training mode")


def test_a_skipped_point_is_left_out():
    check_layer(HiddenLeak, skip=["independence"], dims=[8])


# A quadratic step


def all_pairs(x, keys):
    tokens, keys = (each.flatten(2).mT[:, None] for each in (x, keys))
    return F.scaled_dot_product_attention(tokens, keys, keys)[:, 0].mT.reshape(x.shape)


def pairs_without_a_product(x):
    first = x[:, :1].flatten(2)
    return (first - first.mT).cos().mean(-1).view(len(x), 1, *x.shape[2:])


@pytest.mark.parametrize(
    ("step", "growth", "side", "measure"),
    [
        (lambda x: all_pairs(x, x), "linear", 64, "multiply-adds grow 1.* memory kept for the backward pass"),
        (lambda x: all_pairs(x, x), "axial", 64, "multiply-adds"),
        (lambda x: all_pairs(x, x[..., ::128, ::128]), "linear", 256, "multiply-adds"),
        (lambda x: all_pairs(x, x) * bool(x.isfinite().all()), "linear", 64, "multiply-adds"),
        (pairs_without_a_product, "linear", 64, "pixels, the values .* memory kept for the backward pass"),
    ],
    ids=["attention", "declared axial", "few keys", "real tensors", "elementwise"],
)
def test_a_quadratic_step(step, growth, side, measure):
    layer = mutant(lambda self, x, y: y + step(x))
    point, reason, smallest = failure(layer, growth=growth, skip=all_but("growth"), dims=[8])
    assert (point, smallest) == ("growth", at(1, 8, side, side))
    assert re.search(measure, reason)


def test_a_quadratic_step_under_one_setting():
    class Mutant(al.FEM):
        def forward(self, x):
            y = super().forward(x)
            return y + all_pairs(x, x) if self.expand.mix.out_features < x.shape[1] else y

    point, _, smallest = failure(Mutant, settings={"mlp_ratio": [2, 1, 0.5]})
    assert (point, smallest) == ("growth", at(1, 8, 64, 64, settings=", mlp_ratio=0.5"))


def test_rows_and_columns_are_not_linear():
    assert failure(al.MLAW, skip=all_but("growth"), dims=[8])[0] == "growth"


def test_quadratic_memory_with_linear_work():
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.new_empty(0).resize_(x[0, 0].numel() ** 2))
            return x.clone()

    point, reason, _ = failure(mutant(lambda self, x, y: Keep.apply(y)), skip=all_but("growth"))
    assert point == "growth"
    assert "pixels, the bytes of memory kept for the backward pass grow" in reason


# A wrong formula


@pytest.mark.parametrize(
    ("wrong", "shape", "window_size"),
    [
        (lambda h, w, c, window_size: 1, (1, 8, 16, 16), 4),
        (lambda h, w, c, window_size: 2 * h * w * c * (16 - window_size**2), (1, 8, 16, 16), 8),
        (lambda h, w, c, window_size: h - w, (1, 8, 16, 32), 4),
        (lambda h, w, c, window_size: c - 8, (1, 16, 16, 16), 4),
    ],
    ids=["by one", "at one setting", "unless square", "at one width"],
)
def test_a_wrong_formula(wrong, shape, window_size):
    def cost(*size, **settings):
        return printed_cost(al.WindowAttention, *size, **settings) + wrong(*size, **settings)

    options = {"cost": cost, "settings": {"window_size": [4, 8]}, "skip": all_but("cost")}
    point, _, smallest = failure(al.WindowAttention, **options)
    assert (point, smallest) == ("cost", at(*shape, settings=f", window_size={window_size}", name="WindowAttention"))


def test_a_wrong_result_at_some_sizes():
    layer = mutant(lambda self, x, y: y * (1 + 1e-7) if x.shape[3] > 4 else y)
    point, _, smallest = failure(layer, oracle=mlaan.shift_conv)
    assert (point, smallest) == ("oracle", at(1, 8, 1, 5))


# One fault for each other point


class Unused(al.ShiftConv):
    def __init__(self, dim):
        super().__init__(dim)
        self.spare = nn.Parameter(torch.ones(1))


def cached(self, x, y):
    return y + vars(self).setdefault("cache", self.mix.bias.detach().clone())[:, None, None]


def saves_more_the_second_time(self, x, y):
    self.calls = getattr(self, "calls", 0) + 1
    return y.sin() if self.calls == 1 else (y * y).sin()


FAULTS = [
    ("construction", lambda dim: al.EAA(dim, num_heads=16), (1, 8, 1, 1)),
    ("shape", mutant(lambda self, x, y: y[..., :20]), (1, 8, 1, 21)),
    ("shape", mutant(lambda self, x, y: y / (x.shape[2] - 1)), (1, 8, 1, 1)),
    ("inputs", mutant(lambda self, x, y: y + x.relu_()), (1, 8, 1, 1)),
    ("determinism", mutant(lambda self, x, y: F.dropout(y)), (1, 8, 1, 1)),
    ("determinism", mutant(lambda self, x, y: y + torch.is_grad_enabled()), (1, 8, 1, 1)),
    ("state", mutant(cached), (1, 8, 1, 1)),
    ("layout", mutant(lambda self, x, y: y + x.view(len(x), -1).view_as(x)), (1, 8, 1, 2)),
    ("gradients", Unused, (2, 8, 1, 1)),
    ("gradients", mutant(lambda self, x, y: y + 0 * self.spare, Unused), (2, 16, 9, 6)),
    ("gradients", mutant(lambda self, x, y: y + (y - y).sqrt()), (2, 8, 1, 1)),
    ("gradients", mutant(lambda self, x, y: y.detach()), (2, 8, 1, 1)),
    ("derivatives", mutant(lambda self, x, y: y + x.detach()), (1, 8, 1, 1)),
    ("dtypes", mutant(lambda self, x, y: y + torch.zeros(1)), (1, 8, 1, 1)),
    ("autocast", mutant(lambda self, x, y: (y + 100) - 100), (2, 16, 9, 6)),
]
SLOW_FAULTS = [
    ("checkpointing", mutant(saves_more_the_second_time)),
    ("transforms", mutant(lambda self, x, y: y * bool(x.isfinite().all()))),
    ("compile", mutant(lambda self, x, y: y if x.sum() > 0 else -y)),
    ("export", mutant(lambda self, x, y: y / float(int(x.shape[2])))),
    ("onnx", mutant(lambda self, x, y: y + torch.special.bessel_j0(y))),
]


@pytest.mark.parametrize(("point", "layer", "shape"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_breaks_its_own_point_first(point, layer, shape):
    found, _, smallest = failure(layer)
    assert found == point
    assert smallest.endswith(str(shape))


@pytest.mark.parametrize(("point", "layer"), SLOW_FAULTS, ids=[fault[0] for fault in SLOW_FAULTS])
def test_the_points_on_pytorchs_tools_can_fail(point, layer):
    assert failure(layer, skip=all_but(point), slow=True)[0] == point


def test_every_point_has_a_mutant():
    above = {"independence", "growth", "cost", "oracle", "settings"}
    assert above | {fault[0] for fault in FAULTS + SLOW_FAULTS} == set(POINTS)
