"""Wrapping any image-to-image module as an `ImageModel`. Small forward passes measure what it does not state."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import uncompiled
from .base import ModelWithSettings
from .image_model import COMMON_WINDOWS, PROBE_SIDE, ImageModel, Tiling, check_image
from .probing import blank, evaluating, floats_per_pixel
from .registry import settings_of

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)  # that a network may demand of its input's sides
_SMALLEST_SIDE = 32  # for a network that cannot take a single pixel
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def as_image_model(model: Any, name: object = "this model") -> ImageModel:
    """Return an `ImageModel` as it is, and wrap any other module. Raise a ValueError if it is not image-to-image."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    plain = uncompiled(model)  # a compiled module passes its attributes on
    if isinstance(plain, ImageModel):
        return model  # type: ignore[return-value]
    if isinstance(plain, ModelWithSettings):
        raise ValueError(f"{name} is a {type(plain).__name__}, which draws samples and does not enlarge images")
    return Adapter(model, name)


class ForeignModel(ImageModel):
    """A ``network`` that we did not write, with tiles that are safe for most, and its memory measured."""

    tolerates_bf16 = False
    network: nn.Module

    def __init__(self, network: nn.Module, scale: int, in_chans: int, multiple: int, smallest: int) -> None:
        super().__init__(scale, in_chans)
        self.network, self.multiple, self.smallest = network, multiple, smallest
        self.training = network.training

    def tiling(self) -> Tiling:
        multiple = math.lcm(COMMON_WINDOWS, self.multiple)
        return Tiling(max(256, self.smallest), multiple, overlap=32, margin=8, floats_per_pixel=self._floats_per_pixel)

    @cached_property
    def _floats_per_pixel(self) -> int:
        side = max(PROBE_SIDE, self.smallest)
        return floats_per_pixel(self, blank(self, self.in_chans, side, side))


class Adapter(ForeignModel):
    """It uses the module's ``scale``, ``in_chans``, ``tiling()`` and ``repeated_blocks()``, where it has them.

    An input is padded only if the module cannot take its size.
    """

    def __init__(self, module: nn.Module, name: object) -> None:
        in_chans, multiple, scale = _probe(module, name)
        if isinstance(stated := getattr(module, "scale", None), int) and stated != scale:
            raise ValueError(f"{name} has scale={stated}, but enlarges by {scale}")
        takes_least = _scale_at(module, in_chans, multiple, multiple) == scale
        super().__init__(module, scale, in_chans, multiple, multiple if takes_least else max(multiple, _SMALLEST_SIDE))
        self.settings = settings_of(module) or {}

    def forward(self, image: Tensor) -> Tensor:
        check_image(image, self.in_chans)
        if self.smallest == 1:
            return self.network(image)
        height, width = image.shape[2], image.shape[3]
        for axis, length in ((2, height), (3, width)):
            padded = torch.sym_max((length + self.multiple - 1) // self.multiple, self.smallest // self.multiple)
            positions = torch.arange(padded * self.multiple, device=image.device)
            image = image.index_select(axis, positions.clamp(max=length - 1))
        return self.network(image)[..., : height * self.scale, : width * self.scale]

    def tiling(self) -> Tiling:
        own: Any = getattr(self.network, "tiling", None)
        return Tiling(*own()) if callable(own) else super().tiling()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        own: Any = getattr(self.network, "set_grad_checkpointing", None)
        if own is not None:
            own(enable)
        elif enable and not self.block_stacks():
            raise ValueError(f"checkpointing needs a method set_grad_checkpointing on {type(self.network).__name__}")
        else:
            super().set_grad_checkpointing(enable)

    def repeated_blocks(self) -> list[nn.Module]:
        """Return the module's own list, or else its parts that have weights, without a plain first and last layer."""
        own: Any = getattr(self.network, "repeated_blocks", None)
        if own is not None:
            return list(own())
        parts = list(dict.fromkeys(part for part in _parts(self.network) if any(True for _ in part.parameters())))
        return [part for n, part in enumerate(parts) if 0 < n < len(parts) - 1 or any(True for _ in part.children())]


def _parts(module: nn.Module) -> list[nn.Module]:
    return [
        part for child in module.children() for part in (_parts(child) if isinstance(child, _CONTAINERS) else [child])
    ]


def _probe(module: nn.Module, name: object) -> tuple[int, int, int]:
    """Find the channels that the module takes, the multiple that its input's sides must be, and its scale."""
    stated = getattr(module, "in_chans", None)
    first = [part.in_channels for part in module.modules() if isinstance(part, nn.Conv2d)][:1]
    candidates = [stated] if isinstance(stated, int) else list(dict.fromkeys([*first, 3, 1]))
    for multiple in _MULTIPLES:
        height = (_SMALLEST_SIDE // multiple | 1) * multiple  # an odd multiple, which the next cannot divide
        for channels in candidates:
            if scale := _scale_at(module, channels, height, height + 2 * multiple):
                return channels, multiple, scale
    cause = f"it does not give an image of {candidates[0]} channels that is a whole number of times as large"
    try:
        with torch.no_grad(), evaluating(module):
            module(blank(module, candidates[0], PROBE_SIDE, PROBE_SIDE))
    except Exception as error:
        cause = f"it fails with {' '.join(repr(error).split())}"
    raise ValueError(f"{name} is no image-to-image model: for an input of {PROBE_SIDE}x{PROBE_SIDE} pixels {cause}")


def _scale_at(module: nn.Module, channels: int, height: int, width: int) -> int | None:
    """Return the scale that the module shows for this input, or None if it fails or gives no enlarged image."""
    try:
        with torch.no_grad(), evaluating(module):
            shape = tuple(module(blank(module, channels, height, width)).shape)
    except Exception:  # someone's forward can raise anything about a size that it cannot take
        return None
    scale = shape[-1] // width if shape else 0
    return scale if scale and shape == (1, channels, height * scale, width * scale) else None
