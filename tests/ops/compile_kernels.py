"""Compile, for GPUs that need not be here, each kernel that real layers launch.

It prints each kernel's shared memory, and how many of its loads fetch a single half-precision number.

It is a program of its own because Triton cannot both interpret and compile in one process. A stand-in for
the driver names the target, so that arguments are specialised exactly as in a real launch.
"""

from functools import partial, partialmethod
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnlayers as al
from attnlayers.ops.backends.triton import operator

LAYERS = [
    (partial(al.WindowAttention, shift=True), 180, torch.bfloat16),  # HAT
    (al.OCA, 144, torch.bfloat16),  # HAT-S
    (al.OCA, 180, torch.float32),
    (al.WindowAttention, 210, torch.bfloat16),  # ATD
    (al.ACMSA, 48, torch.float16),  # ATD-light
    (partial(al.MLAW, head_split=(4, 4, 0)), 64, torch.bfloat16),
]


def compile_for(launch, architecture, kernel, programs, *arguments, splits=1):
    compiled = kernel.warmup(*arguments, *launch.arguments, **launch.constants, grid=(programs,))
    assert compiled.asm["cubin"]
    print(kernel.__name__, architecture, compiled.metadata.shared, compiled.asm["ptx"].count("ld.global.b16"))


def main():
    for architecture in (80, 90):
        driver = SimpleNamespace(
            get_current_device=partial(int, architecture),
            get_current_stream=lambda device: 0,
            get_current_target=partial(GPUTarget, "cuda", architecture, 32),
        )
        triton.runtime.driver.set_active(driver)
        with (
            mock.patch.object(operator, "obstacle", return_value=None),
            mock.patch.object(operator._Launch, "__call__", partialmethod(compile_for, architecture)),
            al.attention_backend("triton"),
        ):
            for layer, dim, dtype in LAYERS:
                inputs = [torch.randn(1, dim, 32, 32, dtype=dtype)] + [torch.rand(1, 1024, 8)] * (layer is al.ACMSA)
                layer(dim, dtype=dtype)(*inputs).sum().backward()


if __name__ == "__main__":
    main()
