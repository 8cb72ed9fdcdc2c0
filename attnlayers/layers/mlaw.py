"""Multi-level axial window attention."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_choice, check_int, resolve_heads
from .additive import AdditiveHeads
from .factory import Device, Factory


class SoftmaxHeads(nn.Module):
    """The heads of dot-product attention, before the output projection: (B, H, W, C) to the same."""

    def __init__(self, dim: int, groups: ops.HeadGroups, factory: Factory) -> None:
        super().__init__()
        self.groups = groups
        self.num_heads = sum(count for count, _ in groups)
        self.qkv = nn.Linear(dim, 3 * dim, **factory)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map (B, H, W, C) tokens to the concatenated heads."""
        q, k, v = ops.split_qkv(self.qkv(x), self.num_heads)
        return ops.merge_heads(ops.map_heads(partial(ops.attention, mask=mask), self.groups, q, k, v))


HEAD_TYPES = {"softmax": SoftmaxHeads, "additive": AdditiveHeads}


def split_heads(dim: int, num_heads: int | None, head_split: Sequence[int] | None) -> tuple[int, ...]:
    """How many heads attend within rows, columns and windows."""
    if head_split is None:
        quarter = resolve_heads(dim, num_heads, usual=8, multiple=4) // 4
        return quarter, quarter, 2 * quarter
    if not isinstance(head_split, Sequence) or len(head_split) != 3:
        raise ValueError(f"head_split must be three head counts (rows, columns, windows), not {head_split!r}")
    for count in head_split:
        check_int("each count of head_split", count, 0)
    if num_heads not in (None, sum(head_split)):
        raise ValueError(f"head_split={head_split} needs num_heads={sum(head_split)}, not {num_heads}")
    resolve_heads(dim, sum(head_split), usual=8)
    return tuple(head_split)


class MLAW(nn.Module):
    """Multi-level axial window attention: each pixel sees its row, its column and its window.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``y = concat(row heads, column heads, window heads) Wo``. Within its row, column or M x M
    window, a head of width d computes ``softmax(Q K^T / sqrt(d)) V``, or else `EAA`'s additive attention.

    Shapes: (B, C, H, W) to the same. Windows that the border cuts are smaller; nothing is padded.

    Cost: for whole windows, ``4 H W C^2 + 2 H W d (rows W + columns H + windows M^2)`` multiply-adds if
    ``kernel == "softmax"``, and ``3 H W C^2 + H W C d`` if ``kernel == "additive"``. Here ``M = window_size``,
    ``d = C / num_heads`` and ``rows, columns, windows = head_split or (num_heads / 4, num_heads / 4, num_heads / 2)``.
    Memory is linear in the pixels.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads. It must divide ``dim`` and, without ``head_split``, be a multiple of
            4. The default is the count nearest to 8 whose heads are at least 4 channels wide.
        window_size: The side of a square attention window, in pixels.
        kernel: The type of attention: ``"softmax"`` for dot products, or ``"additive"`` for efficient additive
            attention.
        head_split: The numbers of heads for (rows, columns, windows). The default is a quarter, a quarter and half of
            ``num_heads``.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> MLAW(64, kernel="additive")(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 8,
        kernel: Literal["softmax", "additive"] = "softmax",
        head_split: Sequence[int] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("window_size", window_size)
        check_choice("kernel", kernel, HEAD_TYPES)
        factory = Factory(device=device, dtype=dtype)
        self.dim = dim
        self.head_split = split_heads(dim, num_heads, head_split)
        self.num_heads = sum(self.head_split)
        self.window_size = window_size
        groups = zip(self.head_split, (ops.ROWS, ops.COLUMNS, ops.windows(window_size)), strict=True)
        self.heads = HEAD_TYPES[kernel](dim, [(count, tiles) for count, tiles in groups if count], factory)
        self.proj = nn.Linear(dim, dim, **factory)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend within rows, columns and windows.

        Args:
            x: A feature map, (B, C, H, W).
            mask: Booleans, (B, H, W). Pixels where it is False have no effect on the others.

        Returns:
            A map of the same shape, without a residual.

        Raises:
            ValueError: If ``x`` or the mask has another shape.
        """
        return ops.to_map(self.proj(self.heads(ops.to_tokens(x, self.dim), mask)))

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"head_split={self.head_split}, window_size={self.window_size}"
