"""The official layouts of HAT and ATD."""

import math

import torch
from torch import Tensor

from ...checks import floor
from ...models.network import Network
from ...models.upsamplers import TAIL_WIDTH
from .layout import Layout, Rules, Settings, State, count, ratio

_UNSUPPORTED = {
    "conv_after_body.0.weight": "the residual connection '3conv'",
    "conv_up1.weight": "the upsampler 'nearest+conv'",
    "absolute_pos_embed": "an absolute position embedding",
}


def _infer_frame(state: State, block: str, table: str) -> Settings:
    """The settings outside the blocks. ``block`` names block j of group i, and ``table`` its bias table."""
    for key, feature in _UNSUPPORTED.items():
        if key in state:
            raise ValueError(f"uses {feature}, which is not supported")
    if "conv_first.weight" in state and "norm.weight" in state and "conv_after_body.weight" not in state:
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


def _frame_rules(settings: Settings) -> Rules:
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


def _offsets(queries: int, keys: int) -> Tensor:
    """For each query and key of a window, ``(yq - yk) S + (xq - xk)``, where S is the table's side."""
    side = queries + keys - 1
    q, k = ((torch.arange(n)[:, None] * side + torch.arange(n)).flatten() for n in (queries, keys))
    return q[:, None] - k


def _window_index(window: int) -> dict[str, Tensor]:
    return {"relative_position_index_SA": _offsets(window, window) + (window - 1) * 2 * window}


def _infer_hat(state: State) -> Settings:
    first = "layers.0.residual_group.blocks.0."
    frame = _infer_frame(state, "layers.{}.residual_group.blocks.{}.", "attn.relative_position_bias_table")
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


def _hat_rules(settings: Settings) -> Rules:
    return [
        *_frame_rules(settings),
        (r"\.blocks\.", ".residual_group.blocks."),
        (r"\.overlap\.0\.(attention\.)?", ".residual_group.overlap_attn."),
        (r"\.attention\.", ".attn."),
        (r"feed_forward\.", ""),
        (r"\.cab\.compress\.", ".conv_block.cab.0."),
        (r"\.cab\.expand\.", ".conv_block.cab.2."),
        (r"\.cab\.gate\.fc1\.", ".conv_block.cab.3.attention.1."),
        (r"\.cab\.gate\.fc2\.", ".conv_block.cab.3.attention.3."),
    ]


def _hat_extras(model: Network) -> dict[str, Tensor]:
    window = model.settings["window_size"]
    keys = window + floor(window * model.settings["overlap_ratio"])
    overlapping = (window - keys + 1) * (window + keys) - _offsets(window, keys)
    return {**_window_index(window), "relative_position_index_OCA": overlapping}


def _rearrange_hat(model: Network, key: str, value: Tensor) -> Tensor:
    """The official OCA index runs backwards from ``M (S + 1)``, and wraps around where it is negative."""
    if not key.endswith("overlap.0.attention.bias_table"):
        return value
    start = model.settings["window_size"] * (math.isqrt(len(value)) + 1)
    return value if value.is_meta else value.flip(0).roll(start + 1, 0)


def _infer_atd(state: State) -> Settings:
    first = "layers.0.residual_group.layers.0."
    frame = _infer_frame(state, "layers.{}.residual_group.layers.{}.", "attn_win.relative_position_bias_table")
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


def _atd_rules(settings: Settings) -> Rules:
    return [
        *_frame_rules(settings),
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


def _atd_extras(model: Network) -> dict[str, Tensor]:
    marker = {} if model.settings["subtract_mean"] else {"no_norm": torch.zeros(1)}
    return {**_window_index(model.settings["window_size"]), **marker}


HAT = Layout(
    "HAT",
    marker="layers.0.residual_group.blocks.0.conv_block.cab.0.weight",
    infer=_infer_hat,
    rules=_hat_rules,
    hidden=("cab_weight", "img_range", "shift", "subtract_mean", "mean"),
    extras=_hat_extras,
    rearrange=_rearrange_hat,
)
ATD = Layout(
    "ATD",
    marker="layers.0.residual_group.td",
    infer=_infer_atd,
    rules=_atd_rules,
    hidden=("category_size", "img_range", "shift", "subtract_mean", "mean"),
    extras=_atd_extras,
    hint="; only the CVPR 2024 ATD is supported, and the authors' later journal version is another network",
)
