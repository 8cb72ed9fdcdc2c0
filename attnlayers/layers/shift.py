"""The shift convolution, and MLAAN's feature extraction module."""

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_int, hidden_width
from ..ops import to_map, to_tokens
from .factory import Device, Factory
from .slots import Slot, build_activation


class ShiftConv(nn.Module):
    """A 1x1 convolution that sees each pixel's four neighbours.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``y = conv1x1(shift(x))``. With ``g = C // 5``, the first four groups of ``g`` channels move
    one pixel left, right, up and down, zeros enter at the border, and the other channels stay.

    Shapes: (B, C, H, W) to (B, C', H, W), where C' is ``out_dim``.

    Cost: ``H W C C'`` multiply-adds, where ``C' = out_dim or C``.

    Residual: none.

    Args:
        dim: The number of input channels, C.
        out_dim: The number of output channels. The default is ``dim``.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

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
        """Shift the channels, and then mix them.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of shape (B, ``out_dim``, H, W).

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        return to_map(self.mix(ops.shift_channels(to_tokens(x, self.dim))))


class FEM(nn.Module):
    """The feature extraction module: a two-layer MLP of shift convolutions.

    Paper: Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network.

    Equation: ``y = ShiftConv(GELU(ShiftConv(x)))``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``2 mlp_ratio H W C^2`` multiply-adds.

    Residual: none.

    Args:
        dim: The number of channels, C.
        mlp_ratio: The hidden width, as a multiple of ``dim``. The paper gives none, so 2 is our choice.
        act_layer: Replaces the GELU. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> FEM(16)(torch.randn(1, 16, 5, 7)).shape
        torch.Size([1, 16, 5, 7])
    """

    def __init__(
        self,
        dim: int,
        *,
        mlp_ratio: float = 2.0,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = hidden_width(dim, mlp_ratio)
        factory = Factory(device=device, dtype=dtype)
        self.expand = ShiftConv(dim, hidden, **factory)
        self.act = build_activation(act_layer, nn.GELU, factory)
        self.reduce = ShiftConv(hidden, dim, **factory)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the two shift convolutions.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, without a residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        return self.reduce(self.act(self.expand(x)))
