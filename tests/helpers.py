import contextlib
import io
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyvips
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnlayers as al
from attnlayers import cli

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {
    "mlaan": {"dim": 16, "depth": 2, "window_size": 4},
    "hat": {"dim": 16, "depths": [2], "window_size": 4},
    "atd": {"dim": 16, "depths": [2], "window_size": 4, "num_tokens": 8, "reduced_dim": 4},
    "swinir": {"dim": 24, "depths": [2], "window_size": 4},
    "carn": {"dim": 8},
    "lagan": {"dim": 8, "num_slots": 4, "sizes": [(11, 13), (17, 20)]},
}


def small(name, **overrides):
    """A variant at a size that tests can afford."""
    return al.create_model(name, **SMALL[name.split("-")[0]] | overrides).eval()


def randomise(module, deviation=0.3):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=deviation)
    return module


def gradients(outputs, leaves):
    """Of a fixed random projection of the outputs. Leaves that play no part get zeros."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in tree_leaves(outputs))
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


class Recorder(TorchDispatchMode):
    """Notes each operator that runs, and the most elements that any result holds in memory."""

    def __init__(self):
        super().__init__()
        self.operators, self.largest = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.operators.add(str(operator.overloadpacket))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


def operators_of(function, *arguments):
    with Recorder() as recorder:
        function(*arguments)
    return recorder.operators


def assert_near(actual, expected, limit):
    """Each tensor's error has a norm of at most ``limit`` times its own.

    A gradient that is zero in theory holds only rounding errors, so no norm counts as less than a
    twentieth of the largest.
    """
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    least = max(each.norm() for each in expected) / 20
    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() <= limit * max(wanted.norm(), least), f"tensor {index}"


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["attnlayers", *map(str, arguments)]),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            if isinstance(stop.code, str):
                return Result(1, out.getvalue(), f"{err.getvalue()}{stop.code}\n")
            return Result(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def noise(height, width, channels=3, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (height, width, channels), dtype)


def write(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    colour, deep = array.shape[-1] >= 3, array.dtype == np.uint16
    interpretation = ("rgb16" if deep else "srgb") if colour else ("grey16" if deep else "b-w")
    image = pyvips.Image.new_from_array(array, interpretation=interpretation)
    path.write_bytes(image.write_to_buffer(path.suffix.lower(), **options))
    return path


def read(path):
    return np.atleast_3d(pyvips.Image.new_from_buffer(path.read_bytes(), "").numpy())
