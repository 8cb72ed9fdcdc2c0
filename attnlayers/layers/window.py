"""Attention within windows, plain, shifted or overlapping, with a learned relative position bias."""

import math

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags, check_int, check_number, floor, resolve_heads
from .factory import Device, Factory, init_normal, init_transformer
from .layout import merge_heads, split_qkv, to_map, to_tokens

MAX_WINDOW = 64  # a window's bias has side^4 values a head


class ProjectedAttention(nn.Module):
    """What dot-product attention layers share: the projections to q, k and v, and from the heads."""

    def __init__(self, dim: int, num_heads: int | None, projected: bool, factory: Factory) -> None:
        super().__init__()
        check_flags(projected=projected)
        self.num_heads = default_heads(dim, num_heads)
        self.in_dim = 3 * dim if projected else dim
        self.qkv = nn.Identity() if projected else nn.Linear(dim, 3 * dim, **factory)
        self.proj = nn.Linear(dim, dim, **factory)
        init_transformer(self)

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        init_transformer(self)


def default_heads(dim: int, num_heads: int | None) -> int:
    """HAT's and ATD's head counts at their own widths: 4 up to 128 channels, 6 up to 256, then 32 wide."""
    check_int("dim", dim)
    return resolve_heads(dim, num_heads, usual=4 if dim <= 128 else 6 if dim < 256 else dim / 32)


class BiasedAttention(ProjectedAttention):
    """Attention within ``windows``, with a learned bias for each relative position."""

    def set_windows(self, windows: ops.Tiles | ops.Overlapping, factory: Factory) -> None:
        """Choose the windows, and create their bias table."""
        self.windows = windows
        self.bias_table = nn.Parameter(torch.empty(ops.table_side(windows) ** 2, self.num_heads, **factory))
        init_normal(self.bias_table, 0.02)

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        super().reset_parameters()
        init_normal(self.bias_table, 0.02)

    def forward(self, x: Tensor) -> Tensor:
        """Attend within each window.

        Args:
            x: A feature map, (B, C, H, W). A layer built with ``projected=True`` takes (B, 3 C, H, W).

        Returns:
            A map of shape (B, C, H, W), without a residual.

        Raises:
            ValueError: If ``x`` has another shape.
        """
        q, k, v = split_qkv(self.qkv(to_tokens(x, self.in_dim)), self.num_heads)
        return to_map(self.proj(merge_heads(ops.attention(q, k, v, self.windows, self.bias_table))))


class WindowAttention(BiasedAttention):
    """Multi-head self-attention within M x M windows, optionally shifted.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437), after Swin.

    Equation: ``y = softmax(Q K^T / sqrt(d) + B) V Wo`` in each window, where B is looked up by relative
    position in a table of ``(2M - 1)^2`` rows.

    Shapes: (B, C, H, W) to the same. Windows that the border cuts are smaller; nothing is padded.

    Cost: ``4 H W C^2 + 2 H W C M^2`` multiply-adds for whole windows, where ``M = window_size``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        shift: Whether to move the windows down and right by half a window.
        projected: If True, the input already holds q, k and v, as (B, 3 C, H, W), so that several layers can share one
            projection.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> WindowAttention(64, shift=True)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    windows: ops.Tiles

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        shift: bool = False,
        projected: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, projected, factory)
        check_int("window_size", window_size, 1, MAX_WINDOW)
        check_flags(shift=shift)
        self.set_windows(ops.windows(window_size, window_size // 2 if shift else 0), factory)

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"num_heads={self.num_heads}, window_size={self.windows.height}, shift={self.windows.top > 0}"


class OCA(BiasedAttention):
    """Overlapping cross-attention: each window's queries see a larger window of keys.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437).

    Equation: ``y = softmax(Q K^T / sqrt(d) + B) V Wo``, with Q from an M x M window, and K and V from the
    window of side ``Mo = M + int(overlap_ratio M)`` around it. Beyond the map, K and V are zero.

    Shapes: (B, C, H, W) to the same.

    Cost: ``4 H W C^2 + 2 H W C Mo^2`` multiply-adds for whole windows, where ``M = window_size`` and
    ``Mo = M + int(overlap_ratio M)``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        overlap_ratio: How much wider the window of keys is than the window of queries, as a fraction of
            ``window_size``. The extra width must be an even number of pixels.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> OCA(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    windows: ops.Overlapping

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        overlap_ratio: float = 0.5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, False, factory)
        check_int("window_size", window_size, 1, MAX_WINDOW)
        check_number("overlap_ratio", overlap_ratio, 0, 8)
        extra = floor(overlap_ratio * window_size)
        if extra % 2:
            near = " or ".join(f"{math.ceil(1000 * n / window_size) / 1000:g}" for n in (extra - 1, extra + 1))
            raise ValueError(
                f"overlap_ratio={overlap_ratio} widens window_size={window_size} by an odd {extra}; use {near}"
            )
        self.set_windows(ops.Overlapping(window_size, extra // 2), factory)

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"num_heads={self.num_heads}, window_size={self.windows.size}, reach={self.windows.reach}"
