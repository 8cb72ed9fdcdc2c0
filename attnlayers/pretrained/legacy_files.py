"""Reading the checkpoints of PyTorch before 1.6, such as the official CARN's, which torch 2.16 no longer opens safely.

Such a file is five pickles: a magic number, a version, facts about the machine, the content, and the keys of its
storages. Each storage follows, as its length in eight bytes and its elements. The unpickler here knows a fixed list
of names, so nothing in the file can run.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


def read_legacy(file: BinaryIO, stand_ins: Mapping[str, type]) -> Any:
    """Return the file's content. ``stand_ins`` has a harmless class for each further name that it may use."""
    storages: dict[str, Tensor] = {}
    size = os.fstat(file.fileno()).st_size

    def tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *unused: Any) -> Tensor:
        return storage.as_strided(shape, strides, storage.storage_offset() + offset)

    known: dict[str, Any] = {**stand_ins, **_STORAGES, "collections.OrderedDict": OrderedDict}
    for name, build in (("tensor", tensor), ("tensor_v2", tensor), ("parameter", lambda data, *unused: data)):
        known[f"torch._utils._rebuild_{name}"] = build

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in known:
                raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
            return known[f"{module}.{name}"]

        def persistent_load(self, record: Any) -> Tensor:
            _, dtype, key, _device, length, view = record
            if key not in storages:
                if length * dtype.itemsize > size:
                    raise EOFError
                storages[key] = torch.empty(length, dtype=dtype, device="cpu")
            return storages[key] if view is None else storages[key].narrow(0, *view[1:])

    *_, content, keys = (Unpickler(file, encoding="latin1").load() for _ in range(5))
    for storage in map(storages.pop, keys):
        length, data = int.from_bytes(file.read(8), "little"), storage.view(torch.uint8).numpy()
        if length != len(storage) or file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise EOFError
    if storages:
        raise EOFError
    return content
