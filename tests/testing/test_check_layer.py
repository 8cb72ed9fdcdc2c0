"""`check_layer` as a stranger meets it: correct layers pass, and mistakes in the call are named."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch import nn

from attnlayers.testing import POINTS, check_layer

from . import strangers


def all_but(point):
    return set(POINTS) - {point}


def conv_oracle(parameters, x):
    return F.conv2d(x, parameters["weight"], parameters["bias"], padding=1)


def window_cost(h, w, c, window_size=5):
    return 3 * h * w * c**2 + 2 * h * w * c * window_size**2


CORRECT = {
    "conv": (strangers.conv, {"cost": lambda h, w, c: 9 * h * w * c**2, "oracle": conv_oracle, "slow": True}),
    "no parameters": (nn.Identity, {}),
    "lazy": (partial(nn.LazyConv2d, kernel_size=1), {}),
    "batch norm and dropout": (strangers.depthwise, {"settings": {"drop": [0.1, 0.5]}}),
    "gated": (strangers.Gated, {}),
    "six heads": (strangers.Global, {"growth": "quadratic", "cost": lambda h, w, c: h * w * c * (3 * c + 2 * h * w)}),
    "whole windows": (strangers.WholeWindows, {"multiple_of": 7}),
    "ops.attention": (strangers.Windows, {"settings": {"window_size": [4, 7]}, "cost": window_cost}),
    "a hidden window": (lambda dim: strangers.Windows(dim), {"cost": window_cost, "skip": all_but("cost")}),
    "reads values": (strangers.ReadsValues, {"cost": lambda h, w, c: h * w * c**2}),
    "looping": (strangers.Looping, {"skip": all_but("growth"), "dims": [8]}),
    "dense bias": (strangers.DenseBias, {"growth": "quadratic", "skip": all_but("growth"), "dims": [6]}),
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("layer", "options"), CORRECT.values(), ids=CORRECT)
def test_an_ordinary_correct_layer_passes(layer, options):
    check_layer(layer, **options)


def test_an_exported_graph_that_refuses_some_sizes_gives_a_warning():
    with pytest.warns(UserWarning, match="keeps the contract, but .* refuses 3x2 pixels"):
        check_layer(strangers.Padded, skip=all_but("export"), slow=True)


@pytest.mark.parametrize(
    ("layer", "options", "advice"),
    [
        (strangers.Global, {"skip": all_but("growth")}, "pass growth='axial' .* or 'quadratic'"),
        (strangers.WholeWindows, {}, "pass multiple_of=n"),
        (partial(strangers.Global, heads=5), {}, r"pass them as dims=\["),
        (nn.Conv2d, {}, "pass them as settings="),
        (strangers.conv, {"cost": lambda h, w: 0}, r"cost\(height, width, dim, \*\*settings\) raises TypeError"),
        (strangers.conv, {"oracle": lambda layer, x: layer(x)}, r"oracle\(parameters, x, .* weight \(16, 16, 3, 3\)"),
    ],
)
def test_the_message_says_what_to_pass(layer, options, advice):
    with pytest.raises(AssertionError, match=advice):
        check_layer(layer, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["independance"]}, "unknown point 'independance'; did you mean 'independence'"),
        ({"growth": "cubic"}, "choose from linear, axial, quadratic"),
        ({"settings": {"window_size": 8}}, r"settings\['window_size'\] must be a list"),
        ({"settings": {"kernel": "softmax"}}, "must be a list"),
        ({"settings": {"window_size": []}}, "one or more values"),
        ({"dims": [0]}, "each of dims must be an integer"),
        ({"multiple_of": 0}, "multiple_of must be an integer"),
        ({"cost": 5}, "cost must be a function"),
        ({"layer": nn.Identity()}, "not an instance"),
    ],
)
def test_a_bad_argument_is_a_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        check_layer(**{"layer": strangers.conv} | options)


def test_the_manual_lists_the_points_in_their_order():
    page = (Path(__file__).parents[2] / "docs/layers/contract.md").read_text("utf-8")
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", page.split("### Complexity")[0], re.MULTILINE))
    assert tuple(re.findall(r"\w+", first_column)) == POINTS


SCRIPT = """
import random, sys
sys.modules["pytest"] = None
import numpy, torch
from attnlayers.testing import check_layer

def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

before = states()
with torch.inference_mode():
    check_layer(lambda dim: torch.nn.Conv2d(dim, dim, 1))
try:
    check_layer(lambda dim: torch.nn.Conv2d(dim, dim, 3))
except AssertionError:
    print(states() == before)
"""


def test_a_plain_script_needs_no_pytest_and_keeps_its_folder_and_its_random_state(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HYPOTHESIS")}
    output = subprocess.check_output([sys.executable, "-O", "script.py"], cwd=tmp_path, env=environment, text=True)
    assert output == "True\n"
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_without_hypothesis_the_import_gives_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "attnlayers.testing")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "attnlayers\[testing\]"'):
        __import__("attnlayers.testing")
