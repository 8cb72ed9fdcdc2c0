"""Linear attention with double normalisation, and the quadratic baseline that it replaces."""

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags, check_int, resolve_heads
from .layout import Device, Factory, to_map, to_tokens
from .parts import Linear


class LinearAttention(nn.Module):
    """Attention to a small learned memory, normalised over the pixels and then over the slots.

    Paper: Single Sample Generative Adversarial Network Based on Attention Using Linear Layers.

    Equation: for N pixels F, and memories L1 and L2 of S slots:

        a = softmax over the pixels of (F L1^T)
        A = a / (sum over the slots of a)
        y = F + A L2

    With several heads, which are our addition, each has its own share of the channels of F, L1 and L2.

    Shapes: (B, C, H, W) to the same.

    Cost: ``2 H W C S`` multiply-adds: linear in the pixels. It has second derivatives.

    Residual: it adds its own.

    Args:
        dim: Channels, C.
        num_slots: The size of the memories, S.
        num_heads: Must divide ``dim``.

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
        for memory, fan_in in ((self.key_memory, shape[2]), (self.value_memory, num_slots)):
            nn.init.uniform_(memory, -(fan_in**-0.5), fan_in**-0.5)

    def weights(self, x: Tensor) -> Tensor:
        """The attention map A of a (B, C, H, W) map, shaped (B, heads, H W, S). Each row sums to one."""
        return ops.memory_weights(_split(to_tokens(x, self.dim), self.num_heads), self.key_memory)

    def forward(self, x: Tensor) -> Tensor:
        return _merge(self.weights(x).to(self.value_memory.dtype) @ self.value_memory, x)

    def extra_repr(self) -> str:
        return f"{self.dim}, num_slots={self.key_memory.shape[1]}, num_heads={self.num_heads}"


class SelfAttention(nn.Module):
    """Dot-product attention of every pixel to every other: the quadratic baseline of `LinearAttention`.

    Paper: Single Sample Generative Adversarial Network Based on Attention Using Linear Layers.

    Equation: ``y = F + softmax(Q K^T) V``, where Q, K and V are linear maps of F without biases. As in the
    paper, the scores are not scaled and there is no output projection.

    Shapes: (B, C, H, W) to the same.

    Cost: ``3 H W C^2 + 2 (H W)^2 C`` multiply-adds. Memory is linear in the pixels, but quadratic for a second
    derivative.

    Residual: it adds its own.

    Args:
        dim: Channels, C.
        num_heads: Must divide ``dim``.
        simplified: Use F itself for Q, K and V, so that there are no parameters.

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
        self.qkv = None if simplified else Linear(dim, 3 * dim, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        tokens = to_tokens(x, self.dim)
        q, k, v = [tokens.contiguous()] * 3 if self.qkv is None else self.qkv(tokens).chunk(3, -1)
        return _merge(ops.self_attention(*(_split(each, self.num_heads) for each in (q, k, v))), x)

    def extra_repr(self) -> str:
        return f"{self.dim}, num_heads={self.num_heads}, simplified={self.qkv is None}"


def _split(tokens: Tensor, heads: int) -> Tensor:
    """From (B, H, W, C) to (B, heads, H W, d)."""
    return tokens.flatten(1, 2).unflatten(-1, (heads, -1)).transpose(1, 2)


def _merge(heads: Tensor, x: Tensor) -> Tensor:
    """Join (B, heads, H W, d) into a map like ``x``, and add ``x``."""
    return ops.add(x, to_map(heads.transpose(1, 2).flatten(2).contiguous().unflatten(1, x.shape[2:])))
