"""The channel shift on its native kernel. Its gradient is the shift in the other direction."""

from typing import Any

import torch
from torch import Tensor

from . import library
from .arguments import dense, sizes
from .operators import obstacle, register


def shift_obstacle(x: Tensor) -> str | None:
    return obstacle([x], (torch.float32, torch.bfloat16, torch.float16, torch.float64))


def shift_channels(x: Tensor) -> Tensor:
    """Compute `ops.shift_channels` with the native kernel."""
    return _shift(x, 1)


def _run(x: Tensor, direction: int) -> Tensor:
    out, channels = x.new_empty(x.shape), x.shape[3]
    arguments = sizes(x) | dense("x", x.contiguous(), x.shape, x.dtype) | dense("out", out, x.shape, x.dtype)
    arguments |= {"token_bytes": channels * x.itemsize, "group_bytes": channels // 5 * x.itemsize}
    library.run("shift_channels", arguments | {"direction": direction}, bf16=False)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.direction = inputs[1]


_shift = register("shift", _run, fake=lambda x, _: x.new_empty(x.shape), multiply_adds=lambda *_: 0, autocast=None)
torch.library.register_autograd(
    _shift, lambda ctx, gradient: (_shift(gradient, -ctx.direction), None), setup_context=_save
)
