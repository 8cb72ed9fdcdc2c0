"""A list of blocks that runs them in turn, optionally with activation checkpointing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Stack(nn.ModuleList):
    """Blocks applied in turn. With ``grad_checkpointing``, each is recomputed in the backward pass."""

    grad_checkpointing = False

    def forward(self, x: Tensor) -> Tensor:
        """Pass a (B, C, H, W) map through all blocks."""
        for block in self:
            x = self.call(block, x)
        return x

    def call(self, block: nn.Module, *inputs: Any) -> Any:
        """Call one of the blocks, with checkpointing if that is switched on."""
        if self.grad_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)
