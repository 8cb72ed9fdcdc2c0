"""The adaptive token dictionary network."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.atd import ATDBlock
from ..layers.factory import Device, Factory
from ..layers.slots import Slot
from ..ops import fx_leaf
from .image_model import Tiling
from .key_layout import KeyLayout, Rules, State
from .registry import Settings, at_each_scale, register_model
from .transformer import Transformer, Upsampler, per_group, whole_windows
from .transformer_keys import frame_rules, from_recorded, infer_frame, unreadable_frame, window_index

_LIGHT_WIDTH = 48
VARIANTS: dict[str, Settings] = {
    "atd-light": {
        "dim": _LIGHT_WIDTH,
        "depths": [6] * 4,
        "num_tokens": 64,
        "reduced_dim": 8,
        "category_size": 128,
        "kernel_size": 7,
        "mlp_ratio": 1.0,
        "upsampler": "direct",
    },
    "atd": {},
}


@register_model("ATD", variants=at_each_scale(VARIANTS))
class ATD(Transformer):
    """The network of "Transcending the Limit of Local Window" (arXiv 2401.08209), as released at CVPR 2024.

    The defaults are those of ``atd-x4``.

    Args:
        scale: The upscaling factor. At 1, the network restores an image without enlarging it.
        in_chans: The number of channels of the image.
        dim: The number of feature channels.
        depths: The number of layers in each `ATDBlock`.
        num_heads: The number of attention heads: one count, or a list with one for each group. The default is 4 up to
            128 channels, 6 below 256, and then one for each 32 channels.
        window_size: The side of a square attention window, in pixels.
        shift: Whether every second layer has shifted windows.
        num_tokens: The number of tokens in the dictionary, M.
        reduced_dim: The width r of the queries and keys that compare pixels with dictionary tokens.
        category_size: The number of pixels in each group of category attention.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        kernel_size: The side of the MLP's depthwise convolution. It must be odd.
        use_tdca: If False, there is no dictionary, and so no TDCA, ADR or AC-MSA. This is an ablation.
        use_adr: If False, the dictionary is not refined. This is an ablation.
        use_acmsa: If False, there is no category attention. This is an ablation.
        upsampler: ``"classical"`` is rounds of convolution and pixel shuffle. ``"direct"`` is one convolution and one
            pixel shuffle. ``"residual"``, for scale 1, is one convolution whose result is added to the input.
        subtract_mean: Whether to subtract DIV2K's mean colour from RGB images.
        mean: A value to subtract in place of that colour. Networks trained with neosr use 0.5.
        img_range: A factor on the centred image, which is undone at the end.
        attn_layer: Replaces the window attention, and gets the normalised map. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the convolutional MLP, with its ``mlp_ratio``, ``kernel_size`` and activations.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> ATD(scale=2, dim=24, depths=[2])(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 20, 26])
    """

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 210,
        depths: Sequence[int] = (6,) * 6,
        num_heads: int | Sequence[int] | None = None,
        window_size: int = 16,
        shift: bool = True,
        num_tokens: int = 128,
        reduced_dim: int = 20,
        category_size: int = 256,
        mlp_ratio: float = 2.0,
        kernel_size: int = 5,
        use_tdca: bool = True,
        use_adr: bool = True,
        use_acmsa: bool = True,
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
        factory = Factory(device=device, dtype=dtype)
        self.settings |= per_group(dim, depths, num_heads)
        blocks = [
            ATDBlock(
                dim,
                depth=depth,
                num_heads=heads,
                window_size=window_size,
                shift=shift,
                num_tokens=num_tokens,
                reduced_dim=reduced_dim,
                category_size=category_size,
                mlp_ratio=mlp_ratio,
                kernel_size=kernel_size,
                use_tdca=use_tdca,
                use_adr=use_adr,
                use_acmsa=use_acmsa,
                attn_layer=attn_layer,
                norm_layer=norm_layer,
                act_layer=act_layer,
                mlp_layer=mlp_layer,
                **factory,
            )
            for depth, heads in zip(depths, self.settings["num_heads"], strict=True)
        ]
        super().__init__(blocks, factory)

    def stock_tiling(self) -> Tiling:
        """Return the tiling that suits the paper's parts."""
        frame = super().stock_tiling()
        return frame._replace(floats_per_pixel=frame.floats_per_pixel + 10 * self.settings["num_tokens"])

    def pad(self, image: Tensor) -> Tensor:
        """Extend the image at its bottom and right to whole windows."""
        return _mirror_to_windows(image, self.settings["window_size"])


