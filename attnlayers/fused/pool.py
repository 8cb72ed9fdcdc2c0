"""Large buffers that the fused blocks use again.

The C library hands large blocks of memory back to the system, and each new one is then faulted in page by page. That
can cost as much as a kernel's arithmetic.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 2**15  # floats; the C library keeps smaller blocks itself
_CACHE_LINE = 64


class _Shelf:
    """The free buffers, by their length, of calls on maps of one size."""

    def __init__(self, size: tuple[int, ...]) -> None:
        self.size = size
        self.free: defaultdict[int, list[np.ndarray]] = defaultdict(list)


class Pool:
    """It keeps only the buffers for the latest size of map, so it never holds much more than one call needs."""

    def __init__(self) -> None:
        self.shelf = _Shelf(())

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_pool, ()  # a copied or pickled twin takes no buffers along

    def lend(self, shape: Sequence[int], size: tuple[int, ...]) -> Tensor:
        """An empty tensor, whose memory comes back once nothing refers to it any more."""
        shelf, length = self.shelf, math.prod(shape)
        if shelf.size != size:
            shelf = self.shelf = _Shelf(size)
        try:
            buffer = shelf.free[length].pop()
        except IndexError:
            buffer = np.empty(length + _CACHE_LINE, np.float32)
        start = -buffer.ctypes.data % _CACHE_LINE // buffer.itemsize
        loan = buffer[start : start + length].reshape(shape)
        weakref.finalize(loan, _give_back, weakref.ref(shelf), length, buffer).atexit = False
        return torch.from_numpy(loan)


def _give_back(reference: "weakref.ref[_Shelf]", length: int, buffer: np.ndarray) -> None:
    if shelf := reference():
        shelf.free[length].append(buffer)


_pools: "weakref.WeakValueDictionary[str, Pool]" = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """The pool that `empty` uses. It lives as long as someone holds it, and each twin does."""
    return _pools.setdefault("shared", Pool())


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An empty float32 tensor, for a call on the (B, H, W, C) map ``like``."""
    pool = _pools.get("shared")
    if pool is None or math.prod(shape) < _SMALLEST:
        return like.new_empty(shape)
    return pool.lend(shape, tuple(like.shape[:3]))
