import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from torch import nn

import attnlayers as al
from attnlayers.extras import EXTRAS

from .helpers import run

ROOT = Path(__file__).parents[1]


def test_the_extras_are_those_of_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra: tuple(declared[extra]) for extra in EXTRAS} == EXTRAS


@pytest.mark.parametrize(
    ("package", "extra", "arguments"),
    [
        ("accelerate", "train", ["train", "finetune", "--data", "in", "--out", "out"]),
        ("onnxscript", "export", ["export", "mlaan-x4", "--format", "onnx", "-o", "out.onnx"]),
        ("matplotlib", "plot", ["explain", "mlaan-x4", "in.png"]),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(package, extra, arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith("attnlayers.training")]:
        monkeypatch.delitem(sys.modules, name)
    result = run(*arguments)
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert result.err.endswith(f'needs {package}; run: pip install "attnlayers[{extra}]"\n')


def test_every_public_name_is_in_the_api_pages():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    names = {*al.__all__, *(f"ops.{name}" for name in al.ops.__all__ if name not in al.__all__)} - {"ops"}
    assert [name for name in names if f"::: attnlayers.{name}\n" not in pages] == []


def test_every_public_name_imports_without_the_extras():
    optional = {package for packages in EXTRAS.values() for package in packages} - {"filelock"}  # which torch needs
    hidden = f"import sys; sys.modules.update(dict.fromkeys({sorted(optional)}))"
    code = f"{hidden}; from attnlayers import *; print(train.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "train\n"


def documented_callables():
    for name in al.__all__:
        item = getattr(al, name)
        if inspect.isfunction(item):
            yield pytest.param(item, ("Returns:", "Raises:"), id=name)
        elif inspect.isclass(item) and issubclass(item, nn.Module):
            if item is not al.LayerNorm2d:  # its arguments are those of nn.LayerNorm
                yield pytest.param(item, ("Raises:",), id=name)
            yield pytest.param(item.forward, ("Returns:", "Raises:"), id=f"{name}.forward")


@pytest.mark.parametrize(("item", "sections"), list(documented_callables()))
def test_the_public_api_explains_its_arguments_its_result_and_its_errors(item, sections):
    text = inspect.getdoc(item)
    arguments = [f"\n    {name}: " for name in inspect.signature(item).parameters if name != "self"]
    assert [part for part in (*arguments, *sections) if part not in text] == []
    assert "As for" not in text
