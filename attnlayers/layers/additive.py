"""Efficient additive attention."""

from functools import partial

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import resolve_heads
from .factory import Device, Factory


class AdditiveHeads(nn.Module):
    """The heads of additive attention, before the output projection: (B, H, W, C) to the same."""

    def __init__(self, dim: int, groups: ops.HeadGroups, factory: Factory) -> None:
        super().__init__()
        self.groups = groups
        self.num_heads = heads = sum(count for count, _ in groups)
        width = dim // heads
        self.scale = width**-0.5
        self.query = nn.Linear(dim, dim, **factory)
        self.key = nn.Linear(dim, dim, **factory)
        self.pool = nn.Parameter(torch.empty(heads, width, **factory))  # w
        self.transform = nn.Parameter(torch.empty(heads, width, width, **factory))  # T
        self.transform_bias = nn.Parameter(torch.empty(heads, width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        bound = self.pool.shape[-1] ** -0.5
        nn.init.uniform_(self.pool, -1, 1)
        nn.init.uniform_(self.transform, -bound, bound)
        nn.init.zeros_(self.transform_bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map (B, H, W, C) tokens to the concatenated heads."""
        q, k = ops.split_heads(self.query(x), self.num_heads), ops.split_heads(self.key(x), self.num_heads)
        logits = (q * (self.pool * self.scale)).sum(-1, keepdim=True)
        context = ops.map_heads(partial(ops.additive_context, mask=mask), self.groups, q, k, logits)
        transformed = ops.headwise_linear(context, self.transform, self.transform_bias)
        return ops.merge_heads(ops.unit_norm(q) + transformed)


class EAA(nn.Module):
    """Efficient additive attention over the whole image, at a cost linear in its pixels.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: in each head of width d, with ``Q = X Wq`` and ``K = X Wk``:

        alpha = softmax over the tokens of (Q w / sqrt(d))
        out = Q / |Q| + T(K * sum_i alpha_i Q_i)

    ``w`` is a learned vector and ``T`` a linear map. The heads are concatenated and projected by ``Wo``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``3 H W C^2 + H W C d`` multiply-adds, where ``d = C / num_heads``, and O(H W C) elementwise.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is the count nearest to 8 whose
            heads are at least 4 channels wide.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> EAA(64)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = Factory(device=device, dtype=dtype)
        self.dim, self.num_heads = dim, resolve_heads(dim, num_heads, usual=8)
        self.heads = AdditiveHeads(dim, [(self.num_heads, ops.WHOLE)], factory)
        self.proj = nn.Linear(dim, dim, **factory)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply additive attention over the whole map.

        Args:
            x: A feature map, (B, C, H, W).
            mask: Booleans, (B, H, W). Pixels where it is False have no effect on the others.

        Returns:
            A map of the same shape, without a residual.

        Raises:
            ValueError: If ``x`` or the mask has another shape.
        """
        return ops.to_map(self.proj(self.heads(ops.to_tokens(x, self.dim), mask)))
