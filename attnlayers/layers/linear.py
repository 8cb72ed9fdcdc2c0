"""Linear attention with double normalisation, and the quadratic baseline that it replaces."""

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags, check_int, resolve_heads
from .factory import Device, Factory
from .layout import project_qkv


class LinearAttention(nn.Module):
    """Attention to a small learned memory, normalised over the pixels and then over the slots.

    Paper: Single Sample Generative Adversarial Network Based on Attention Using Linear Layers.

    Equation: for N pixels F, and memories L1 and L2 of S slots:

        a = softmax over the pixels of (F L1^T)
        A = a / (sum over the slots of a)
        y = F + A L2

    With several heads, which are our addition, each has its own share of the channels of F, L1 and L2.

    Shapes: (B, C, H, W) to the same.

    Cost: ``2 H W C S`` multiply-adds, where ``S = num_slots``: linear in the pixels. It has second derivatives.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        num_slots: The number of slots in each memory of linear attention, S.
        num_heads: The number of attention heads, which must divide ``dim``.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> LinearAttention(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_slots: int = 64,
        num_heads: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("num_slots", num_slots)
        self.dim, self.num_heads = dim, resolve_heads(dim, num_heads, usual=1)
        shape, factory = (self.num_heads, num_slots, dim // self.num_heads), Factory(device=device, dtype=dtype)
        self.key_memory = nn.Parameter(torch.empty(shape, **factory))  # L1
        self.value_memory = nn.Parameter(torch.empty(shape, **factory))  # L2
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        _, slots, width = self.key_memory.shape
        for memory, fan_in in ((self.key_memory, width), (self.value_memory, slots)):
            nn.init.uniform_(memory, -(fan_in**-0.5), fan_in**-0.5)

    def weights(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The attention map A of a (B, C, H, W) map, shaped (B, heads, H W, S). Each row sums to one."""
        heads = ops.split_heads(ops.to_tokens(x, self.dim), self.num_heads)
        return ops.doubly_normalised_weights(heads, self.key_memory, mask)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend to the learned memory.

        Args:
            x: A feature map, (B, C, H, W).
            mask: Booleans, (B, H, W). Pixels where it is False have no effect on the others.

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` or the mask has another shape.
        """
        tokens = ops.to_tokens(x, self.dim).contiguous()
        heads = ops.split_heads(tokens, self.num_heads)
        retrieved = ops.linear_attention(heads, self.key_memory, self.value_memory, mask=mask)
        return ops.to_map(tokens + ops.merge_heads(retrieved))

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"{self.dim}, num_slots={self.key_memory.shape[1]}, num_heads={self.num_heads}"


class SelfAttention(nn.Module):
    """Dot-product attention of every pixel to every other: the quadratic baseline of `LinearAttention`.

    Paper: Single Sample Generative Adversarial Network Based on Attention Using Linear Layers.

    Equation: ``y = F + softmax(Q K^T) V``, where Q, K and V are linear maps of F without biases. As in the
    paper, the scores are not scaled and there is no output projection.

    Shapes: (B, C, H, W) to the same.

    Cost: ``2 (H W)^2 C`` multiply-adds, plus ``3 H W C^2`` unless ``simplified``. Memory is linear in the pixels, but
    quadratic for a second derivative.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``.
        simplified: If True, F itself is Q, K and V, so the layer has no parameters.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> SelfAttention(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int = 1,
        simplified: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_flags(simplified=simplified)
        self.dim, self.num_heads = dim, resolve_heads(dim, num_heads, usual=1)
        self.qkv = None if simplified else nn.Linear(dim, 3 * dim, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Let every pixel attend to every other.

        Args:
            x: A feature map, (B, C, H, W).
            context: A map of any height and width, which gives the keys and values in place of ``x``.
            mask: Booleans over the keys, (B, H, W). Keys where it is False take no part.

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` or the mask has another shape.
        """
        x = ops.channels_last(x, self.dim)
        q, k, v = project_qkv(_three_copies if self.qkv is None else self.qkv, x, context, self.dim, self.num_heads)
        return x + ops.to_map(ops.merge_heads(ops.attention(q, k, v, ops.WHOLE, scale=1.0, mask=mask)))

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"{self.dim}, num_heads={self.num_heads}, simplified={self.qkv is None}"


def _three_copies(tokens: Tensor) -> Tensor:
    return torch.cat([tokens] * 3, -1)
