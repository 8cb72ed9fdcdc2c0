"""Attention within windows, plain, shifted or overlapping, with a learned relative position bias."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags, check_int, check_number, floor, resolve_heads
from .factory import Device, Factory, init_normal, init_transformer
from .layout import project_heads, project_qkv

MAX_WINDOW = 64  # a window's bias has side^4 values a head


class ProjectedAttention(nn.Module):
    """What dot-product attention layers share: the projections to q, k and v, and from the heads."""

    def __init__(
        self, dim: int, num_heads: int | None, projected: bool, factory: Factory, qkv_bias: bool = True
    ) -> None:
        super().__init__()
        check_flags(projected=projected, qkv_bias=qkv_bias)
        self.num_heads = default_heads(dim, num_heads)
        self.in_dim = 3 * dim if projected else dim
        self.qkv = nn.Identity() if projected else nn.Linear(dim, 3 * dim, bias=qkv_bias, **factory)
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

    def set_windows(self, windows: ops.Tiles | ops.Sliding | ops.Overlapping, factory: Factory) -> None:
        """Choose the windows, and create their bias table."""
        self.windows = windows
        self.bias_table = nn.Parameter(torch.empty(ops.table_rows(windows), self.num_heads, **factory))
        init_normal(self.bias_table, 0.02)

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        super().reset_parameters()
        init_normal(self.bias_table, 0.02)

    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Attend within each window.

        Args:
            x: A feature map, (B, C, H, W). A layer built with ``projected=True`` takes (B, 3 C, H, W).
            context: A map of the same shape, such as another frame, which gives the keys and values in place of ``x``.
            mask: Booleans, (B, H, W). Keys where it is False take no part. In `OCA` they are zero, like those beyond
                the map.

        Returns:
            A map of shape (B, C, H, W), without a residual.

        Raises:
            ValueError: If ``x``, the context or the mask has another shape.
        """
        q, k, v = project_qkv(self.qkv, x, context, self.in_dim, self.num_heads)
        return project_heads(self.proj, self.attend(q, k, v, mask))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """The attention itself, on (B, H, W, heads, d) maps."""
        return ops.attention(q, k, v, self.windows, self.bias_table, mask=mask)


class WindowAttention(BiasedAttention):
    """Multi-head self-attention within windows, which may be rectangular, shifted or dilated.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437), after Swin.

    Equation: ``y = softmax(Q K^T / sqrt(d) + B) V Wo`` in each window, where B is looked up by relative
    position in a table of ``(2M - 1)^2`` rows for windows of M x M.

    Shapes: (B, C, H, W) to the same. Windows that the border cuts are smaller; nothing is padded.

    Cost: ``4 H W C^2 + 2 H W C Mh Mw`` multiply-adds for whole windows, where ``Mh, Mw = window_size``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square window, or the (height, width) of a rectangular one.
        shift: Whether to move the windows down and right by half a window.
        dilation: The step between a window's pixels. See `ops.Tiles`.
        qkv_bias: Whether the projection to q, k and v has a bias.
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
        window_size: int | tuple[int, int] = 16,
        shift: bool = False,
        dilation: int = 1,
        qkv_bias: bool = True,
        projected: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, projected, factory, qkv_bias)
        height, width = _window_sides(window_size)
        check_flags(shift=shift)
        top, left = (height // 2, width // 2) if shift else (0, 0)
        self.set_windows(ops.Tiles(height, width, top, left, dilation), factory)

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        tiles = self.windows
        size = tiles.height if tiles.height == tiles.width else (tiles.height, tiles.width)
        text = f"num_heads={self.num_heads}, window_size={size}, shift={tiles.top + tiles.left > 0}"
        return text if tiles.dilation == 1 else f"{text}, dilation={tiles.dilation}"


def _window_sides(window_size: int | Sequence[int]) -> tuple[int, int]:
    sides = window_size if isinstance(window_size, tuple | list) else (window_size, window_size)
    if len(sides) != 2:
        raise ValueError(f"window_size must be one side or (height, width), not {window_size!r}")
    for side in sides:
        check_int("window_size", side, 1, MAX_WINDOW**2)
    if sides[0] * sides[1] > MAX_WINDOW**2:
        raise ValueError(f"window_size can hold at most {MAX_WINDOW}x{MAX_WINDOW} pixels, not {sides[0]}x{sides[1]}")
    return sides[0], sides[1]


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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attend with the masked keys set to zero, so that a crop has the border that it would have alone."""
        return super().attend(q, ops.zero_masked(k, mask), ops.zero_masked(v, mask), None)

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"num_heads={self.num_heads}, window_size={self.windows.size}, reach={self.windows.reach}"