@fx_leaf
def _mirror_to_windows(image: Tensor, window: int) -> Tensor:
    """Mirror the image about its bottom and right edges, so that the last pixel repeats, as the official ATD does."""
    for axis in (2, 3):
        positions, period = whole_windows(image, axis, window), 2 * image.shape[axis]
        folded = positions % positions.new_full((), period)  # ONNX export takes no symbolic number here
        image = image.index_select(axis, torch.minimum(folded, period - 1 - folded))
    return image


def _infer(state: State) -> Settings:
    first = "layers.0.residual_group.layers.0."
    frame = infer_frame(state, "layers.{}.residual_group.layers.{}.", "attn_win.relative_position_bias_table")
    return frame | {
        "num_tokens": len(state["layers.0.residual_group.td"]),
        "reduced_dim": len(state[first + "attn_atd.wq.weight"]),
        "category_size": 128 if frame["upsampler"] == "direct" else 256,
        "mlp_ratio": len(state[first + "convffn.fc1.weight"]) / frame["dim"],
        "kernel_size": state[first + "convffn.dwconv.depthwise_conv.0.weight"].shape[-1],
        "use_tdca": True,
        "use_adr": True,
        "use_acmsa": True,
        "subtract_mean": "no_norm" not in state,
    }


def _rules(settings: Settings) -> Rules:
    return [
        *frame_rules(settings),
        (r"\.blocks\.", ".residual_group.layers."),
        (r"\.dictionary$", ".residual_group.td"),
        (r"\.qkv\.", ".wqkv."),
        (r"\.window\.", ".attn_win."),
        (r"\.tdca\.([qkv])\w+\.", r".attn_atd.w\1."),
        (r"\.tdca\.sharpness", ".attn_atd.scale"),
        (r"\.acmsa\.", ".attn_aca."),
        (r"log_temperature", "logit_scale"),
        (r"feed_forward\.", "convffn."),
        (r"\.depthwise\.", ".dwconv.depthwise_conv.0."),
        (r"\.adr\.norm_", ".norm3."),
        (r"\.adr\.inertia", ".sigma"),
    ]


def _extras(model: ATD) -> dict[str, Tensor]:
    marker = {} if model.settings["subtract_mean"] else {"no_norm": torch.zeros(1)}
    return {"relative_position_index_SA": window_index(model.settings["window_size"]), **marker}


def _from_recorded(recorded: Mapping[str, Any], inferred: Settings) -> Settings:
    renamed = {"category_size": "category_size", "norm": "subtract_mean"}
    return from_recorded(recorded, renamed, shown=("num_tokens", "reducted_dim", "convffn_kernel_size"))


def _unreadable(settings: Settings) -> list[str]:
    """For a light tail at another width, spandrel assumes a category size of 256, and we assume 128."""
    is_unusual = settings["upsampler"] == "direct" and settings["dim"] != _LIGHT_WIDTH
    return unreadable_frame(settings) + (["upsampler", "dim", "category_size"] if is_unusual else [])


ATD.official_layout = KeyLayout(
    marker="layers.0.residual_group.td",
    infer=_infer,
    rules=_rules,
    extras=_extras,
    extra_keys="^(relative_position_index_SA|no_norm)$",
    from_recorded=_from_recorded,
    unreadable=_unreadable,
    hint="; only the CVPR 2024 ATD is supported, and the authors' later journal version is another network",
)
