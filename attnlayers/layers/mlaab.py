"""MLAAN's block."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_int, resolve_heads
from ..ops import channels_last
from .factory import Device, Factory
from .mlaw import HEAD_TYPES, MLAW, split_heads
from .norms import LayerNorm2d
from .shift import FEM
from .slots import Slot, build_part


def count_heads(dim: int, num_heads: int | None, head_split: Sequence[int] | None, attn_layer: Slot) -> int:
    """The block's number of heads. Only `MLAW` needs a multiple of 4, but a replacement gets the same default."""
    if attn_layer is not None and head_split is None and (num_heads is not None or dim % 4):
        return resolve_heads(dim, num_heads, usual=8)
    return sum(split_heads(dim, num_heads, head_split))


class MLAAB(nn.Module):
    """The multi-level axial attention block: local features, then `MLAW`.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``x = x + FEM(LN(x));  x = x + MLAW(LN(x))``.

    Shapes: (B, C, H, W) to the same.

    Cost: that of `FEM`, plus that of `MLAW` unless ``kernel == "none"``.

    Residual: it adds its own, around both parts.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads. It must divide ``dim`` and, without ``head_split``, be a multiple of
            4. The default is the count nearest to 8 whose heads are at least 4 channels wide.
        window_size: The side of a square attention window, in pixels.
        kernel: The type of attention: ``"softmax"`` for dot products, ``"additive"`` for efficient additive attention,
            or ``"none"`` for the ablation without attention.
        head_split: The numbers of heads for (rows, columns, windows). The default is a quarter, a quarter and half of
            ``num_heads``.
        mlp_ratio: The hidden width of the feature extraction module, as a multiple of ``dim``.
        attn_layer: Replaces `MLAW`, with its ``kernel`` and ``head_split``. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces `FEM`, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> MLAAB(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 8,
        kernel: Literal["softmax", "additive", "none"] = "softmax",
        head_split: Sequence[int] | None = None,
        mlp_ratio: float = 2.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_int("window_size", window_size)
        check_choice("kernel", kernel, [*HEAD_TYPES, "none"])
        factory = Factory(device=device, dtype=dtype)
        if kernel == "none" and attn_layer is not None:
            raise ValueError("kernel='none' removes the attention that attn_layer replaces; leave out one of them")
        offered: dict = {"window_size": window_size, **factory}
        if kernel != "none":
            offered["num_heads"] = count_heads(dim, num_heads, head_split, attn_layer)
        self.dim = dim
        self.norm1 = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
        fem = partial(FEM, mlp_ratio=mlp_ratio, act_layer=act_layer)
        self.fem = build_part("mlp_layer", mlp_layer, fem, dim, offered)
        self.attention: nn.Module | None = None
        if kernel != "none":
            self.norm2 = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
            mlaw = partial(MLAW, kernel=kernel, head_split=head_split)
            self.attention = build_part("attn_layer", attn_layer, mlaw, dim, offered)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the feature extraction module, and then the attention.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        x = x + self.fem(self.norm1(x))
        return x if self.attention is None else x + self.attention(self.norm2(x))
