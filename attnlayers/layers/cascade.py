"""CARN's residual blocks, and the cascade that joins any blocks."""

import torch
from torch import Tensor, nn

from ..checks import check_divides, check_flags, check_int
from ..ops import channels_last
from .factory import Device, Factory, conv3x3
from .slots import Builder, Slot, build_activation, build_part
from .stack import Stack


class ResidualBlock(nn.Module):
    """Two convolutions and a skip.

    Paper: Fast, Accurate, and Lightweight Super-Resolution with Cascading Residual Network (arXiv 1803.08664).

    Equation: ``y = ReLU(x + conv3x3(ReLU(conv3x3(x))))``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``18 H W C^2`` multiply-adds.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        act_layer: Replaces each ReLU. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> ResidualBlock(64)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def __init__(
        self, dim: int, *, act_layer: Slot = None, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        factory = Factory(device=device, dtype=dtype)
        self.dim = dim
        self.conv1 = conv3x3(dim, dim, factory)
        self.act1 = build_activation(act_layer, nn.ReLU, factory)
        self.conv2 = conv3x3(dim, dim, factory)
        self.act2 = build_activation(act_layer, nn.ReLU, factory)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the two convolutions.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        return self.act2(x + self.conv2(self.act1(self.conv1(x))))


class EfficientResidualBlock(nn.Module):
    """CARN-M's residual block, of grouped convolutions.

    Paper: Fast, Accurate, and Lightweight Super-Resolution with Cascading Residual Network (arXiv 1803.08664).

    Equation: ``y = ReLU(x + conv1x1(ReLU(gconv3x3(ReLU(gconv3x3(x))))))``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``(18 / groups + 1) H W C^2`` multiply-adds.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        groups: The number of groups in the 3x3 convolutions. It must divide ``dim``.
        act_layer: Replaces each ReLU. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> EfficientResidualBlock(64)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def __init__(
        self,
        dim: int,
        *,
        groups: int = 4,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_divides("groups", groups, dim)
        factory = Factory(device=device, dtype=dtype)
        self.dim = dim
        self.conv1 = conv3x3(dim, dim, factory, groups)
        self.act1 = build_activation(act_layer, nn.ReLU, factory)
        self.conv2 = conv3x3(dim, dim, factory, groups)
        self.act2 = build_activation(act_layer, nn.ReLU, factory)
        self.conv3 = nn.Conv2d(dim, dim, 1, **factory)
        self.act3 = build_activation(act_layer, nn.ReLU, factory)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the three convolutions.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        return self.act3(x + self.conv3(self.act2(self.conv2(self.act1(self.conv1(x))))))


class CascadingBlock(nn.Module):
    """A cascade: each step fuses the input and the outputs of all units so far.

    Paper: Fast, Accurate, and Lightweight Super-Resolution with Cascading Residual Network (arXiv 1803.08664).

    Equation: from ``h_0 = x``, ``u_i = U_i(h_(i-1))`` and ``h_i = ReLU(conv1x1([x, u_1, ..., u_i]))``. As in
    the official code, the list holds the units' outputs, not the fused values.

    Shapes: (B, C, H, W) to the same.

    Cost: ``n`` times that of `unit`, plus ``n (n + 3) / 2 H W C^2`` if ``cascade``, where ``n = depth``.

    Residual: none; the input reaches the output through the fusions.

    Args:
        dim: The number of channels, C.
        unit: What builds a unit from ``dim``: any layer's class or registered name, or for example ``lambda dim:
            HAB(dim, window_size=8)``.
        depth: The number of steps, n.
        shared: Whether one unit serves all steps, as in CARN-M.
        cascade: If False, the units are simply chained, without fusions. This is an ablation.
        act_layer: Replaces each ReLU, also in units that take an ``act_layer``. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> CascadingBlock(64, unit=EfficientResidualBlock)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def __init__(
        self,
        dim: int,
        *,
        unit: str | Builder = ResidualBlock,
        depth: int = 3,
        shared: bool = False,
        cascade: bool = True,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_int("depth", depth)
        check_flags(shared=shared, cascade=cascade)
        factory = Factory(device=device, dtype=dtype)
        offered = {**factory} if act_layer is None else {"act_layer": act_layer, **factory}
        steps = range(depth if cascade else 0)
        self.dim, self.depth = dim, depth
        self.units = Stack(build_part("unit", unit, ResidualBlock, dim, offered) for _ in range(1 if shared else depth))
        self.fusions = nn.ModuleList(nn.Conv2d((step + 2) * dim, dim, 1, **factory) for step in steps)
        self.after_fusions = nn.ModuleList(build_activation(act_layer, nn.ReLU, factory) for _ in steps)

    def forward(self, x: Tensor) -> Tensor:
        """Run the cascade.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            The last step's result, of the same shape.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        outputs = [x]
        for step in range(self.depth):
            x = self.units.call(self.units[step % len(self.units)], x)
            if self.fusions:
                outputs.append(x)
                x = self.after_fusions[step](self.fusions[step](torch.cat(outputs, 1)))
        return x
