"""The hybrid attention transformer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from timm.layers import calculate_drop_path_rates
from torch import Tensor

from ..checks import check_number, floor
from ..layers.factory import Device, Factory
from ..layers.hat import RHAG
from ..layers.slots import Slot
from .key_layout import KeyLayout, Rules, State, ratio
from .registry import Settings, at_each_scale, register_model
from .transformer import Transformer, Upsampler, per_group
from .transformer_keys import (
    PERCEPTRON_WEIGHTS,
    frame_rules,
    from_recorded,
    infer_frame,
    offsets,
    recorded_shift,
    unreadable_frame,
    window_index,
)

VARIANTS: dict[str, Settings] = {
    "hat-s": {"dim": 144, "compress_ratio": 24, "squeeze_factor": 24},
    "hat": {},
    "hat-l": {"depths": [6] * 12},
}


@register_model("HAT", variants=at_each_scale(VARIANTS))
class HAT(Transformer):
    """The network of "Activating More Pixels in Image Super-Resolution Transformer" (arXiv 2205.04437).

    The defaults are those of ``hat-x4``.

    Args:
        scale: The upscaling factor. At 1, the network restores an image without enlarging it.
        in_chans: The number of channels of the image.
        dim: The number of feature channels.
        depths: The number of HABs in each residual group.
        num_heads: The number of attention heads: one count, or a list with one for each group. The default is 4 up to
            128 channels, 6 below 256, and then one for each 32 channels.
        window_size: The side of a square attention window, in pixels.
        shift: Whether every second block has shifted windows.
        overlap_ratio: How much wider the window of keys is than the window of queries, as a fraction of
            ``window_size``. The extra width must be an even number of pixels.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        compress_ratio: ``dim`` divided by the width between the two convolutions of the channel attention block.
        squeeze_factor: ``dim`` divided by the hidden width of the channel gate.
        cab_weight: The factor on the output of the channel attention block.
        use_cab: If False, there is no channel attention block. This is an ablation.
        use_gate: If False, the channel attention block has no gate. This is an ablation.
        use_ocab: If False, a group has no overlapping cross-attention block. This is an ablation.
        drop_path: The stochastic depth rate of the last block. It rises linearly from zero in the first.
        upsampler: ``"classical"`` is rounds of convolution and pixel shuffle. ``"direct"`` is one convolution and one
            pixel shuffle. ``"residual"``, for scale 1, is one convolution whose result is added to the input.
        subtract_mean: Whether to subtract DIV2K's mean colour from RGB images.
        mean: A value to subtract in place of that colour. Networks trained with neosr use 0.5.
        img_range: A factor on the centred image, which is undone at the end.
        attn_layer: Replaces the window attention of each HAB. The OCABs keep their own. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the MLP, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> HAT(scale=2, dim=24, depths=[2])(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 20, 26])
    """

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 180,
        depths: Sequence[int] = (6,) * 6,
        num_heads: int | Sequence[int] | None = None,
        window_size: int = 16,
        shift: bool = True,
        overlap_ratio: float = 0.5,
        mlp_ratio: float = 2.0,
        compress_ratio: float = 3,
        squeeze_factor: float = 30,
        cab_weight: float = 0.01,
        use_cab: bool = True,
        use_gate: bool = True,
        use_ocab: bool = True,
        drop_path: float = 0.1,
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
                overlap_ratio=overlap_ratio,
                mlp_ratio=mlp_ratio,
                compress_ratio=compress_ratio,
                squeeze_factor=squeeze_factor,
                cab_weight=cab_weight,
                use_cab=use_cab,
                use_gate=use_gate,
                use_ocab=use_ocab,
                drop_path=rates,
                attn_layer=attn_layer,
                norm_layer=norm_layer,
                act_layer=act_layer,
                mlp_layer=mlp_layer,
                **factory,
            )
            for rates, heads in zip(rates_of_groups, self.settings["num_heads"], strict=True)
        ]
        super().__init__(groups, factory)


def _infer(state: State) -> Settings:
    first = "layers.0.residual_group.blocks.0."
    frame = infer_frame(state, "layers.{}.residual_group.blocks.{}.", "attn.relative_position_bias_table")
    dim, window = frame["dim"], frame["window_size"]
    side = math.isqrt(len(state["layers.0.residual_group.overlap_attn.relative_position_bias_table"]))
    return frame | {
        "overlap_ratio": (side + 1 - 2 * window) / window,
        "mlp_ratio": len(state[first + "mlp.fc1.weight"]) / dim,
        "compress_ratio": ratio(dim, len(state[first + "conv_block.cab.0.weight"])),
        "squeeze_factor": ratio(dim, len(state[first + "conv_block.cab.3.attention.1.weight"])),
        "cab_weight": 0.01,
        "use_cab": True,
        "use_gate": True,
        "use_ocab": True,
        "drop_path": 0.1,
    }


def _rules(settings: Settings) -> Rules:
    return [
        *frame_rules(settings),
        (r"\.blocks\.", ".residual_group.blocks."),
        (r"\.overlap\.0\.(attention\.)?", ".residual_group.overlap_attn."),
        (r"\.attention\.", ".attn."),
        (r"feed_forward\.", ""),
        (r"\.cab\.compress\.", ".conv_block.cab.0."),
        (r"\.cab\.expand\.", ".conv_block.cab.2."),
        (r"\.cab\.gate\.fc1\.", ".conv_block.cab.3.attention.1."),
        (r"\.cab\.gate\.fc2\.", ".conv_block.cab.3.attention.3."),
    ]


def _extras(model: HAT) -> dict[str, Tensor]:
    window = model.settings["window_size"]
    keys = window + floor(window * model.settings["overlap_ratio"])
    overlapping = (window - keys + 1) * (window + keys) - offsets(window, keys)
    return {"relative_position_index_SA": window_index(window), "relative_position_index_OCA": overlapping}


def _rearrange(model: HAT, key: str, value: Tensor) -> Tensor:
    """The official OCA index runs backwards from ``M (S + 1)``, and wraps around where it is negative."""
    if not key.endswith("overlap.0.attention.bias_table"):
        return value
    start = model.settings["window_size"] * (math.isqrt(len(value)) + 1)
    return value if value.is_meta else value.flip(0).roll(start + 1, 0)


def _from_recorded(recorded: Mapping[str, Any], inferred: Settings) -> Settings:
    if "conv_scale" in recorded and "img_range" not in recorded:
        raise ValueError("its header is that of HAT-iLN, which has HAT's keys but other norms, and is not supported")
    shown = ("compress_ratio", "squeeze_factor", "overlap_ratio")
    return from_recorded(recorded, {"conv_scale": "cab_weight"}, shown) | recorded_shift(recorded, inferred)


def _unreadable(settings: Settings) -> list[str]:
    return unreadable_frame(settings) + ([] if settings["upsampler"] == "classical" else ["upsampler"])


HAT.official_layout = KeyLayout(
    marker="layers.0.residual_group.blocks.0.conv_block.cab.0.weight",
    infer=_infer,
    rules=_rules,
    extras=_extras,
    extra_keys="^relative_position_index_(SA|OCA)$",
    matrices=PERCEPTRON_WEIGHTS,
    rearrange=_rearrange,
    from_recorded=_from_recorded,
    unreadable=_unreadable,
)
