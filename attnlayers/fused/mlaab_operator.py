"""The operators that call the kernel of MLAAN's layers, which csrc/mlaab.h describes."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..layers.additive import EAA
from ..layers.mlaab import MLAAB
from ..layers.norms import LayerNorm2d
from ..ops import Tiles, to_map, to_tokens
from ..ops.backends.derivatives import with_second_derivatives
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, maps
from ..ops.backends.native.operators import register
from . import buffers
from .stock import Number, Weights, named_weights, needs_gradient, wants_bf16

_CACHE_LINE = 16  # floats
# The pixels of a strip. With an odd number of cache lines, its channels do not compete for a few sets of the cache.
_LONG_STRIP, _SHORT_STRIP = 7 * _CACHE_LINE, 3 * _CACHE_LINE
_SOFTMAX_LINES = 3  # as in csrc/mlaab.h
_FEWEST_LONG_STRIPS = 128  # two for each of 64 threads


class Settings(NamedTuple):
    """Which of the kernel's steps a layer has, and their sizes."""

    channels: int
    hidden: int = 0  # the outputs of the first linear map, or 0 for attention alone
    shifts: bool = False
    reduces: bool = False  # whether GELU and the second ShiftConv follow
    is_block: bool = False  # whether there are norms and residuals
    norm1_eps: float = 0.0
    norm2_eps: float = 0.0
    logit_scale: float = 0.0
    groups: tuple[int, ...] = ()  # for each run of heads: their number, and their tiles' height and width, or 0 for all

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any]) -> "Settings":
        count = len(cls._fields) - 1
        return cls._make([*numbers[:count], tuple(numbers[count:])])

    def as_numbers(self) -> list[Any]:
        return [*self[:-1], *self.groups]

    @property
    def heads(self) -> int:
        return sum(self.groups[::3])

    @property
    def outputs(self) -> int:
        return self.hidden if self.hidden and not self.reduces else self.channels

    def head_groups(self) -> list[tuple[int, int, int]]:
        return list(zip(self.groups[::3], self.groups[1::3], self.groups[2::3], strict=True))


def compute(tokens: Tensor, weights: Weights, settings: Settings) -> Tensor:
    """Apply a layer to (B, H, W, C) tokens. The result is float32."""
    if not needs_gradient([tokens], weights.tensors.values()):
        return infer_in_turn(tokens, [weights], settings)
    (tensors, names), tokens, numbers = weights.as_operands(), tokens.float(), settings.as_numbers()
    out, _ = _forward(tokens, tensors, names, numbers, wants_bf16())
    return with_second_derivatives(out, partial(_plain, settings, names), tokens, *tensors)


def infer_in_turn(tokens: Tensor, layers: Sequence[Weights], settings: Settings) -> Tensor:
    """Apply one layer, or several additive blocks in turn, without gradients."""
    names = list(layers[0].tensors)
    tensors = [layer.tensors[name] for layer in layers for name in names]
    return _infer(tokens.float(), tensors, " ".join(names), settings.as_numbers(), wants_bf16())


def _plain(settings: Settings, names: str, tokens: Tensor, *weights: Tensor) -> Tensor:
    """Compute the kernel's result in plain PyTorch, by a block, or a part of one, that is given these weights."""
    block: Any = MLAAB(settings.channels, kernel="none", device="meta")
    block.norm1.eps, block.fem.reduce.dim = settings.norm1_eps, settings.hidden
    if settings.heads:
        block.norm2 = LayerNorm2d(settings.channels, settings.norm2_eps, device="meta")
        block.attention = EAA(settings.channels, num_heads=settings.heads, device="meta")
        block.attention.heads.scale = settings.logit_scale
        block.attention.heads.groups = [
            (count, Tiles(height or None, width or None)) for count, height, width in settings.head_groups()
        ]
    steps = {"": settings.is_block, "attention": settings.heads, "fem": settings.reduces, "fem.expand": settings.shifts}
    path = next((path for path, is_present in steps.items() if is_present), "fem.expand.mix")
    own = {name.removeprefix(f"{path}."): weight for name, weight in zip(names.split(), weights, strict=True)}
    layer = partial(torch.func.functional_call, block.get_submodule(path), own)
    return layer(tokens) if path == "fem.expand.mix" else to_tokens(layer(to_map(tokens)))


def _strip_length(batch: int, height: int, width: int) -> int:
    return _LONG_STRIP if batch * height * width >= _FEWEST_LONG_STRIPS * _LONG_STRIP else _SHORT_STRIP


def _kept_channels(settings: Settings, training: bool) -> int:
    """Of the maps in Mlaab::kept, which checks this number."""
    for_attention = (settings.is_block + 1 + training) * settings.channels if settings.heads else 0
    return for_attention + training * (settings.shifts * settings.channels + settings.reduces * settings.hidden)


