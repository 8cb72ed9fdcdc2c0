"""The fused `MLAAB`, forward and backward. csrc/mlaab.h describes the kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import ops
from ..layers.additive import AdditiveHeads
from ..layers.mlaab import MLAAB
from ..layers.mlaw import MLAW, SoftmaxHeads
from ..layers.norms import LayerNorm2d
from ..layers.shift import FEM, ShiftConv
from ..ops import to_map, to_tokens
from ..ops.backends.derivatives import with_second_derivatives
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, maps, sizes
from ..ops.backends.native.operators import obstacle, register
from . import buffers
from .stock import (
    Fused,
    Number,
    Shapes,
    kernels_are_allowed,
    linear_shapes,
    named_weights,
    needs_gradient,
    norm_shapes,
    wants_bf16,
)

_CACHE_LINE = 16  # floats; rows are padded to a multiple of this, which is whole vectors in every instruction set
_STRIP_PIXELS = 128  # enough for efficient products, and few enough for the cache


class Settings(NamedTuple):
    """All that the kernel needs to know of a block. Without heads, it computes the first half, the FEM."""

    channels: int
    hidden: int
    norm1_eps: float
    norm2_eps: float = 0.0
    row_heads: int = 0
    column_heads: int = 0
    window_heads: int = 0
    window: int = 1

    @property
    def heads(self) -> int:
        return self.row_heads + self.column_heads + self.window_heads

    def shapes(self) -> Shapes:
        channels, heads = self.channels, self.heads
        shapes = norm_shapes("norm1", channels)
        shapes |= linear_shapes("fem.expand.mix", channels, self.hidden)
        shapes |= linear_shapes("fem.reduce.mix", self.hidden, channels)
        if heads:
            width = channels // heads
            shapes |= norm_shapes("norm2", channels)
            for name in ("heads.query", "heads.key", "proj"):
                shapes |= linear_shapes(f"attention.{name}", channels, channels)
            shapes["attention.heads.pool"] = shapes["attention.heads.transform_bias"] = (heads, width)
            shapes["attention.heads.transform"] = (heads, width, width)
        return shapes


class FusedMLAAB(Fused, MLAAB):
    """The additive block is one kernel. With any other attention, the kernel computes the FEM."""

    has_backward = True
    parts = {  # noqa: RUF012
        **dict.fromkeys(("norm1", "norm2"), (LayerNorm2d,)),
        **dict.fromkeys(("fem.expand", "fem.reduce"), (ShiftConv,)),
        **dict.fromkeys(("fem.expand.mix", "fem.reduce.mix", "attention.proj"), (nn.Linear,)),
        **dict.fromkeys(("attention.heads.query", "attention.heads.key", "attention.heads.qkv"), (nn.Linear,)),
        "fem": (FEM,),
        "fem.act": (nn.GELU,),
        "attention": (MLAW,),
        "attention.heads": (AdditiveHeads, SoftmaxHeads),
    }

    def forward(self, x: Tensor) -> Tensor:
        settings = self._settings() if kernels_are_allowed(x) else None
        weights = None if settings is None else self.weights_for(x, self.dim, settings.shapes())
        if settings is None or weights is None:
            return MLAAB.forward(self, x)
        tokens = to_tokens(x, self.dim).float()
        out, _, _ = _forward(tokens, weights, list(settings), needs_gradient(x, *weights), wants_bf16())
        x = to_map(with_second_derivatives(out, partial(_plain, settings), tokens, *weights)).to(x.dtype)
        return x if self.attention is None or settings.heads else x + self.attention(self.norm2(x))

    def is_one_kernel(self) -> bool:
        """Whether the kernel can compute the whole block, with its weights where they are now."""
        settings = self._settings()
        whole = settings is not None and (self.attention is None or settings.heads > 0)
        return whole and obstacle(self.parameters(), (torch.float32,)) is None

    def _settings(self: Any) -> Settings | None:
        """The settings of as much of the block as is stock, or None if not even its first half is."""
        changed = {name.partition(".")[0] for name in self.changed_parts(self)}
        if changed - {"norm2", "attention"}:
            return None
        fem = Settings(self.dim, self.fem.reduce.dim, self.norm1.eps)
        if changed or self.attention is None or not isinstance(self.attention.heads, AdditiveHeads):
            return fem
        rows, columns, windows = self.attention.head_split
        window = self.attention.window_size
        kinds = zip((rows, columns, windows), (ops.ROWS, ops.COLUMNS, ops.windows(window)), strict=True)
        if list(self.attention.heads.groups) != [(count, tiles) for count, tiles in kinds if count]:
            return fem
        if self.attention.heads.scale != (self.dim // (rows + columns + windows)) ** -0.5:
            return fem
        return Settings(self.dim, fem.hidden, fem.norm1_eps, self.norm2.eps, rows, columns, windows, window)


def _plain(settings: Settings, tokens: Tensor, *weights: Tensor) -> Tensor:
    """Compute the kernel's result in plain PyTorch, by a block that is given these weights."""
    split = (settings.row_heads, settings.column_heads, settings.window_heads)
    block: Any = MLAAB(
        settings.channels,
        window_size=settings.window,
        kernel="additive" if settings.heads else "none",
        head_split=split,
        mlp_ratio=settings.hidden / settings.channels,
        device="meta",
    )
    block.norm1.eps = settings.norm1_eps
    if settings.heads:
        block.norm2.eps = settings.norm2_eps
    out = torch.func.functional_call(block, dict(zip(settings.shapes(), weights, strict=True)), (to_map(tokens),))
    return to_tokens(out, settings.channels)


