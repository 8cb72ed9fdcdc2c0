"""Attention within a window that is centred on each pixel."""

from typing import Any

import torch

from .. import ops
from ..checks import check_int
from .factory import Device, Factory
from .window import MAX_WINDOW, BiasedAttention


class SlidingAttention(BiasedAttention):
    """Multi-head attention of each pixel to the M x M window that is centred on it, with a learned bias.

    Paper: Neighborhood Attention Transformer (arXiv 2204.07143), with the dilation of DiNAT (arXiv 2209.15001).

    Equation: ``y = softmax(q K^T / sqrt(d) + B) V Wo`` for each pixel's query q and the keys and values of its window.
    B is looked up by relative position in a table of ``(2M - 1)^2`` rows.

    Shapes: (B, C, H, W) to the same. At a border the window moves inward and keeps its size. On a smaller map it is
    cut to the map.

    Cost: ``4 H W C^2 + 2 H W C M^2`` multiply-adds for whole windows, where ``M = window_size``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        window_size: The side of the window, M, which is odd. In the slot of a block whose own is even, it is one less.
        dilation: The step between the window's pixels.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        qkv_bias: Whether the projection to q, k and v has a bias.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> SlidingAttention(64, dilation=2)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    windows: ops.Sliding

    def __init__(
        self,
        dim: int,
        window_size: int = 7,
        dilation: int = 1,
        *,
        num_heads: int | None = None,
        qkv_bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, False, factory, qkv_bias)
        check_int("window_size", window_size, 1, MAX_WINDOW)
        self.set_windows(ops.Sliding(window_size, dilation), factory)

    @staticmethod
    def adapt_to_block(settings: dict[str, Any]) -> dict[str, Any]:
        """In a slot, turn the block's even ``window_size`` into the odd one below it."""
        size = settings.get("window_size")
        return settings | {"window_size": size - 1} if isinstance(size, int) and size % 2 == 0 else settings

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"num_heads={self.num_heads}, window_size={self.windows.size}, dilation={self.windows.dilation}"
