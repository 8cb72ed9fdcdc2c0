"""The Triton backend without a GPU: interpreted for its results, and compiled for real GPUs."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from packaging.version import Version

import attnlayers as al
from attnlayers import ops

from ..helpers import Recorder
from .parity import check_backend, every_neighbourhood
from .patterns import check_pattern

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(
        Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
        reason="before version 3.7, Triton's interpreter fails on NumPy 2.4 and later",
    ),
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the kernels themselves"),
    pytest.mark.filterwarnings("ignore:.*autocast"),
]


@every_neighbourhood
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)  # the interpreter's bf16 dot is wrong
def test_outputs_and_gradients_equal_the_oracles(name, dim, settings, size, dtype):
    check_backend("triton", "cpu", dtype, name, dim, settings, size)


@pytest.mark.parametrize("window", [ops.Tiles(2, 5, 1, 3), ops.Overlapping(4, 1)], ids=str)
def test_rectangles_and_queries_without_a_key(window):
    table = torch.randn(ops.table_rows(window), 2)
    table[::2, 0] = table[:, 1] = -torch.inf
    check_pattern("triton", torch.float32, window, torch.randn(3, 1, 3, 6, 2, 4), table, None)


def test_under_torch_compile():
    torch.compiler.reset()
    settings = {"num_heads": 1, "window_size": 4, "shift": True}
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager")
    check_backend("triton", "cpu", torch.float32, "WindowAttention", 8, settings, (4, 5), wrap)


def test_the_choice_holds_inside_the_block_alone():
    def runs_triton():
        with Recorder() as recorder:
            al.OCA(8, num_heads=1, window_size=4)(torch.randn(1, 8, 2, 2))
        return "attnlayers.triton_attention" in recorder.operators

    with al.attention_backend("triton"):
        with al.attention_backend("sdpa"):
            assert not runs_triton()
        assert runs_triton()
    assert not runs_triton()


def test_it_says_why_it_cannot_run(monkeypatch):
    with al.attention_backend("triton"):
        with pytest.raises(RuntimeError, match="float64"):
            al.OCA(8).double()(torch.randn(1, 8, 2, 2).double())
        with pytest.raises(RuntimeError, match="at most 128 wide"):
            al.OCA(256, num_heads=1)(torch.randn(1, 256, 2, 2))
        with pytest.raises(RuntimeError, match="and no other neighbourhood"):
            al.SlidingAttention(8)(torch.randn(1, 8, 2, 2))
        with pytest.raises(RuntimeError, match="does not take a mask"):
            al.WindowAttention(8)(torch.randn(1, 8, 2, 2), mask=torch.ones(1, 2, 2).bool())
        with pytest.raises(RuntimeError, match="of one shape"):
            al.SelfAttention(8)(torch.randn(1, 8, 2, 2), torch.randn(1, 8, 3, 2))
        monkeypatch.setattr("attnlayers.ops.backends.triton.operator._INTERPRETED", False)
        with pytest.raises(RuntimeError, match="CUDA device"):
            al.OCA(8)(torch.randn(1, 8, 2, 2))
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="not installed"), al.attention_backend("triton"):
        pass


@pytest.mark.slow
def test_every_kernel_compiles_for_sm80_and_sm90_at_the_real_shapes():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_kernels"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert {row[0] for row in rows} == {"forward", "backward_maps", "backward_table"}
    assert {row[1] for row in rows} == {"80", "90"}
    assert all(int(shared) <= 99 * 1024 for _, _, shared, _ in rows)  # the least of any GPU from sm_80 on
    assert {narrow_loads for *_, narrow_loads in rows} == {"0"}
