"""The native CPU backend: C++ kernels for AVX-512, AVX2 and NEON, whose source is in ``csrc``."""

from .library import unavailable
from .linear import linear_attention, linear_obstacle
from .softmax import attention, attention_obstacle

__all__ = ["attention", "attention_obstacle", "linear_attention", "linear_obstacle", "unavailable"]
