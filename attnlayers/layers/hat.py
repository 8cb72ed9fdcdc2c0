"""The blocks of the hybrid attention transformer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..checks import check_flags, check_int, check_number
from ..ops import channels_last
from .cab import CAB
from .drop_path import DropPath
from .factory import Device, Factory, conv3x3
from .feed_forward import build_feed_forward
from .norms import LayerNorm2d
from .slots import Slot, build_part
from .stack import Stack
from .window import OCA, WindowAttention, default_heads


class HAB(nn.Module):
    """The hybrid attention block: window attention and channel attention side by side, then an MLP.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437).

    Equation: ``n = LN(x);  x = x + WindowAttention(n) + cab_weight CAB(n);  x = x + MLP(LN(x))``.

    Shapes: (B, C, H, W) to the same.

    Cost: that of `WindowAttention`, plus that of `CAB` if ``use_cab``, plus ``2 mlp_ratio H W C^2``.

    Residual: it adds its own, around both parts.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        shift: Whether to move the windows down and right by half a window.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        compress_ratio: ``dim`` divided by the width between the two convolutions of the channel attention block.
        squeeze_factor: ``dim`` divided by the hidden width of the channel gate. If None, it is 30, but the gate gets at
            least 6 channels, since a narrower ReLU is often dead from the start.
        cab_weight: The factor on the output of the channel attention block.
        use_cab: If False, there is no channel attention block. This is an ablation.
        use_gate: If False, the channel attention block has no gate. This is an ablation.
        drop_path: The stochastic depth rate: the probability that, in training, a sample skips the attention. The MLP
            is skipped with the same probability.
        attn_layer: Replaces the window attention. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the MLP, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> HAB(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        shift: bool = False,
        mlp_ratio: float = 2.0,
        compress_ratio: float = 3,
        squeeze_factor: float | None = None,
        cab_weight: float = 0.01,
        use_cab: bool = True,
        use_gate: bool = True,
        drop_path: float = 0.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_number("cab_weight", cab_weight)
        check_number("drop_path", drop_path, 0, 1)
        check_flags(shift=shift, use_cab=use_cab)
        factory = Factory(device=device, dtype=dtype)
        offered = {"num_heads": default_heads(dim, num_heads), "window_size": window_size, "shift": shift, **factory}
        self.dim = dim
        self.norm = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
        self.attention = build_part("attn_layer", attn_layer, WindowAttention, dim, offered)
        self.cab: CAB | None = None
        if use_cab:
            self.cab = CAB(
                dim,
                compress_ratio=compress_ratio,
                squeeze_factor=squeeze_factor,
                use_gate=use_gate,
                act_layer=act_layer,
                **factory,
            )
        self.cab_weight = cab_weight
        self.feed_forward = build_feed_forward(dim, mlp_ratio, norm_layer, act_layer, mlp_layer, offered)
        self.drop_path = DropPath(drop_path)
        self.feed_forward_drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        """Apply window and channel attention, and then the MLP.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        n = self.norm(x)
        x = x + self.drop_path(self.attention(n))
        if self.cab is not None:
            x = x.add(self.cab(n), alpha=self.cab_weight)
        return x + self.feed_forward_drop_path(self.feed_forward(x))


class OCAB(nn.Module):
    """The overlapping cross-attention block.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437).

    Equation: ``x = x + OCA(LN(x));  x = x + MLP(LN(x))``.

    Shapes: (B, C, H, W) to the same.

    Cost: that of `OCA`, plus ``2 mlp_ratio H W C^2``.

    Residual: it adds its own, around both parts.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        overlap_ratio: How much wider the window of keys is than the window of queries, as a fraction of
            ``window_size``. The extra width must be an even number of pixels.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        attn_layer: Replaces the overlapping cross-attention. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the MLP, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> OCAB(64)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        overlap_ratio: float = 0.5,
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
        factory = Factory(device=device, dtype=dtype)
        offered = {"num_heads": default_heads(dim, num_heads), "window_size": window_size, **factory}
        self.dim = dim
        self.norm = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
        self.attention = build_part("attn_layer", attn_layer, partial(OCA, overlap_ratio=overlap_ratio), dim, offered)
        self.feed_forward = build_feed_forward(dim, mlp_ratio, norm_layer, act_layer, mlp_layer, offered)

    def forward(self, x: Tensor) -> Tensor:
        """Apply overlapping cross-attention, and then the MLP.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        x = x + self.attention(self.norm(x))
        return x + self.feed_forward(x)


class RHAG(nn.Module):
    """The residual hybrid attention group.

    Paper: Activating More Pixels in Image Super-Resolution Transformer (arXiv 2205.04437).

    Equation: ``y = x + conv3x3(OCAB(HABs(x)))``. Every second HAB is shifted, the first not.

    Shapes: (B, C, H, W) to the same.

    Cost: ``depth`` times that of `HAB`, plus that of `OCAB` if ``use_ocab``, plus ``9 H W C^2``.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        depth: The number of HABs.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        shift: Whether every second block has shifted windows.
        overlap_ratio: How much wider the window of keys is than the window of queries, as a fraction of
            ``window_size``. The extra width must be an even number of pixels.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        compress_ratio: ``dim`` divided by the width between the two convolutions of the channel attention block.
        squeeze_factor: ``dim`` divided by the hidden width of the channel gate. If None, it is 30, but the gate gets at
            least 6 channels, since a narrower ReLU is often dead from the start.
        cab_weight: The factor on the output of the channel attention block.
        use_cab: If False, there is no channel attention block. This is an ablation.
        use_gate: If False, the channel attention block has no gate. This is an ablation.
        use_ocab: If False, a group has no overlapping cross-attention block. This is an ablation.
        drop_path: The stochastic depth rate: one for all HABs, or a list with one for each.
        attn_layer: Replaces the window attention of each HAB. The OCAB keeps its own. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the MLP, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> RHAG(64, depth=2)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        depth: int = 6,
        num_heads: int | None = None,
        window_size: int = 16,
        shift: bool = True,
        overlap_ratio: float = 0.5,
        mlp_ratio: float = 2.0,
        compress_ratio: float = 3,
        squeeze_factor: float | None = None,
        cab_weight: float = 0.01,
        use_cab: bool = True,
        use_gate: bool = True,
        use_ocab: bool = True,
        drop_path: float | Sequence[float] = 0.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("depth", depth)
        check_flags(shift=shift, use_ocab=use_ocab)
        rates = drop_path if isinstance(drop_path, Sequence) else [drop_path] * depth
        if len(rates) != depth:
            raise ValueError(f"drop_path must be one rate or {depth}, not {len(rates)}")
        factory = Factory(device=device, dtype=dtype)
        both: dict = {"num_heads": num_heads, "window_size": window_size, "mlp_ratio": mlp_ratio, **factory}
        both |= {"norm_layer": norm_layer, "act_layer": act_layer, "mlp_layer": mlp_layer}
        self.dim = dim
        self.blocks = Stack(
            HAB(
                dim,
                shift=shift and index % 2 == 1,
                compress_ratio=compress_ratio,
                squeeze_factor=squeeze_factor,
                cab_weight=cab_weight,
                use_cab=use_cab,
                use_gate=use_gate,
                drop_path=rate,
                attn_layer=attn_layer,
                **both,
            )
            for index, rate in enumerate(rates)
        )
        self.overlap = Stack([OCAB(dim, overlap_ratio=overlap_ratio, **both)] if use_ocab else [])
        self.conv = conv3x3(dim, dim, factory)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the HABs, the OCAB and the convolution.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        return x + self.conv(self.overlap(self.blocks(x)))
