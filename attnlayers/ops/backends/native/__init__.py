"""The native CPU backend: C++ kernels for AVX-512, AVX2 and NEON, whose source is in ``csrc``."""

from .additive import additive_context, additive_obstacle
from .library import unavailable
from .linear import linear_attention, linear_obstacle
from .shift import shift_channels, shift_obstacle
from .softmax import attention, attention_obstacle

__all__ = [
    "additive_context",
    "additive_obstacle",
    "attention",
    "attention_obstacle",
    "linear_attention",
    "linear_obstacle",
    "shift_channels",
    "shift_obstacle",
    "unavailable",
]
