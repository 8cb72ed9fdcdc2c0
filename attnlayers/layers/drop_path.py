"""Stochastic depth, in a form that lets blocks with different rates share one compiled graph."""

import torch
from torch import Tensor, nn


class DropPath(nn.Module):
    """In training, zero each sample with probability ``drop_prob``, and scale the others to keep the mean.

    It computes what timm's layer does. But ``torch.compile`` builds a new graph for each value of a Python float, so
    here ``forward`` reads the rate from a tensor.
    """

    def __init__(self, drop_prob: float = 0.0) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    @property
    def drop_prob(self) -> float:
        """The probability that a sample is dropped."""
        return self._drop_prob

    @drop_prob.setter
    def drop_prob(self, value: float) -> None:
        self._drop_prob, self.drops = value, value > 0
        # A scalar on the CPU combines with tensors of any device. It is no buffer, so casts and checkpoints skip it.
        self.keep_prob = torch.tensor(1 - value, dtype=torch.float32, device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        """Drop samples of a (B, C, H, W) map, in training mode only."""
        if not (self.training and self.drops):
            return x
        kept = torch.rand_like(x[:, :1, :1, :1], dtype=torch.float32) < self.keep_prob
        return x * (kept / self.keep_prob).to(x.dtype)

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"drop_prob={self.drop_prob:.3f}"
