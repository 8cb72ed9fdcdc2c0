"""Reading and checking the tensors of a weights file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..wording import counted


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its metadata."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            # Copies, so that nothing depends on the file once it is closed.
            return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path}: truncated, or not a safetensors file ({error})") from None


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a copy of each tensor, because the format cannot hold tensors that share memory."""
    copies = {key: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in tensors.items()}
    path.write_bytes(save(copies, metadata))


def check_tensors(source: object, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Refuse tensors whose names, shapes or values cannot be those of ``expected``."""
    for problem, keys in (
        ("unknown", [key for key in found if key not in expected]),
        ("missing", [key for key in expected if key not in found]),
    ):
        if keys:
            tensors = counted(len(keys), f"{problem} tensor")
            raise ValueError(f"{source}: does not fit the network: {tensors}, such as {keys[0]!r}")
    for key, value in found.items():
        if value.shape != expected[key].shape:
            shapes = f"{tuple(value.shape)}, not {tuple(expected[key].shape)}"
            raise ValueError(f"{source}: does not fit the network: {key!r} has shape {shapes}")
        if expected[key].is_floating_point() and not value.is_floating_point():
            raise ValueError(f"{source}: {key!r} holds {value.dtype}, not floating-point weights")
        if not value.float().isfinite().all():
            raise ValueError(f"{source}: {key!r} holds NaN or infinite values")
