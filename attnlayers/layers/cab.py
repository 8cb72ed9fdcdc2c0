"""HAT's channel attention block."""

import torch
from timm.layers import SqueezeExcite
from torch import Tensor, nn

from ..checks import check_flags, check_int, check_number, floor
from ..ops import channels_last
from .factory import Device, Factory, conv3x3
from .slots import Slot, build_activation


class CAB(nn.Module):
    """The channel attention block: two convolutions, gated by their result's global mean.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437).

    Equation: ``h = conv3x3(GELU(conv3x3(x)));  y = h * sigmoid(W2 ReLU(W1 mean(h)))``.

    Shapes: (B, C, H, W) to the same.

    Cost: ``18 H W C max(C // compress_ratio, 1)`` multiply-adds, plus ``2 C G`` if ``use_gate``. The gate's width is
    ``G = max(C // squeeze_factor, 1) if squeeze_factor else max(C // 30, 6)``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        compress_ratio: ``dim`` divided by the width between the two convolutions of the channel attention block.
        squeeze_factor: ``dim`` divided by the hidden width of the channel gate. If None, it is 30, but the gate gets at
            least 6 channels, since a narrower ReLU is often dead from the start.
        use_gate: If False, the channel attention block has no gate. This is an ablation.
        act_layer: Replaces the GELU. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> CAB(64)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def __init__(
        self,
        dim: int,
        *,
        compress_ratio: float = 3,
        squeeze_factor: float | None = None,
        use_gate: bool = True,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_flags(use_gate=use_gate)
        factory = Factory(device=device, dtype=dtype)
        hidden = _narrowed(dim, "compress_ratio", compress_ratio)
        squeezed = max(dim // 30, 6) if squeeze_factor is None else _narrowed(dim, "squeeze_factor", squeeze_factor)
        self.dim = dim
        self.compress = conv3x3(dim, hidden, factory)
        self.act = build_activation(act_layer, nn.GELU, factory)
        self.expand = conv3x3(hidden, dim, factory)
        self.gate = _gate(dim, squeezed, factory) if use_gate else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the two convolutions and the channel gate.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, without a residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        return self.gate(self.expand(self.act(self.compress(channels_last(x, self.dim)))))


def _gate(dim: int, squeezed: int, factory: Factory) -> nn.Module:
    gate = SqueezeExcite(dim, rd_channels=squeezed, **factory)
    gate.act = nn.ReLU()  # timm's own overwrites its input, which a hook may have kept
    return gate


def _narrowed(dim: int, name: str, ratio: float) -> int:
    check_number(name, ratio, 1 / 16)
    return max(1, floor(dim / ratio))
