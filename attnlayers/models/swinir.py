"""SwinIR, the baseline of MLAAN, HAT and ATD. Its blocks are HAT's without channel attention."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, ClassVar, Literal, get_args

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import calculate_drop_path_rates
from torch import Tensor, nn

from ..checks import check_choice, check_int, check_number
from ..layers.factory import Device, Factory, conv3x3
from ..layers.hat import RHAG
from ..layers.slots import Slot
from .image_model import Tiling
from .key_layout import KeyLayout, Rules, State, count
from .registry import Settings, at_each_scale, register_model
from .transformer import Transformer, per_group
from .transformer_keys import (
    PERCEPTRON_WEIGHTS,
    frame_rules,
    from_recorded,
    infer_frame,
    recorded_shift,
    unreadable_frame,
    window_index,
)
from .upsamplers import TAIL_WIDTH, in_full_precision

Upsampler = Literal["classical", "direct", "nearest+conv", "residual"]
Connection = Literal["1conv", "3conv"]

_SLOPE = 0.2
_JPEG_WINDOW = 7  # the official JPEG models have it, and an img_range of 255
_MASKED = -100.0

VARIANTS: dict[str, Settings] = {
    "swinir-light": {"dim": 60, "depths": [6] * 4, "num_heads": 6, "upsampler": "direct"},
    "swinir": {},
}
REAL_PHOTO: Settings = {
    "dim": 240,
    "depths": [6] * 9,
    "num_heads": 8,
    "upsampler": "nearest+conv",
    "connection": "3conv",
}


@register_model("SwinIR", variants={**at_each_scale(VARIANTS), "swinir-large-real-x4": REAL_PHOTO})
class SwinIR(Transformer):
    """The network of "SwinIR: Image Restoration Using Swin Transformer" (arXiv 2108.10257).

    The defaults are those of ``swinir-x4``, the classical model.

    Args:
        scale: The upscaling factor. At 1, the network restores an image without enlarging it.
        in_chans: The number of channels of the image.
        dim: The number of feature channels.
        depths: The number of blocks in each residual group.
        num_heads: The number of attention heads: one count, or a list with one for each group. The default is 4 up to
            128 channels, 6 below 256, and then one for each 32 channels.
        window_size: The side of a square attention window, in pixels.
        shift: Whether every second block has shifted windows.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        drop_path: The stochastic depth rate of the last block. It rises linearly from zero in the first.
        connection: What ends each group and the body. ``"1conv"`` is one 3x3 convolution, and ``"3conv"`` is three
            convolutions through a quarter of the width.
        upsampler: ``"classical"`` is rounds of convolution and pixel shuffle. ``"direct"`` is one convolution and one
            pixel shuffle. ``"residual"``, for scale 1, is one convolution whose result is added to the input.
            ``"nearest+conv"`` is for real photos at x2 or x4.
        subtract_mean: Whether to subtract DIV2K's mean colour from RGB images.
        mean: A value to subtract in place of that colour. Networks trained with neosr use 0.5.
        img_range: A factor on the centred image, which is undone at the end.
        attn_layer: Replaces the window attention. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the MLP, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> SwinIR(scale=2, dim=24, depths=[2])(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 20, 26])
    """

    upsamplers: ClassVar[tuple[str, ...]] = get_args(Upsampler)

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 180,
        depths: Sequence[int] = (6,) * 6,
        num_heads: int | Sequence[int] | None = None,
        window_size: int = 8,
        shift: bool = True,
        mlp_ratio: float = 2.0,
        drop_path: float = 0.1,
        connection: Connection = "1conv",
        upsampler: Upsampler = "classical",
        subtract_mean: bool = True,
        mean: float | None = None,
        img_range: float = 1.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_number("drop_path", drop_path, 0, 1)
        check_choice("connection", connection, get_args(Connection))
        check_int("dim", dim, 4)
        factory = Factory(device=device, dtype=dtype)
        self.settings |= per_group(dim, depths, num_heads)
        rates_of_groups: Any = calculate_drop_path_rates(drop_path, list(depths), stagewise=True)
        groups = [
            RHAG(
                dim,
                depth=len(rates),
                num_heads=heads,
                window_size=window_size,
                shift=shift,
                mlp_ratio=mlp_ratio,
                use_cab=False,
                use_ocab=False,
                drop_path=rates,
                attn_layer=attn_layer,
                norm_layer=norm_layer,
                act_layer=act_layer,
                mlp_layer=mlp_layer,
                **factory,
            )
            for rates, heads in zip(rates_of_groups, self.settings["num_heads"], strict=True)
        ]
        if connection == "3conv":
            for group in groups:
                group.add_module("conv", self.make_conv(dim, factory))
        super().__init__(groups, factory)

    def make_conv(self, dim: int, factory: Factory) -> nn.Module:
        """Build the convolutions that end a group or the body."""
        if self.settings["connection"] == "1conv":
            return super().make_conv(dim, factory)
        narrow = dim // 4
        return nn.Sequential(
            conv3x3(dim, narrow, factory),
            nn.LeakyReLU(_SLOPE),
            nn.Conv2d(narrow, narrow, 1, **factory),
            nn.LeakyReLU(_SLOPE),
            conv3x3(narrow, dim, factory),
        )

    def make_tail(self, dim: int, factory: Factory) -> nn.Module:
        """Build the upsampler."""
        if self.settings["upsampler"] == "nearest+conv":
            return NearestUpsampler(dim, self.in_chans, self.scale, factory)
        return super().make_tail(dim, factory)

    def stock_tiling(self) -> Tiling:
        """Return the tiling that suits the paper's parts."""
        frame = super().stock_tiling()
        tail = 5 * TAIL_WIDTH * self.scale**2 if self.settings["upsampler"] == "nearest+conv" else 0
        return frame._replace(floats_per_pixel=frame.floats_per_pixel + tail)


