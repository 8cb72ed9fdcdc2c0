"""Softmax attention with its projections, and the rest of a block around it, for inference.

csrc/hat_block.cpp describes the kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..layers.window import OCA, WindowAttention
from ..ops import to_map, to_tokens
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, geometry, maps, sizes
from ..ops.backends.native.operators import register
from ..ops.backends.native.softmax import pairs
from . import buffers
from .convolution import convolve
from .stock import Fused, Number, Part, Weights, in_autocast_dtype, linear, named_weights, wants_bf16

QKV, PROJECTION = linear("channels", "qkv"), linear("channels", "channels")
WINDOWS = Part(WindowAttention, OCA, qkv=QKV, proj=PROJECTION, bias_table=("rows", "heads"))
_NOT_OVERLAPPING = -1  # in place of a reach
_NUMBERS_IN_RUN = 6


class Settings(NamedTuple):
    """What the kernel needs to know of a block, beyond its heads. An attention layer alone has only channels."""

    channels: int
    norm_eps: float = 0.0
    hidden: int = 0  # the width inside the MLP, or 0 if there is none
    mlp_norm_eps: float = 0.0
    compressed: int = 0  # the width inside the CAB, or 0 if there is none
    squeezed: int = 0  # the width inside its gate, or 0 if there is none
    cab_weight: float = 0.0


class FusedWindowAttention(Fused, WindowAttention):
    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        out = _alone(self, x) if context is None and mask is None else None
        return WindowAttention.forward(self, x, context, mask) if out is None else out


class FusedOCA(Fused, OCA):
    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        out = _alone(self, x) if context is None and mask is None else None
        return OCA.forward(self, x, context, mask) if out is None else out


def _alone(layer: Any, x: Tensor) -> Tensor | None:
    weights = layer.weights_for(x, WINDOWS, prefix="attention.", channels=layer.in_dim, qkv=3 * layer.in_dim)
    out = None if weights is None else attend(x, weights, [(layer.num_heads, layer.windows)], Settings(layer.in_dim))
    return None if out is None else in_autocast_dtype(out)


def attend(x: Tensor, weights: Weights, groups: Sequence[tuple[int, Any]], settings: Settings) -> Tensor | None:
    """The float32 output for these runs of heads and their windows, or None if the kernel cannot take them."""
    runs: list[int] = []
    for count, windows in groups:
        if isinstance(windows, ops.Overlapping):
            runs += [count, windows.size, windows.size, 0, 0, windows.reach]
        elif isinstance(windows, ops.Tiles) and windows.dilation == 1 and windows != ops.WHOLE:
            runs += [count, windows.height or 0, windows.width or 0, windows.top, windows.left, _NOT_OVERLAPPING]
        else:
            return None
    heads, table = sum(runs[::_NUMBERS_IN_RUN]), weights.tensors.get("attention.bias_table")
    if settings.channels % heads or (table is not None and table.shape != (ops.table_rows(groups[0][1]), heads)):
        return None
    return to_map(_block(to_tokens(x), *weights.as_operands(), runs, list(settings), wants_bf16()))


def _groups(runs: Sequence[int]) -> list[tuple[int, ops.Tiles | ops.Overlapping]]:
    """The runs of heads that `attend` has turned into numbers."""
    groups: list[tuple[int, ops.Tiles | ops.Overlapping]] = []
    for first in range(0, len(runs), _NUMBERS_IN_RUN):
        count, height, width, top, left, reach = runs[first : first + _NUMBERS_IN_RUN]
        is_tiles = reach == _NOT_OVERLAPPING
        groups.append(
            (count, ops.Tiles(height or None, width or None, top, left) if is_tiles else ops.Overlapping(height, reach))
        )
    return groups


def _run(
    x: Tensor, weights: Sequence[Tensor], names: str, runs: Sequence[int], numbers: Sequence[Number], bf16: bool
) -> Tensor:
    settings, x = Settings._make(numbers), as_maps(x)
    head_width, first_channel = settings.channels // sum(runs[::_NUMBERS_IN_RUN]), 0
    arguments = {
        **sizes(x),
        **settings._asdict(),
        **named_weights(weights, names),
        **maps("x", x, (*x.shape[:3], settings.channels)),
        "norm.eps": settings.norm_eps,
        "feed_forward.norm.eps": settings.mlp_norm_eps,
        "head_width": head_width,
    }
    if settings.compressed:
        norm = {name: arguments[name] for name in ("norm.weight", "norm.bias", "norm.eps")}
        convolved, gate = _cab(x, dict(zip(names.split(), weights, strict=True)), norm, settings)
        arguments |= maps("convolved", convolved, x.shape) | dense("gate", gate, (len(x), settings.channels))
        out = convolved  # the kernel reads each of its pixels just before it writes that pixel's result
    else:
        out = buffers.empty(x.shape)
    arguments |= maps("out", out, x.shape)
    for count, windows in _groups(runs):
        library.run(
            "hat_block", arguments | geometry(windows, x) | {"heads": count, "first_channel": first_channel}, bf16
        )
        first_channel += count * head_width
    return out


def _cab(x: Tensor, weights: dict[str, Tensor], norm: Named, settings: Settings) -> tuple[Tensor, Tensor]:
    """The result of the CAB's convolutions, and the factor on it for each sample and channel."""

    def of(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"cab.{name}.weight"], weights[f"cab.{name}.bias"]

    compressed = convolve(x, *of("compress"), buffers.empty((*x.shape[:3], settings.compressed)), norm, gelu=True)
    convolved = convolve(compressed, *of("expand"), buffers.empty(x.shape))
    if not settings.squeezed:
        return convolved, x.new_full((len(x), settings.channels), settings.cab_weight)
    means = convolved.sum(1).sum(1)[..., None, None] / (x.shape[1] * x.shape[2])
    gate = F.conv2d(F.conv2d(means, *of("gate.fc1")).relu(), *of("gate.fc2")).sigmoid()
    return convolved, (settings.cab_weight * gate).flatten(1).contiguous()


def _multiply_adds(
    x: Tensor, weights: Any, names: str, runs: Sequence[int], numbers: Sequence[Number], bf16: bool
) -> int:
    settings, (batch, height, width, channels) = Settings._make(numbers), x.shape
    head_width = channels // sum(runs[::_NUMBERS_IN_RUN])
    for_each_pixel = channels * (4 * channels + 2 * settings.hidden + 18 * settings.compressed)
    in_windows = sum(2 * count * head_width * pairs(windows, height, width) for count, windows in _groups(runs))
    return batch * (height * width * for_each_pixel + in_windows + 2 * channels * settings.squeezed)


_block = register("hat_block", _run, fake=lambda x, *others: x.new_empty(x.shape), multiply_adds=_multiply_adds)
