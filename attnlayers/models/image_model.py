"""The small interface through which training, upscaling, scoring and export use an image-to-image model."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_int
from ..layers.slots import filled_slots
from ..layers.stack import Stack
from ..ops import fx_leaf
from .base import ModelWithSettings
from .key_layout import KeyLayout
from .probing import blank, floats_per_pixel, window_period

MAX_SCALE = 16
MAX_DEPTH = 256
COMMON_WINDOWS = 32  # a multiple of every common window size
PROBE_SIDE = 64
RGB_MEAN = (0.4488, 0.4371, 0.4040)  # of DIV2K

_DEGRADATION = "_attnlayers_degradation"
_ANCESTORS = "_attnlayers_ancestors"


class Tiling(NamedTuple):
    """How to cut a large image for a network. Lengths are in input pixels."""

    tile: int
    """The default side of a tile."""
    multiple: int
    """Tiles start at multiples of this, so that their windows are the whole image's."""
    overlap: int
    """What neighbouring tiles share."""
    margin: int
    """The outermost part of the overlap, which is dropped. The rest is blended."""
    floats_per_pixel: int
    """A bound on the memory of inference, the allocator's waste included."""
    border: int = 0
    """How many mirrored pixels extend a tile, to hide the network's zero padding. They are cut from the result."""


class ImageModel(ModelWithSettings):
    """A network from (B, ``in_chans``, H, W) in [0, 1] to an image ``scale`` times as high and wide."""

    tolerates_bf16 = True  # whether its error in bfloat16 is known to stay below an 8-bit level
    official_layout: ClassVar[KeyLayout]

    def __init__(self, scale: int, in_chans: int) -> None:
        check_int("scale", scale, 1, MAX_SCALE)
        super().__init__(in_chans)
        self.scale = scale
        self.scales = [scale]  # a network that has several takes the others as ``forward(image, scale=...)``

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass, and keep only its input: less memory, more time."""
        for stack in self.block_stacks():
            stack.grad_checkpointing = enable

    def repeated_blocks(self) -> list[nn.Module]:
        """The blocks that hold nearly all the work: what is compiled, and what Muon optimises."""
        return [block for stack in self.block_stacks() for block in stack]

    def block_stacks(self) -> list[Stack]:
        """The stacks that hold those blocks."""
        return [module for module in self.modules() if isinstance(module, Stack)]

    def tiling(self) -> Tiling:
        """Return how `upscale` should cut a large image for this network."""
        return self._measured_tiling if filled_slots(self.settings) else self.stock_tiling()

    def stock_tiling(self) -> Tiling:
        raise NotImplementedError

    @cached_property
    def _measured_tiling(self) -> Tiling:
        """A replacement may need more memory than the paper's part, and may have windows of its own."""
        stock = self.stock_tiling()
        multiple = math.lcm(stock.multiple, window_period(self, blank(self, self.in_chans, 16, 16)))
        if "attn_layer" in filled_slots(self.settings) and COMMON_WINDOWS % multiple == 0:
            multiple = COMMON_WINDOWS  # for windows that a layer cuts by itself
        floats = floats_per_pixel(self, blank(self, self.in_chans, PROBE_SIDE, PROBE_SIDE))
        return stock._replace(multiple=multiple, floats_per_pixel=max(floats, stock.floats_per_pixel))


@fx_leaf
def check_image(image: Tensor, in_chans: int) -> None:
    if image.ndim != 4 or image.shape[1] != in_chans or 0 in image.shape[2:]:
        raise ValueError(f"expected images of shape (B, {in_chans}, H, W), not {tuple(image.shape)}")
    if not image.is_floating_point():
        raise ValueError(f"expected floating-point images in [0, 1], not {image.dtype}")


def degradation_of(model: nn.Module) -> dict[str, Any] | None:
    """Return the degradation that made a model's training inputs, or None if that was bicubic or is unknown.

    It has the ``name`` of a recipe's degradation, and the ``settings`` of its table. Saved models keep it, and
    fine-tuning inherits it.
    """
    return vars(model).get(_DEGRADATION)


def set_degradation(model: nn.Module, degradation: dict[str, Any] | None) -> None:
    vars(model)[_DEGRADATION] = degradation


def ancestors_of(model: nn.Module) -> list[str]:
    """Return the catalogue names and Hub ids of the weights that a model, or any part of it, derives from.

    Saved models and training runs keep them, and a model card takes its licence from them.
    """
    return list(dict.fromkeys(name for part in model.modules() for name in vars(part).get(_ANCESTORS, ())))


def add_ancestors(model: nn.Module, names: Iterable[str]) -> None:
    vars(model)[_ANCESTORS] = [*ancestors_of(model), *names]


@fx_leaf
def mean_colour(image: Tensor, mean: float | None = None) -> Tensor | float:
    """Return the value to subtract: ``mean`` if it is given, DIV2K's mean colour for RGB, and otherwise 0."""
    if mean is not None:
        return mean
    if image.shape[1] != 3:
        return 0.0
    # Filled on the device, because torch.tensor() would copy from the host, and wait for the device to do so.
    return torch.stack([image.new_full((1, 1), value, dtype=torch.float32) for value in RGB_MEAN]).to(image.dtype)
