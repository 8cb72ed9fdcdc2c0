"""The native CPU backend: C++ kernels for AVX-512, AVX2 and NEON, whose source is in ``csrc``."""

from .library import unavailable
from .softmax import attention, attention_obstacle

__all__ = ["attention", "attention_obstacle", "unavailable"]
