"""Reading another program's checkpoint file safely, and finding the networks' weights in it."""

import json
import pickle
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .legacy_files import MAGIC, read_legacy
from .tensors import read_safetensors

_MAX_NESTING = 8
_MAX_ENTRIES = 1_000_000
_PROFILER_COUNTS = ("total_ops", "total_params")  # thop leaves these in every module
_AVERAGED = re.compile(r"(?<![a-z])(ema|EMA|swa)(?![a-z])|Ema")
_WRAPPED = re.compile(r"(?<![^.])_orig_mod\.")  # torch.compile adds this wherever it was applied
_FIRST_BYTES = {
    rb"\x08.\x12": "is an ONNX graph, and not a checkpoint; use the weights that it was exported from",
    rb"version https://git-lfs": "is a Git LFS pointer, and not the weights; run git lfs pull",
    rb"\s*<": "is a web page, and not the weights; download the file again",
    rb"7767517": "is an ncnn graph, and not a PyTorch checkpoint",
    rb"....\0\0\0\0{": "is a safetensors file; end its name in .safetensors",
}
# Trainers store their options and scores beside the weights. Objects of these classes are skipped, not built.
_OPTION_CLASSES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
)
# PyTorch's own reader builds these. In a file of its old format, they are skipped too.
_PLAIN_VALUES = ("_codecs.encode", "__builtin__.set", "collections.Counter", "torch.Size", "torch.device")
_OPTION_DICTIONARIES = (
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "easydict.EasyDict",
)


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # by their whole path through the file's dictionaries, joined by dots
    recorded: dict[str, Any]  # the network's settings, where the trainer wrote them down

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def prefixes_of(self, marker: str) -> list[str]:
        """Return the prefix of each network in the file that has this key."""
        return [key.removesuffix(marker) for key in self.tensors if f".{key}".endswith(f".{marker}")]

    def prefixes(self) -> list[str]:
        """Return each prefix at which a network might start, outermost first."""
        counts = Counter(key[: dot.end()] for key in self.tensors for dot in re.finditer(r"\.", key))
        inner = (prefix for prefix, count in counts.items() if count > 1 and not re.search(r"\.\d+\..", prefix))
        return ["", *sorted(inner, key=lambda prefix: prefix.count("."))]

    def network(self, path: Path, prefixes: Iterable[str]) -> dict[str, Tensor]:
        """The weights under one of these prefixes: the averaged ones if there are any, since they score best."""
        averaging = {prefix: len(_AVERAGED.findall(prefix)) for prefix in prefixes}
        if "ema_state_dict.steps" in self.tensors:  # mmengine swaps the live and the averaged weights when it saves
            averaging = {prefix: int(prefix.startswith("state_dict.")) for prefix in averaging}
        first, *rivals = (prefix for prefix, count in averaging.items() if count == max(averaging.values()))
        chosen = self.under(first)
        for rival in rivals:
            other = self.under(rival)
            if other.keys() != chosen.keys() or not all(value.equal(chosen[key]) for key, value in other.items()):
                raise ValueError(f"{path}: holds different networks under {first!r} and {rival!r}; save one alone")
        self._mention_siblings(path, first, tuple(averaging))
        if not averaging[first]:
            self._mention_unused_average(path, first)
        return chosen

    def _mention_unused_average(self, path: Path, prefix: str) -> None:
        """Some trainers keep the average as a list, or under other names, which does not tell which tensor is which."""
        for key, value in self.tensors.items():
            if value.ndim > 1 and not key.startswith(prefix) and (_AVERAGED.search(key) or "shadow" in key):
                used, unused = prefix.removesuffix("."), key.rpartition(".")[0] or key
                text = (
                    f"using the live weights under {used!r}, since the averaged ones under {unused!r} have other names"
                )
                warnings.warn(f"{path}: {text}", stacklevel=5)
                return

    def _mention_siblings(self, path: Path, prefix: str, copies: tuple[str, ...]) -> None:
        """Weights beside the network may be a discriminator's, or those of a larger network that holds this one."""
        parent = prefix[: prefix.rfind(".", 0, -1) + 1]
        others = (
            key for key in self.under(parent) if key.endswith(".weight") and not (parent + key).startswith(copies)
        )
        if siblings := sorted({parent + key.partition(".")[0] for key in others}):
            used = prefix.removesuffix(".")
            warnings.warn(f"{path}: using the network under {used!r}, without {', '.join(siblings[:4])}", stacklevel=5)


def read_checkpoint(path: Path) -> Checkpoint:
    content, header = read_safetensors(path) if path.suffix.lower() == ".safetensors" else (_unpickle(path), {})
    tensors = {}
    for count, (key, value) in enumerate(_flattened(content, "", _MAX_NESTING)):
        if count > _MAX_ENTRIES:
            raise ValueError(f"{path}: has over {_MAX_ENTRIES:,} entries")
        if isinstance(value, Tensor) and not key.endswith(_PROFILER_COUNTS):
            tensors[_WRAPPED.sub("", key)] = value
    if not tensors:
        raise ValueError(f"{path}: holds no weights")
    return Checkpoint(tensors, _recorded_settings(header))


def _flattened(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield prefix.removesuffix("."), content
    if depth and isinstance(content, Mapping | list | tuple):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)


def _recorded_settings(header: Mapping[str, str]) -> dict[str, Any]:
    """traiNNer-redux writes the constructor's arguments as JSON under the key ``metadata``."""
    try:
        settings = json.loads(header.get("metadata", "{}"))
    except ValueError:
        return {}  # another program's note
    return settings if isinstance(settings, dict) else {}


class _Skipped:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _unpickle(path: Path) -> Any:
    stand_ins = dict.fromkeys(_OPTION_CLASSES, _Skipped) | dict.fromkeys(_OPTION_DICTIONARIES, OrderedDict)
    allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(allowed):
        try:
            if file.peek().startswith(MAGIC):
                return read_legacy(file, stand_ins | dict.fromkeys(_PLAIN_VALUES, _Skipped))
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            file.seek(0)
            raise ValueError(f"{path}: {_cause(error, file.read(64))}") from None


def _cause(error: Exception, first_bytes: bytes) -> str:
    for pattern, cause in _FIRST_BYTES.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            return cause
    if "TorchScript" in str(error):
        return "is a TorchScript program, which is never run; save the network's state_dict()"
    if isinstance(error, pickle.UnpicklingError):
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            return f"holds pickled code ({code[1]}), which is never run"
        if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
            return "uses pickle protocol 4 or 5, which PyTorch cannot read safely; save it with torch.save's default"
    return "truncated, or not a PyTorch file"
