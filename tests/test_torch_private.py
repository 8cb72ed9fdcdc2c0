"""PyTorch's private names stay in one file, and the library works without them."""

import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al
from attnlayers import torch_private

from .helpers import operators_of, small

PRIVATE = re.compile(
    r"\b(torch|nn|F|fx|forward_ad)(\.\w+)*\._[a-zA-Z]|_orig_mod[\"']|\._(modules|parameters|buffers)\b"
)
ALLOWED = ("torch_private.py", "legacy_files.py")  # the second recognises names in files, and imports none of them


def test_no_other_file_uses_a_private_name():
    files = (path for path in Path(al.__file__).parent.rglob("*.py") if path.name not in ALLOWED)
    assert [path.name for path in files if PRIVATE.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(("name", "missing"), [("_are_transforms_active", None), ("_global_hooks", [None])])
@torch.no_grad()
def test_without_a_private_name_a_fused_model_takes_the_plain_path(name, missing, monkeypatch):
    model, image = al.fuse(small("mlaan-x2")), torch.rand(1, 3, 9, 9)
    expected = model(image)
    monkeypatch.setattr(torch_private, name, missing)
    monkeypatch.setattr(torch_private, "_active_transforms", None)
    assert "attnlayers.mlaab" not in operators_of(model, image)
    assert_close(model(image), expected)


def test_tensors_are_updated_one_by_one_without_the_functions_for_many(monkeypatch):
    monkeypatch.setattr(torch, "foreach", None, raising=False)
    monkeypatch.delattr(torch, "_foreach_add_")
    tensors = [torch.ones(2), torch.zeros(1)]
    torch_private.for_each("add_", tensors, [torch.ones(2), torch.ones(1)], alpha=2)
    assert [each.tolist() for each in tensors] == [[3, 3], [2]]


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2"])
def test_a_block_compiles_to_one_graph_and_exports_without_our_operators(name):
    torch.compiler.reset()
    block, x = al.fuse(small(name)).repeated_blocks()[0], torch.randn(1, 16, 9, 9)
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    for strict in (False, True):
        program = torch.export.export(block, (x,), strict=strict)
        assert not [node for node in program.graph.nodes if "attnlayers" in str(node.target)]
        assert_close(program.module()(x), block(x))
