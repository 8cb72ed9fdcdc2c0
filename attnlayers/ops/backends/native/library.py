"""Choosing, loading and calling the compiled kernels. There is one library for each instruction set."""

import ctypes
import platform
import struct
import sys
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from ....torch_private import enable_amx, openmp_parallel

Arguments = Mapping[str, Tensor | float | None]


class InstructionSet(NamedTuple):
    title: str
    needs: tuple[str, ...]  # keys of torch.cpu.get_capabilities()
    levels: tuple[str, ...]  # the values of torch.backends.cpu.get_cpu_capability() that allow it; none means any
    has_bf16: bool = False


_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
INSTRUCTION_SETS = {  # the best comes first
    "amx": InstructionSet("AMX", (*_AVX512, "avx512_bf16", "amx_tile", "amx_bf16"), ("AVX512",), has_bf16=True),
    "avx512_bf16": InstructionSet("AVX-512 BF16", (*_AVX512, "avx512_bf16"), ("AVX512",), has_bf16=True),
    "avx512": InstructionSet("AVX-512", _AVX512, ("AVX512",)),
    "avx2": InstructionSet("AVX2", ("avx2", "fma3"), ("AVX512", "AVX2")),
    "neon": InstructionSet("NEON", (), ()),
}
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")  # every such processor has NEON
INTERFACE_VERSION = 5  # as in csrc/interface.h
_OUT_OF_MEMORY, _BAD_INDEX = 1, 3  # each a Status of csrc/interface.h
_ARGUMENT = "47sxPd"  # the layout of its Argument: a name that ends in a zero, an address and a number


class Library:
    """The kernels for one instruction set."""

    def __init__(self, name: str) -> None:
        """Raises an OSError that says why, if this machine cannot run them."""
        self.name, self.instruction_set = name, INSTRUCTION_SETS[name]
        capabilities, level = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
        if (name == "neon") != _IS_ARM or not all(capabilities.get(each) for each in self.instruction_set.needs):
            raise OSError("this processor does not have it")
        if self.instruction_set.levels and level not in self.instruction_set.levels:
            raise OSError(f"PyTorch is limited to {level}, for example by ATEN_CPU_CAPABILITY")
        if name == "amx" and not enable_amx():
            raise OSError("the operating system does not allow it")
        path = files(__package__) / f"kernels-{name}.{'dll' if sys.platform == 'win32' else 'so'}"
        if not path.is_file():
            raise OSError("its kernels were not built; reinstall attnlayers with g++ or clang++ present")
        kernels = ctypes.CDLL(str(path))
        if not hasattr(kernels, "attnlayers_has_interface") or not kernels.attnlayers_has_interface(INTERFACE_VERSION):
            raise OSError("its kernels were built for another version of attnlayers; reinstall attnlayers")
        self._run = kernels.attnlayers_run
        # The kernels run on PyTorch's OpenMP threads, which would otherwise spin on the cores that ours need.
        # Where PyTorch has none, they start their own.
        self._parallel = openmp_parallel()

    def run(self, kernel: str, arguments: Mapping[str, Tensor | float]) -> None:
        """Call a kernel, without the GIL."""
        fields: list[bytes | float] = []
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                fields += (name.encode(), value.data_ptr(), bytes_spanned(value))
            else:
                fields += (name.encode(), 0, value)
        packed, message = struct.pack(_ARGUMENT * len(arguments), *fields), ctypes.create_string_buffer(256)
        status = self._run(kernel.encode(), packed, len(arguments), self._parallel, message, len(message))
        raise_for_status(kernel, status, message.value.decode())


def bytes_spanned(tensor: Tensor) -> int:
    """From a tensor's first value to the end of its last. A kernel checks that it stays within them."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    )


def raise_for_status(kernel: str, status: int, message: str) -> None:
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"the {kernel} kernel ran out of memory")
    if status == _BAD_INDEX:
        raise ValueError(message)
    if status:
        raise RuntimeError(f"the {kernel} kernel failed: {message}")


def _load_best() -> tuple[Library | None, dict[str, str]]:
    reasons: dict[str, str] = {}
    for name in INSTRUCTION_SETS:
        try:
            return Library(name), reasons
        except OSError as error:
            reasons[name] = str(error)
    return None, reasons


# The library in use, and why each better one is not.
active, passed_over = _load_best()


def unavailable() -> str | None:
    """Why this installation cannot use the backend, if it cannot."""
    if active is not None:
        return None
    most_basic = "neon" if _IS_ARM else "avx2"
    return f"{INSTRUCTION_SETS[most_basic].title}: {passed_over.get(most_basic)}"


def run(kernel: str, arguments: Arguments, bf16: bool) -> None:
    """Call a kernel on PyTorch's number of threads. Arguments that are None are left out.

    The tensors must come from `maps` or `dense`, which check them. ``bf16`` lets large products round their factors
    to bfloat16, where the processor has such products.
    """
    if active is None:
        raise RuntimeError(f"the native backend cannot run: {unavailable()}")
    present = {name: value for name, value in arguments.items() if value is not None}
    present["threads"], present["bf16"] = torch.get_num_threads(), bf16
    active.run(kernel, present)
