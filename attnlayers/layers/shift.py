"""The shift convolution, and MLAAN's feature extraction module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..checks import check_int, hidden_width
from .layout import Device, to_map, to_tokens


class ShiftConv(nn.Module):
    """A 1x1 convolution that sees each pixel's four neighbours.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``y = conv1x1(shift(x))``. With ``g = C // 5``, the first four groups of ``g`` channels move
    one pixel left, right, up and down, zeros enter at the border, and the other channels stay.

    Shapes: (B, C, H, W) to (B, C', H, W), where C' is ``out_dim``.

    Cost: ``H W C C'`` multiply-adds.

    Residual: none.

    Args:
        dim: Input channels, C.
        out_dim: Output channels. The default is ``dim``.

    Examples:
        >>> ShiftConv(16, 32)(torch.randn(1, 16, 5, 7)).shape
        torch.Size([1, 32, 5, 7])
    """

    def __init__(
        self, dim: int, out_dim: int | None = None, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        out_dim = dim if out_dim is None else out_dim
        check_int("dim", dim)
        check_int("out_dim", out_dim)
        self.dim = dim
        self.mix = nn.Linear(dim, out_dim, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return to_map(self.mix(ops.shift_channels(to_tokens(x, self.dim))))


class FEM(nn.Module):
    """The feature extraction module: a two-layer perceptron of shift convolutions.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``y = ShiftConv(GELU(ShiftConv(x)))``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``2 r H W C^2`` multiply-adds, where r is ``mlp_ratio``.

    Residual: none.

    Args:
        dim: Channels, C.
        mlp_ratio: The hidden width over ``dim``. The paper gives none; 2 is our choice.

    Examples:
        >>> FEM(16)(torch.randn(1, 16, 5, 7)).shape
        torch.Size([1, 16, 5, 7])
    """

    def __init__(
        self, dim: int, *, mlp_ratio: float = 2.0, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        hidden = hidden_width(dim, mlp_ratio)
        self.expand = ShiftConv(dim, hidden, device=device, dtype=dtype)
        self.reduce = ShiftConv(hidden, dim, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(F.gelu(self.expand(x)))
