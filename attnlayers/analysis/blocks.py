"""Finding the repeated blocks of a network that does not name them."""

from collections import defaultdict
from contextlib import ExitStack
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ..models.probing import evaluating
from .hooks import as_batch


def find_blocks(model: nn.Module, image: Tensor) -> list[nn.Module]:
    """Watch a forward pass, and return the group of like modules that holds the most parameters.

    Like modules have one class and one resolution. Their outputs must be maps (1, C, H, W) or tokens (1, H W, C),
    at a size that some convolution's output has too.
    """
    shapes: dict[nn.Module, tuple[int, ...]] = {}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            shapes[module] = output.shape

    with torch.no_grad(), evaluating(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        model(as_batch(model, image))
    sizes = {shape[2:] for module, shape in shapes.items() if isinstance(module, nn.Conv2d) and prod(shape[2:]) > 1}
    positions = {prod(size) for size in sizes}
    groups = defaultdict(list)
    for module, shape in shapes.items():
        if len(shape) == 4 and shape[0] == 1 and shape[2:] in sizes:
            groups[type(module), prod(shape[2:])].append(module)
        elif len(shape) == 3 and shape[0] == 1 and shape[1] in positions:
            groups[type(module), shape[1]].append(module)

    def worth(blocks: list[nn.Module]) -> tuple[bool, bool, int, int]:
        parameters = {parameter for block in blocks for parameter in block.parameters()}
        is_composite = not type(blocks[0]).__module__.startswith("torch.")
        weight = sum(parameter.numel() for parameter in parameters)
        is_most = 2 * weight > sum(parameter.numel() for parameter in model.parameters())
        return len(blocks) > 1, is_composite and is_most, weight, len(blocks)

    return max(groups.values(), key=worth, default=[])
