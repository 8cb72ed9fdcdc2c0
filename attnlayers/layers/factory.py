"""Creating a layer's parts: their device, their dtype and their initial weights."""

from typing import TypedDict

import torch
from torch import Tensor, nn

Device = torch.device | str | None


class Factory(TypedDict):
    """The keywords that every layer passes on to its parts."""

    device: Device
    dtype: torch.dtype | None


def conv3x3(dim: int, out_dim: int, factory: Factory, groups: int = 1) -> nn.Conv2d:
    """Create a 3x3 convolution that keeps the size of the map."""
    return nn.Conv2d(dim, out_dim, 3, padding=1, groups=groups, **factory)


def init_transformer(*layers: nn.Module) -> None:
    """Initialise linear maps as HAT and ATD do: normal weights with standard deviation 0.02, and zero biases."""
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)):
            init_normal(module.weight, 0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def init_normal(parameter: Tensor, deviation: float) -> None:
    """Fill a parameter with normal values of this standard deviation."""
    if not parameter.is_meta:  # on the meta device, normal_ would spend a second on importing the compiler
        nn.init.normal_(parameter, std=deviation)
