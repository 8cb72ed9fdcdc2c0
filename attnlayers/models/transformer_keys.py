"""What the official key layouts of the window transformers share."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .key_layout import Rules, State, count
from .registry import Settings
from .upsamplers import TAIL_WIDTH

PERCEPTRON_WEIGHTS = r"mlp\.fc\d\.weight"

# Recorded settings that the tensors show, or that matter in training alone.
_NEEDLESS = {
    *("img_size", "patch_size", "in_chans", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "num_feat"),
    *("qkv_bias", "ape", "patch_norm", "scale", "upscale", "upsampler", "resi_connection"),
    *("drop_rate", "attn_drop_rate", "drop_path_rate", "use_checkpoint"),
}
_UNSUPPORTED = {
    "conv_after_body.0.weight": "the residual connection '3conv'",
    "conv_up1.weight": "the upsampler 'nearest+conv'",
    "absolute_pos_embed": "an absolute position embedding",
}


def infer_frame(state: State, block: str, table: str, supported: Collection[str] = ()) -> Settings:
    """The settings outside the blocks. ``block`` names block j of group i, and ``table`` its bias table.

    ``supported`` lists the keys of optional features that the caller's family has.
    """
    for key, feature in _UNSUPPORTED.items():
        if key in state and key not in supported:
            raise ValueError(f"uses {feature}, which is not supported")
    if (
        "conv_first.weight" in state
        and "norm.weight" in state
        and not any(key.startswith("conv_after_body.") for key in state)
    ):
        raise ValueError("uses the residual connection 'identity', which is not supported")
    dim, in_chans = state["conv_first.weight"].shape[:2]
    if "conv_before_upsample.0.weight" in state:
        if (width := len(state["conv_before_upsample.0.weight"])) != TAIL_WIDTH:
            raise ValueError(f"its upsampler is {width} channels wide (num_feat); only {TAIL_WIDTH} is supported")
        rounds = [state[f"upsample.{2 * n}.weight"] for n in range(count(state, "upsample.{}.weight", step=2))]
        upsampler, scale = "classical", math.prod(math.isqrt(len(weight) // width) for weight in rounds)
    elif "upsample.0.weight" in state:
        upsampler, scale = "direct", math.isqrt(len(state["upsample.0.weight"]) // in_chans)
    else:
        upsampler, scale = "residual", 1
    groups = range(count(state, block.format("{}", 0) + table))
    tables = [state[block.format(group, 0) + table] for group in groups]
    return {
        "scale": scale,
        "in_chans": in_chans,
        "dim": dim,
        "depths": [count(state, block.format(group, "{}") + table) for group in groups],
        "num_heads": [each.shape[1] for each in tables],
        "window_size": (math.isqrt(len(tables[0])) + 1) // 2,
        "shift": True,
        "upsampler": upsampler,
        "subtract_mean": True,
        "mean": None,
        "img_range": 1.0,
    }


def frame_rules(settings: Settings) -> Rules:
    return [
        (r"^head\.", "conv_first."),
        (r"^norm_in\.", "patch_embed.norm."),
        (r"^norm_out\.", "norm."),
        (r"^conv\.", "conv_after_body."),
        (r"^tail\.narrow\.", "conv_before_upsample.0."),
        *((rf"^tail\.rounds\.{index}\.", f"upsample.{2 * index}.") for index in range(4)),
        (r"^tail\.image\.", "conv_last."),
        (r"^tail\.", "upsample.0." if settings["upsampler"] == "direct" else "conv_last."),
        (r"^groups\.", "layers."),
        (r"(\d)\.norm\.", r"\1.norm1."),
        (r"feed_forward\.norm\.", "norm2."),
        (r"bias_table$", "relative_position_bias_table"),
    ]


def offsets(queries: int, keys: int) -> Tensor:
    """For each query and key of a window, ``(yq - yk) S + (xq - xk)``, where S is the table's side."""
    side = queries + keys - 1
    q, k = ((torch.arange(n)[:, None] * side + torch.arange(n)).flatten() for n in (queries, keys))
    return q[:, None] - k


def window_index(window: int) -> Tensor:
    """The bias table's row for each query and key of a window."""
    return offsets(window, window) + (window - 1) * 2 * window


def unreadable_frame(settings: Settings) -> list[str]:
    """The settings of the frame that other programs cannot tell from the tensors, and every ablation."""
    lost = [key for key, value in settings.items() if key.startswith("use_") and not value]
    if settings["upsampler"] == "classical" and settings["scale"] not in (1, 2, 3, 4, 8, 16):
        lost.append("scale")
    if settings["window_size"] >= 64:  # readers assume training on 64 pixels, and then switch shifting off
        lost.append("window_size")
    return lost


def from_recorded(recorded: Mapping[str, Any], renamed: Mapping[str, str], shown: Collection[str] = ()) -> Settings:
    """Our settings for those that a trainer has recorded, under the official code's names.

    ``renamed`` has our name for each of a family's own, and ``shown`` those that its tensors show. Any other one may
    mean another network with the same keys, and raises a ValueError.
    """
    if "embed_dim" not in recorded:
        return {}
    renamed = {"img_range": "img_range", **renamed}
    for key in recorded.keys() - _NEEDLESS - renamed.keys() - set(shown):
        if recorded[key] not in (None, False):
            raise ValueError(f"was trained with {key}={recorded[key]!r}, which is not supported")
    return {ours: recorded[theirs] for theirs, ours in renamed.items() if theirs in recorded}


def recorded_shift(recorded: Mapping[str, Any], inferred: Settings) -> Settings:
    """Swin's code does not shift the windows if it was told of images no larger than one."""
    size = recorded.get("img_size")
    return {"shift": size > inferred["window_size"]} if isinstance(size, int) else {}
