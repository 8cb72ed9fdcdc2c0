"""Memory for the fused blocks' large maps.

The C library hands large blocks back to the system, and each new one is then faulted in page by page. That can cost
half as much as a kernel's arithmetic.
"""

import ctypes
import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

WORKSPACE_FLOATS = 2**25  # the most that a thread keeps between calls: 134 MB
_HUGE_PAGES_FROM = 2**22  # bytes
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
_thread = threading.local()


def empty(shape: Sequence[int]) -> Tensor:
    """An ordinary float32 tensor. On Linux, a large one asks for huge pages, as NumPy's arrays do."""
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    if _madvise is not None and tensor.nbytes >= _HUGE_PAGES_FROM:
        start, end = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor


def workspace(length: int) -> Tensor:
    """At least this many floats, for one kernel alone. This thread's next workspace may be the same tensor."""
    if length > WORKSPACE_FLOATS:
        return empty([length])
    if not hasattr(_thread, "memory") or _thread.memory.numel() < length:
        _thread.memory = empty([length])
    return _thread.memory