class _Layout:
    """The shapes of what the kernel keeps between its stages, and for the backward pass."""

    def __init__(self, x: Tensor, settings: Settings, training: bool) -> None:
        batch, height, width, channels = x.shape
        self.padded_width = _divide_up(width, _CACHE_LINE) * _CACHE_LINE
        self.strip_rows = _divide_up(_STRIP_PIXELS, self.padded_width)
        # With an odd number of cache lines in a row, the channels do not compete for a few sets of the cache.
        stride = self.strip_rows * self.padded_width // (2 * _CACHE_LINE) * 2 * _CACHE_LINE + _CACHE_LINE
        kept, lines = 0, 0  # these must agree with Mlaab::kept in csrc/mlaab.h
        if settings.heads:
            kept += (3 if training else 2) * channels + settings.heads
            tile_rows = settings.row_heads * height + settings.column_heads
            tile_rows += settings.window_heads * _divide_up(height, settings.window)
            lines = tile_rows * (channels // settings.heads)
        if training:
            kept += channels + settings.hidden
        self.maps = (batch, _divide_up(height, self.strip_rows), kept, stride)
        self.summaries = (batch, lines, self.padded_width)


def _divide_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def _arguments(
    x: Tensor, weights: Sequence[Tensor], settings: Settings, training: bool, kept: Tensor, summaries: Tensor
) -> Named:
    layout = _Layout(x, settings, training)
    *_, map_channels, map_stride = layout.maps
    return {
        **sizes(x),
        **settings._asdict(),
        **named_weights(weights, settings.shapes()),
        **maps("x", as_maps(x), (*x.shape[:3], settings.channels)),
        **dense("maps", kept, layout.maps),
        **dense("summaries", summaries, layout.summaries),
        "heads": settings.heads,
        "norm1.eps": settings.norm1_eps,
        "norm2.eps": settings.norm2_eps,
        "training": training,
        "padded_width": layout.padded_width,
        "strip_rows": layout.strip_rows,
        "map_channels": map_channels,
        "map_stride": map_stride,
    }


def _run_forward(
    x: Tensor, weights: Sequence[Tensor], numbers: Sequence[Number], training: bool, bf16: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The block's output, and the maps and summaries that the backward pass needs."""
    settings = Settings._make(numbers)
    layout = _Layout(x, settings, training)
    out, summaries = buffers.empty(x.shape), buffers.empty(layout.summaries)
    kept = buffers.empty(layout.maps) if training else buffers.workspace(layout.maps)
    arguments = _arguments(x, weights, settings, training, kept, summaries) | maps("out", out, x.shape)
    library.run("mlaab_forward", arguments, bf16)
    return out, kept if training else x.new_empty(0), summaries


def _run_backward(
    gradient: Tensor,
    kept: Tensor,
    summaries: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    numbers: Sequence[Number],
    bf16: bool,
) -> list[Tensor]:
    """The gradients of ``x`` and of each weight."""
    settings = Settings._make(numbers)
    x_gradient, gradients = buffers.empty(x.shape), [x.new_zeros(weight.shape) for weight in weights]
    arguments = _arguments(x, weights, settings, True, kept, summaries)
    arguments |= maps("out.gradient", as_maps(gradient), x.shape) | maps("x.gradient", x_gradient, x.shape)
    arguments |= named_weights(gradients, {f"{name}.gradient": shape for name, shape in settings.shapes().items()})
    library.run("mlaab_backward", arguments, bf16)
    return [x_gradient, *gradients]


def _fake_forward(x: Tensor, weights: Any, numbers: Sequence[Number], training: bool, bf16: bool) -> tuple[Tensor, ...]:
    layout = _Layout(x, Settings._make(numbers), training)
    return tuple(x.new_empty(shape) for shape in (x.shape, layout.maps if training else 0, layout.summaries))


def _fake_backward(gradient: Tensor, kept: Any, summaries: Any, x: Tensor, weights: Any, *others: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (x, *weights)]


def _multiply_adds(x: Tensor, weights: Any, numbers: Sequence[Number], *others: Any) -> int:
    settings = Settings._make(numbers)
    attention = 3 * settings.channels + settings.channels // settings.heads if settings.heads else 0
    return x.numel() * (2 * settings.hidden + attention)


_forward = register("mlaab", _run_forward, fake=_fake_forward, multiply_adds=_multiply_adds)
_backward = register(
    "mlaab_backward",
    _run_backward,
    fake=_fake_backward,
    multiply_adds=lambda gradient, kept, summaries, *inputs: 2 * _multiply_adds(*inputs),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weights, ctx.numbers, _, ctx.bf16 = inputs
    ctx.save_for_backward(*output[1:], x, *weights)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would make zeros as large as the kept maps


@once_differentiable
def _gradients(ctx: Any, gradient: Tensor | None, *unused: None) -> tuple[Any, ...]:
    kept, summaries, x, *weights = ctx.saved_tensors
    if gradient is None:
        return None, [None] * len(weights), None, None, None
    x_gradient, *gradients = _backward(gradient, kept, summaries, x, weights, ctx.numbers, ctx.bf16)
    return x_gradient, gradients, None, None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
