"""Stateless attention maths on channels-last tensors: maps are (B, H, W, C), or (B, H, W, heads, d)."""

from .additive import additive_context, headwise_linear
from .attention import attention, attention_backend
from .bands import in_bands, in_bands_of_tiles
from .dictionary import cosine_attention, pool_by_similarity
from .neighbourhoods import (
    COLUMNS,
    ROWS,
    WHOLE,
    Categories,
    HeadGroups,
    Overlapping,
    Tiles,
    map_heads,
    windows,
)
from .pointwise import add, linear, unit_norm, without_autocast
from .shift import shift_channels
from .whole import memory_weights, self_attention

__all__ = [
    "COLUMNS",
    "ROWS",
    "WHOLE",
    "Categories",
    "HeadGroups",
    "Overlapping",
    "Tiles",
    "add",
    "additive_context",
    "attention",
    "attention_backend",
    "cosine_attention",
    "headwise_linear",
    "in_bands",
    "in_bands_of_tiles",
    "linear",
    "map_heads",
    "memory_weights",
    "pool_by_similarity",
    "self_attention",
    "shift_channels",
    "unit_norm",
    "windows",
    "without_autocast",
]