def _kept_floats(settings: Settings, batch: int, height: int, width: int, training: bool) -> int:
    """The size of what the kernel keeps between its stages, and for the backward pass. The kernel checks it."""

    def round_up(number: int, multiple: int) -> int:
        return (number + multiple - 1) // multiple * multiple

    in_maps = round_up(height * width, _strip_length(batch, height, width)) * _kept_channels(settings, training)
    in_lines = 0
    for count, down, across in settings.head_groups():
        stride = round_up(width, _CACHE_LINE) + 2 * _CACHE_LINE if 0 < across < width else _CACHE_LINE
        tile_rows = round_up(height, down) // down if down else 1
        in_lines += count * tile_rows * (settings.channels // settings.heads + _SOFTMAX_LINES) * stride
    return batch * (in_maps + in_lines)


@lru_cache(64)
def _plan(numbers: tuple[Number, ...], batch: int, height: int, width: int, training: bool) -> tuple[Named, int, int]:
    """The kernel's arguments other than the maps and weights, the channels of its output, and the floats it keeps."""
    settings = Settings.from_numbers(numbers)
    sides = [(down or height, across or width) for count, down, across in settings.head_groups() for _ in range(count)]
    arguments: Named = {
        **{name: getattr(settings, name) for name in ("channels", "hidden", "shifts", "reduces", "is_block", "heads")},
        **dense("tile_sides", torch.tensor(sides, dtype=torch.int64, device="cpu"), dtype=torch.int64),
        "batch": batch,
        "height": height,
        "width": width,
        "norm1.eps": settings.norm1_eps,
        "norm2.eps": settings.norm2_eps,
        "logit_scale": settings.logit_scale,
        "training": training,
        "strip_length": _strip_length(batch, height, width),
        "kept_channels": _kept_channels(settings, training),
    }
    return arguments, settings.outputs, _kept_floats(settings, batch, height, width, training)


def _launch(
    x: Tensor, weights: Sequence[Tensor], names: str, numbers: Sequence[Number], bf16: bool, training: bool
) -> tuple[Tensor, Tensor]:
    size = x.shape[:3]
    arguments, outputs, kept_floats = _plan(tuple(numbers), *size, training)
    out, kept = (
        buffers.empty((*size, outputs)),
        buffers.empty([kept_floats]) if training else buffers.workspace(kept_floats),
    )
    arguments = arguments | maps("x", as_maps(x), x.shape) | maps("out", out, out.shape) | dense("kept", kept)
    count = len(names.split())
    for first in range(0, len(weights), count):
        if first == count:  # later blocks work in place, since each has read all of its input before it writes
            arguments |= maps("x", out, x.shape)
        library.run("mlaab_forward", arguments | named_weights(weights[first : first + count], names), bf16)
    return out, kept


def _run_inference(x: Tensor, weights: Sequence[Tensor], names: str, numbers: Sequence[Number], bf16: bool) -> Tensor:
    return _launch(x, weights, names, numbers, bf16, training=False)[0]


def _run_forward(
    x: Tensor, weights: Sequence[Tensor], names: str, numbers: Sequence[Number], bf16: bool
) -> tuple[Tensor, Tensor]:
    """The layer's output, and what the backward pass needs."""
    return _launch(x, weights, names, numbers, bf16, training=True)


def _run_backward(
    gradient: Tensor,
    kept: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    names: str,
    numbers: Sequence[Number],
    bf16: bool,
) -> list[Tensor]:
    """The gradients of ``x`` and of each weight."""
    arguments, outputs, _ = _plan(tuple(numbers), *x.shape[:3], True)
    x_gradient, gradients = buffers.empty(x.shape), [x.new_zeros(weight.shape) for weight in weights]
    arguments = arguments | maps("x", as_maps(x), x.shape) | dense("kept", kept) | named_weights(weights, names)
    arguments |= maps("out.gradient", as_maps(gradient), (*x.shape[:3], outputs))
    arguments |= maps("x.gradient", x_gradient, x.shape) | named_weights(gradients, names, ".gradient")
    library.run("mlaab_backward", arguments, bf16)
    return [x_gradient, *gradients]


def _fake_inference(x: Tensor, weights: Any, names: str, numbers: Sequence[Number], bf16: bool) -> Tensor:
    return x.new_empty(*x.shape[:3], Settings.from_numbers(numbers).outputs)


def _fake_forward(x: Tensor, weights: Any, names: str, numbers: Sequence[Number], bf16: bool) -> tuple[Tensor, Tensor]:
    batch, height, width, _ = x.shape
    kept_floats = _kept_floats(Settings.from_numbers(numbers), batch, height, width, training=True)
    return _fake_inference(x, weights, names, numbers, bf16), x.new_empty(kept_floats)


def _fake_backward(gradient: Tensor, kept: Tensor, x: Tensor, weights: Any, *others: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (x, *weights)]


def _multiply_adds(x: Tensor, weights: Any, names: str, numbers: Sequence[Number], bf16: bool) -> int:
    settings = Settings.from_numbers(numbers)
    attention = 3 * settings.channels + settings.channels // settings.heads if settings.heads else 0
    return (
        len(weights) // len(names.split()) * math.prod(x.shape) * ((1 + settings.reduces) * settings.hidden + attention)
    )


# Inference has an operator of its own, because the wrapper for autograd would take longer than a small map does.
_infer = register("mlaab", _run_inference, fake=_fake_inference, multiply_adds=_multiply_adds)
_forward = register("mlaab_forward", _run_forward, fake=_fake_forward, multiply_adds=_multiply_adds)
_backward = register(
    "mlaab_backward",
    _run_backward,
    fake=_fake_backward,
    multiply_adds=lambda gradient, kept, *inputs: 2 * _multiply_adds(*inputs),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, *ctx.others = inputs
    ctx.save_for_backward(output[1], x, *weights)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would make zeros as large as the kept maps


@once_differentiable
def _gradients(ctx: Any, gradient: Tensor | None, unused: None) -> tuple[Any, ...]:
    kept, x, *weights = ctx.saved_tensors
    if gradient is None:
        return None, [None] * len(weights), None, None, None
    x_gradient, *gradients = _backward(gradient, kept, x, weights, *ctx.others)
    return x_gradient, gradients, None, None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
