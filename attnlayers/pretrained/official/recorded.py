"""The settings that a trainer has recorded in a checkpoint of HAT or ATD, under the official code's names."""

from collections.abc import Mapping
from typing import Any

from .layout import Settings

_RENAMED = {
    "img_range": "img_range",
    "conv_scale": "cab_weight",
    "category_size": "category_size",
    "norm": "subtract_mean",
}
# The tensors show these, or they matter in training alone.
_NEEDLESS = {
    *("img_size", "patch_size", "in_chans", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "num_feat"),
    *("compress_ratio", "squeeze_factor", "overlap_ratio", "num_tokens", "reducted_dim", "convffn_kernel_size"),
    *("qkv_bias", "ape", "patch_norm", "scale", "upscale", "upsampler", "resi_connection"),
    *("drop_rate", "attn_drop_rate", "drop_path_rate", "use_checkpoint"),
}


def recorded_settings(recorded: Mapping[str, Any], inferred: Settings) -> Settings:
    """Our settings for what was recorded. Raises a ValueError if it describes another network with the same keys."""
    if "embed_dim" not in recorded:
        return {}
    if "conv_scale" in recorded and "img_range" not in recorded:
        raise ValueError("its header is that of HAT-iLN, which has HAT's keys but other norms, and is not supported")
    for key in recorded.keys() - _NEEDLESS - _RENAMED.keys():
        if recorded[key] not in (None, False):
            raise ValueError(f"was trained with {key}={recorded[key]!r}, which is not supported")
    settings = {ours: recorded[theirs] for theirs, ours in _RENAMED.items() if theirs in recorded and ours in inferred}
    is_hat = "cab_weight" in inferred  # whose official code does not shift the windows of images this small
    if is_hat and isinstance(size := recorded.get("img_size"), int):
        settings["shift"] = size > inferred["window_size"]
    return settings
