"""Running someone's model on one image to look inside it, and leaving it as it was."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..imaging.pixels import check_unit_range
from ..models.probing import evaluating

_MOST_IMAGE_CHANNELS = 4


def as_batch(model: nn.Module, image: Tensor) -> Tensor:
    """Return a copy of one image as a (1, C, H, W) batch, with the model's device and dtype."""
    if not image.is_floating_point() or image.ndim < 3 or image.shape[:-3] not in ((), (1,)):
        raise ValueError(f"expected one (C, H, W) image of floats, not {tuple(image.shape)} of {image.dtype}")
    if image.shape[-3] <= _MOST_IMAGE_CHANNELS:  # anything wider is a map of features, on any scale
        check_unit_range(image)
    return image.detach().reshape(1, *image.shape[-3:]).to(next(model.parameters(), image), copy=True)


def watch(
    model: nn.Module, image: Tensor, parts: Iterable[nn.Module], keep: Callable[[Tensor, Any], Tensor]
) -> list[Tensor]:
    """Run the model, and collect ``keep(first input, output)`` each time that one of its ``parts`` returns."""
    kept: list[Tensor] = []
    with torch.no_grad(), evaluating(model), ExitStack() as hooks:
        for part in dict.fromkeys(parts):
            hooks.enter_context(part.register_forward_hook(lambda _, inputs, out: kept.append(keep(inputs[0], out))))
        model(as_batch(model, image))
    return kept
