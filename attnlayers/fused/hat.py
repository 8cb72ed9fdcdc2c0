"""The fused `HAB` and `OCAB`, for inference. csrc/hat_block.cpp describes the kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from timm.layers import Sigmoid, SqueezeExcite
from torch import Tensor, nn

from .. import ops
from ..layers.cab import CAB
from ..layers.drop_path import DropPath
from ..layers.feed_forward import MLP, FeedForward
from ..layers.hat import HAB, OCAB
from ..layers.norms import LayerNorm2d
from ..layers.window import OCA, WindowAttention
from ..ops import to_map, to_tokens
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, geometry, maps, sizes
from ..ops.backends.native.operators import register
from ..ops.backends.native.softmax import pairs
from . import buffers
from .convolution import FusedConv2d, convolve
from .stock import Fused, Number, Shapes, linear_shapes, named_weights, norm_shapes, wants_bf16

_PARTS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("norm", "feed_forward.norm"), (LayerNorm2d,)),
    **dict.fromkeys(("attention.qkv", "attention.proj"), (nn.Linear,)),
    **dict.fromkeys(("feed_forward.mlp.fc1", "feed_forward.mlp.fc2"), (nn.Conv2d,)),
    "attention": (WindowAttention, OCA),
    "feed_forward": (FeedForward,),
    "feed_forward.mlp": (MLP,),
    "feed_forward.mlp.act": (nn.GELU,),
}
_HAB_PARTS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("drop_path", "feed_forward_drop_path"), (DropPath,)),
    **dict.fromkeys(("cab.compress", "cab.expand"), (nn.Conv2d, FusedConv2d)),
    **dict.fromkeys(("cab.gate.fc1", "cab.gate.fc2"), (nn.Conv2d,)),
    "cab": (CAB,),
    "cab.act": (nn.GELU,),
    "cab.gate": (SqueezeExcite, nn.Identity),
    "cab.gate.bn": (nn.Identity,),
    "cab.gate.act": (nn.ReLU,),
    "cab.gate.gate": (Sigmoid, nn.Sigmoid),
}


class Settings(NamedTuple):
    """All that the kernel needs to know of a block."""

    channels: int
    hidden: int
    heads: int
    norm_eps: float
    mlp_norm_eps: float
    overlapping: bool
    window: int
    offset: int  # the reach of overlapping windows, or else the shift
    compressed: int  # the width inside the CAB, or 0 if there is none
    squeezed: int  # the width inside its gate, or 0 if there is none
    cab_weight: float

    @property
    def windows(self) -> ops.Tiles | ops.Overlapping:
        return (ops.Overlapping if self.overlapping else ops.windows)(self.window, self.offset)

    def shapes(self) -> Shapes:
        channels = self.channels
        shapes = norm_shapes("norm", channels) | norm_shapes("feed_forward.norm", channels)
        shapes |= linear_shapes("attention.qkv", channels, 3 * channels)
        shapes |= linear_shapes("attention.proj", channels, channels)
        shapes |= linear_shapes("feed_forward.mlp.fc1", channels, self.hidden, 1, 1)
        shapes |= linear_shapes("feed_forward.mlp.fc2", self.hidden, channels, 1, 1)
        shapes["attention.bias_table"] = (ops.table_rows(self.windows), self.heads)
        if self.compressed:
            shapes |= linear_shapes("cab.compress", channels, self.compressed, 3, 3)
            shapes |= linear_shapes("cab.expand", self.compressed, channels, 3, 3)
        if self.squeezed:
            shapes |= linear_shapes("cab.gate.fc1", channels, self.squeezed, 1, 1)
            shapes |= linear_shapes("cab.gate.fc2", self.squeezed, channels, 1, 1)
        return shapes


class FusedHAB(Fused, HAB):
    parts = _PARTS | _HAB_PARTS

    def forward(self, x: Tensor) -> Tensor:
        if not self.may_use_kernels(x) or _is_random(self.drop_path) or _is_random(self.feed_forward_drop_path):
            return HAB.forward(self, x)
        out = _fused(self, x, self.cab, self.cab_weight)
        return HAB.forward(self, x) if out is None else out


class FusedOCAB(Fused, OCAB):
    parts = _PARTS

    def forward(self, x: Tensor) -> Tensor:
        out = _fused(self, x, None, 0.0) if self.may_use_kernels(x) else None
        return OCAB.forward(self, x) if out is None else out


def _is_random(drop_path: DropPath) -> bool:
    return drop_path.training and drop_path.drop_prob > 0


def _fused(block: Any, x: Tensor, cab: CAB | None, cab_weight: float) -> Tensor | None:
    """The block's output, or None if the kernel cannot take the call."""
    windows, gate = block.attention.windows, cab.gate if cab is not None else None
    if isinstance(gate, SqueezeExcite) and gate.add_maxpool:
        return None
    overlapping = isinstance(windows, ops.Overlapping)
    window, offset = (
        (windows.size, windows.reach) if isinstance(windows, ops.Overlapping) else (windows.height, windows.top)
    )
    settings = Settings(
        channels=block.dim,
        hidden=block.feed_forward.mlp.fc1.out_channels,
        heads=block.attention.num_heads,
        norm_eps=block.norm.eps,
        mlp_norm_eps=block.feed_forward.norm.eps,
        overlapping=overlapping,
        window=window or 1,
        offset=offset,
        compressed=0 if cab is None else cab.compress.out_channels,
        squeezed=gate.fc1.out_channels if isinstance(gate, SqueezeExcite) else 0,
        cab_weight=cab_weight,
    )
    weights = block.weights_for(x, block.dim, settings.shapes()) if settings.windows == windows else None
    if weights is None:
        return None
    return to_map(_block(to_tokens(x, block.dim), weights, list(settings), wants_bf16())).to(x.dtype)


def _run(x: Tensor, weights: Sequence[Tensor], numbers: Sequence[Number], bf16: bool) -> Tensor:
    settings, x = Settings._make(numbers), as_maps(x)
    arguments = {
        **sizes(x),
        **settings._asdict(),
        **geometry(settings.windows, x),
        **named_weights(weights, settings.shapes()),
        **maps("x", x, (*x.shape[:3], settings.channels)),
        "norm.eps": settings.norm_eps,
        "feed_forward.norm.eps": settings.mlp_norm_eps,
    }
    if settings.compressed:
        norm = {name: arguments[name] for name in ("norm.weight", "norm.bias", "norm.eps")}
        convolved, gate = _cab(x, dict(zip(settings.shapes(), weights, strict=True)), norm, settings)
        arguments |= maps("convolved", convolved, x.shape) | dense("gate", gate, (len(x), settings.channels))
        out = convolved  # the kernel reads each of its pixels just before it writes that pixel's result
    else:
        out = buffers.empty(x.shape)
    library.run("hat_block", arguments | maps("out", out, x.shape), bf16)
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


def _multiply_adds(x: Tensor, weights: Any, numbers: Sequence[Number], bf16: bool) -> int:
    settings, (batch, height, width, channels) = Settings._make(numbers), x.shape
    for_each_pixel = 4 * channels + 2 * settings.hidden + 18 * settings.compressed
    for_each_sample = 2 * pairs(settings.windows, height, width) + 2 * settings.squeezed
    return batch * channels * (height * width * for_each_pixel + for_each_sample)


_block = register("hat_block", _run, fake=lambda x, *others: x.new_empty(x.shape), multiply_adds=_multiply_adds)
