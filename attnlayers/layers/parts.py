"""Small modules that the layers are made of."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Linear  # programs that follow the manual of 0.3 import it from here
from torch.utils.checkpoint import checkpoint

from .layout import Factory, to_map, to_tokens


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of (B, C, H, W). Unlike timm's it has eps 1e-5 and imports nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return to_map(super().forward(to_tokens(x, self.normalized_shape[0])))


class Stack(nn.ModuleList):
    """Blocks applied in turn. With ``grad_checkpointing``, each is recomputed in the backward pass."""

    grad_checkpointing = False

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = self.call(block, x)
        return x

    def call(self, block: nn.Module, *inputs: Any) -> Any:
        if self.grad_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


def conv3x3(dim: int, out_dim: int, factory: Factory, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(dim, out_dim, 3, padding=1, groups=groups, **factory)


def init_transformer(*layers: nn.Module) -> None:
    """The start that HAT and ATD give their linear maps: normal weights of deviation 0.02, zero biases."""
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, Linear) or (isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)):
            init_normal(module.weight, 0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def init_normal(parameter: Tensor, deviation: float) -> None:
    if not parameter.is_meta:  # there it would import the compiler, which takes a second
        nn.init.normal_(parameter, std=deviation)
