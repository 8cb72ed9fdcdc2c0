"""Stateless attention maths on channels-last tensors: maps are (B, H, W, C), or (B, H, W, heads, d)."""

from .additive import headwise_linear
from .dictionary import cosine_attention, pool_by_similarity
from .linear_attention import doubly_normalised_weights
from .neighbourhoods import (
    COLUMNS,
    ROWS,
    WHOLE,
    Categories,
    HeadGroups,
    Overlapping,
    Tiles,
    map_heads,
    table_side,
    windows,
)
from .operations import additive_context, attention, shift_channels
from .precision import unit_norm, without_autocast
from .seam import attention_backend
from .tracing import fx_leaf, rearrange

__all__ = [
    "COLUMNS",
    "ROWS",
    "WHOLE",
    "Categories",
    "HeadGroups",
    "Overlapping",
    "Tiles",
    "additive_context",
    "attention",
    "attention_backend",
    "cosine_attention",
    "doubly_normalised_weights",
    "fx_leaf",
    "headwise_linear",
    "map_heads",
    "pool_by_similarity",
    "rearrange",
    "shift_channels",
    "table_side",
    "unit_norm",
    "windows",
    "without_autocast",
]