class NearestUpsampler(nn.Module):
    """The tail for real photos. Repeating pixels, unlike shuffling them, leaves no chequered pattern."""

    def __init__(self, dim: int, out_chans: int, scale: int, factory: Factory) -> None:
        super().__init__()
        if scale not in (2, 4):
            raise ValueError(f"upsampler='nearest+conv' enlarges by 2 or 4, not by {scale}")
        self.narrow = conv3x3(dim, TAIL_WIDTH, factory)
        self.doublings = nn.ModuleList(conv3x3(TAIL_WIDTH, TAIL_WIDTH, factory) for _ in range(scale // 2))
        self.refine = conv3x3(TAIL_WIDTH, TAIL_WIDTH, factory)
        self.image = conv3x3(TAIL_WIDTH, out_chans, factory)

    def forward(self, x: Tensor) -> Tensor:
        """Turn features into the enlarged image."""
        x = F.leaky_relu(self.narrow(x))
        for conv in self.doublings:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2.0, mode="nearest")), _SLOPE)
        return in_full_precision(self.image, F.leaky_relu(self.refine(x), _SLOPE))


def _infer(state: State) -> Settings:
    block, supported = "layers.{}.residual_group.blocks.{}.", ("conv_after_body.0.weight", "conv_up1.weight")
    settings = infer_frame(state, block, "attn.relative_position_bias_table", supported)
    if doublings := count(state, "conv_up{}.weight", start=1):
        settings |= {"upsampler": "nearest+conv", "scale": 2**doublings}
    return settings | {
        "mlp_ratio": len(state[block.format(0, 0) + "mlp.fc1.weight"]) / settings["dim"],
        "drop_path": 0.1,
        "connection": "3conv" if "conv_after_body.0.weight" in state else "1conv",
        "img_range": 255.0 if settings["window_size"] == _JPEG_WINDOW else 1.0,
    }


def _rules(settings: Settings) -> Rules:
    return [
        *((rf"^tail\.doublings\.{index}\.", f"conv_up{index + 1}.") for index in range(2)),
        (r"^tail\.refine\.", "conv_hr."),
        *frame_rules(settings),
        (r"\.blocks\.", ".residual_group.blocks."),
        (r"\.attention\.", ".attn."),
        (r"feed_forward\.", ""),
    ]


def _extras(model: SwinIR) -> dict[str, Tensor]:
    window, extras = model.settings["window_size"], {}
    for group, depth in enumerate(model.settings["depths"]):
        for index in range(depth):
            block = f"layers.{group}.residual_group.blocks.{index}."
            extras[block + "attn.relative_position_index"] = window_index(window)
            if index % 2:
                extras[block + "attn_mask"] = _shift_mask(window, windows_a_side=8)
    return extras


def _shift_mask(window: int, windows_a_side: int) -> Tensor:
    """The official code rolls the map, and so must hide the pixels of a window that came from its other side."""
    side = window * windows_a_side
    regions = torch.zeros(side, side)
    spans = (slice(0, -window), slice(-window, -(window // 2)), slice(-(window // 2), None))
    for label, (rows, columns) in enumerate(product(spans, spans)):
        regions[rows, columns] = label
    labels = rearrange(regions, "(rows y) (columns x) -> (rows columns) (y x)", y=window, x=window)
    return (labels[:, None] != labels[:, :, None]) * _MASKED


def _from_recorded(recorded: Mapping[str, Any], inferred: Settings) -> Settings:
    return from_recorded(recorded, {}) | recorded_shift(recorded, inferred)


SwinIR.official_layout = KeyLayout(
    marker="layers.0.residual_group.blocks.0.attn.relative_position_bias_table",
    unless=("layers.0.residual_group.blocks.0.conv_block.cab.0.weight",),
    infer=_infer,
    rules=_rules,
    extras=_extras,
    extra_keys=r"\.(attn\.relative_position_index|attn_mask)$",
    matrices=PERCEPTRON_WEIGHTS,
    from_recorded=_from_recorded,
    unreadable=unreadable_frame,
)
