"""The training checkpoint: one safetensors file, with the run's record in its metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from ..pretrained.tensors import read_safetensors, write_safetensors
from ..storage import atomic
from .recipe import MACHINE_KEYS, Recipe

FORMAT_VERSION = "1"
CHECKPOINT = "checkpoint.safetensors"


class Score(msgspec.Struct):
    step: int
    psnr: float


class Record(msgspec.Struct):
    """What a run is and how far it has come."""

    recipe: Recipe
    config: dict[str, Any]  # the network's, as in a saved model
    images: str  # a fingerprint of the training and validation files
    steps: int
    step: int = 0
    seconds: float = 0.0
    scores: list[Score] = []

    def best(self) -> Score:
        return max(self.scores, key=lambda score: score.psnr)


def save_checkpoint(path: Path, record: Record, state: Mapping[str, Tensor]) -> None:
    if not all(value.isfinite().all() for value in state.values()):
        raise ValueError(f"training diverged by step {record.step}; start again with a lower optimizer.lr")
    metadata = {"checkpoint_version": FORMAT_VERSION, "record": msgspec.json.encode(record).decode()}
    with atomic(path) as partial:
        write_safetensors(partial, state, metadata)


def load_checkpoint(path: Path) -> tuple[Record, dict[str, Tensor]]:
    state, metadata = read_safetensors(path)
    if "checkpoint_version" not in metadata:
        raise ValueError(f"{path}: not an attnlayers training checkpoint")
    if (version := metadata["checkpoint_version"]) != FORMAT_VERSION:
        raise ValueError(f"{path}: has checkpoint version {version!r}, not {FORMAT_VERSION}; upgrade attnlayers")
    try:
        return msgspec.json.decode(metadata.get("record", ""), type=Record), state
    except msgspec.DecodeError as error:
        raise ValueError(f"{path}: its record is damaged ({error})") from None


def differences(stored: Any, given: Any, key: str = "") -> list[str]:
    """Where two recipes differ, a line a key."""
    stored, given = (msgspec.json.decode(msgspec.json.encode(x)) for x in (stored, given))
    if isinstance(stored, dict) and isinstance(given, dict):
        names = sorted(stored.keys() | given.keys())
        return [line for n in names for line in differences(stored.get(n), given.get(n), f"{key}.{n}".lstrip("."))]
    return [] if stored == given or key in MACHINE_KEYS else [f"{key} was {stored!r} and is now {given!r}"]
