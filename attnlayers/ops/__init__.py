"""Stateless attention maths on channels-last tensors: maps are (B, H, W, C), or (B, H, W, heads, d)."""

from .additive import headwise_linear
from .channels import channel_attention
from .dictionary import cosine_attention, pool_by_similarity
from .double_normalisation import doubly_normalised_weights
from .groups import Groups
from .layout import HeadGroups, channels_last, map_heads, merge_heads, split_heads, split_qkv, to_map, to_tokens
from .masks import zero_masked
from .neighbourhoods import (
    COLUMNS,
    ROWS,
    WHOLE,
    Categories,
    Neighbourhood,
    Overlapping,
    Sliding,
    Tiles,
    table_rows,
    windows,
)
from .operations import additive_context, attention, linear_attention, shift_channels
from .precision import unit_norm, without_autocast
from .seam import attention_backend
from .tracing import fx_leaf, rearrange

__all__ = [
    "COLUMNS",
    "ROWS",
    "WHOLE",
    "Categories",
    "Groups",
    "HeadGroups",
    "Neighbourhood",
    "Overlapping",
    "Sliding",
    "Tiles",
    "additive_context",
    "attention",
    "attention_backend",
    "channel_attention",
    "channels_last",
    "cosine_attention",
    "doubly_normalised_weights",
    "fx_leaf",
    "headwise_linear",
    "linear_attention",
    "map_heads",
    "merge_heads",
    "pool_by_similarity",
    "rearrange",
    "shift_channels",
    "split_heads",
    "split_qkv",
    "table_rows",
    "to_map",
    "to_tokens",
    "unit_norm",
    "windows",
    "without_autocast",
    "zero_masked",
]
