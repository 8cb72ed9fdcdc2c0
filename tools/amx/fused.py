"""MLAAN's blocks as one autograd function, computed by blocks.cpp."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

FLAGS = "-O3 -std=c++17 -march=sapphirerapids -fno-strict-aliasing -fopenmp -shared -fPIC -Wno-ignored-attributes"
SETTINGS = {"dim": 64, "window_size": 8, "kernel": "additive", "head_split": [2, 2, 4], "mlp_ratio": 2}
SIDES = {32, 64}


@cache
def library(side: int) -> ctypes.CDLL:
    """The kernel for patches of this side, which takes a few seconds to build."""
    if not torch.cpu._init_amx():
        raise ValueError("this processor has no AMX")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("blocks.cpp"), Path(folder, "blocks.so")
        subprocess.run(["g++", *FLAGS.split(), f"-DW={side}", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def _call(function: Any, *arguments: Tensor | int) -> None:
    function(*(ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments))


def _rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, vectors: Tensor, *matrices: Tensor) -> Tensor:
        kernel, rows, halves = library(x.shape[-1]), _rows(x), [m.bfloat16() for m in matrices]
        weights, transposed = (torch.stack([m.flatten(1) for m in ms], 1) for ms in (halves, [m.mT for m in halves]))
        saved = torch.empty(len(x), len(vectors), kernel.saved_bytes(), dtype=torch.uint8)
        _call(kernel.forward, len(x), len(vectors), rows, saved, weights, vectors)
        ctx.save_for_backward(saved, weights, transposed, vectors)
        ctx.shapes = [m.shape for m in matrices]
        return rows.transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        saved, weights, transposed, vectors = ctx.saved_tensors
        rows, threads = _rows(grads[0]), torch.get_num_threads()
        dw, dp = torch.zeros(threads, *weights.shape), torch.zeros(threads, *vectors.shape)
        backward = library(rows.shape[-1]).backward
        _call(backward, len(rows), len(vectors), rows, saved, weights, transposed, vectors, threads, dw, dp)
        matrices = (m.reshape(shape) for m, shape in zip(dw.sum(0).unbind(1), ctx.shapes, strict=True))
        return rows.transpose(1, 2), dp.sum(0), *matrices


def _fold(blocks: nn.ModuleList) -> tuple[Tensor, ...]:
    """The blocks' vectors and their four matrices, stacked, in the order of the kernel's structures."""
    named = [dict(block.named_parameters()) for block in blocks]
    p = {name.removeprefix("attention."): torch.stack([each[name] for each in named]) for name in named[0]}
    qk, qk_bias = (torch.cat([p[f"heads.query.{kind}"], p[f"heads.key.{kind}"]], 1) for kind in ("weight", "bias"))
    proj = p["proj.weight"]
    through = torch.einsum("bcho,bhoi->bchi", proj.unflatten(2, (8, 8)), p["heads.transform"]).flatten(2)
    vectors = [
        *(p[name] for name in ("norm1.weight", "norm1.bias", "fem.expand.mix.bias", "fem.reduce.mix.bias")),
        qk_bias + (qk * p["norm2.bias"][:, None]).sum(2),
        p["heads.pool"].flatten(1) * 8**-0.5,
        p["proj.bias"] + (proj * p["heads.transform_bias"].flatten(1)[:, None]).sum(2),
    ]
    fem = p["fem.expand.mix.weight"], p["fem.reduce.mix.weight"]
    return torch.cat(vectors, 1), *fem, qk * p["norm2.weight"][:, None], torch.cat([proj, through], 2)


def run_blocks(blocks: nn.ModuleList, x: Tensor) -> Tensor:
    """``blocks(x)`` for blocks with `SETTINGS`. Products are in bfloat16, and the rest in float32 or float16."""
    if x.shape[1:] not in [(64, side, side) for side in SIDES] or not x.is_cpu or x.dtype != torch.float32:
        raise ValueError(f"the AMX kernel cannot take {x.dtype} {tuple(x.shape)} on {x.device}")
    with torch.autocast("cpu", enabled=False):
        return _Blocks.apply(x, *_fold(blocks))
