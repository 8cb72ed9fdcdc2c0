"""Choosing a device, sending data to it, and controlling the precision of its float32 arithmetic."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

CPU = torch.device("cpu")
DEVICE_VARIABLE = "ATTNLAYERS_DEVICE"
_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")  # Vega, and the RX 5000 and 6000


def preferred_device(name: str | torch.device) -> str | torch.device:
    """Replace ``"auto"`` by the device that ``ATTNLAYERS_DEVICE`` names, or else by a GPU if there is one."""
    if name != "auto":
        return name
    best = torch.accelerator.current_accelerator(check_available=True) or CPU
    return os.environ.get(DEVICE_VARIABLE) or best.type


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device of this name, or raise a ValueError if it cannot be used.

    If ``"auto"`` finds a GPU that cannot run a kernel, such as one that this PyTorch is not built for, it warns and
    returns the CPU.
    """
    preferred = preferred_device(name)
    try:
        probe = torch.ones(1, device=preferred)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = f"cannot use the device {str(preferred)!r}: {str(error).splitlines()[0]}"
        if name != "auto" or os.environ.get(DEVICE_VARIABLE):
            raise ValueError(problem) from None
        warnings.warn(f"Using the CPU, because torch {torch.__version__} {problem}", stacklevel=2)
        return CPU
    return probe.device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device is a GPU that computes in bfloat16. PyTorch's `is_bf16_supported` says so of all of AMD's."""
    if device.type != "cuda":
        return False
    if torch.version.hip:
        return not torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_WITHOUT_BF16)
    return torch.cuda.get_device_capability(device) >= (8, 0)


def has_tf32(device: torch.device) -> bool:
    """Whether the device is an NVIDIA GPU from Ampere on."""
    return has_fast_bf16(device) and not torch.version.hip


def has_own_memory(device: torch.device) -> bool:
    """Whether the device's tensors lie outside the host's memory. Apple's GPUs share the host's."""
    return device.type == "cuda"


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors on this device can take."""
    if not has_own_memory(device):
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for this error. The CPU and MPS allocators raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values to the device, without waiting for the work that is queued there."""
    return pinned(torch.as_tensor(values), device).to(device, non_blocking=device.type == "cuda")


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Put a tensor where a CUDA device can fetch it by itself. One with gaps would go through ordinary memory."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):
        return tensor.contiguous().pin_memory()


def synchronise(device: torch.device) -> None:
    """Wait until the device has finished all queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class _Flags(NamedTuple):
    """PyTorch's settings for float32 arithmetic. ``"ieee"`` is full precision."""

    cuda_matmul: str
    cpu_matmul: str
    convolution: str
    recurrent: str


_EXACT, _TF32 = _Flags("ieee", "ieee", "ieee", "ieee"), _Flags("tf32", "none", "tf32", "tf32")
_SWITCHES: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn,
)


class _OpenBlocks:
    """The `float32_precision` blocks that are open in all threads, and the flags that the first of them replaced."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.wanted: list[_Flags] = []
        self.users_flags = _EXACT

    def open(self, flags: _Flags) -> None:
        with self.lock:
            if not self.wanted:
                self.users_flags = _Flags(*(switch.fp32_precision for switch in _SWITCHES))
            self.wanted.append(flags)
            self._apply()

    def close(self, flags: _Flags) -> None:
        with self.lock:
            self.wanted.remove(flags)
            self._apply()

    def _apply(self) -> None:
        if self.wanted:
            _set_flags(_EXACT if _EXACT in self.wanted else _TF32)
        else:
            _set_flags(self.users_flags)


_blocks = _OpenBlocks()


@contextmanager
def float32_precision(*, tf32: bool) -> Iterator[None]:
    """Allow or forbid TF32 inside the block, and then restore the user's flags.

    By default, PyTorch rounds the factors of float32 convolutions on a GPU to 10 bits. The flags belong to the whole
    process, so where blocks of several threads overlap, one that forbids TF32 wins.
    """
    flags = _TF32 if tf32 else _EXACT
    _blocks.open(flags)
    try:
        yield
    finally:
        _blocks.close(flags)


def _set_flags(flags: _Flags) -> None:
    """PyTorch has an older and a newer set of flags, and raises an error where they disagree. So both are set."""
    older = "medium" if flags.cpu_matmul == "bf16" else "high" if flags.cuda_matmul == "tf32" else "highest"
    torch.set_float32_matmul_precision(older)
    torch.backends.cudnn.allow_tf32 = flags.convolution == "tf32"
    for switch, value in zip(_SWITCHES, flags, strict=True):
        switch.fp32_precision = value
