"""The training checkpoint: one safetensors file, with the run's record in its metadata."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from torch import Tensor

from ..pretrained.catalogue import CATALOGUE
from ..pretrained.tensors import read_safetensors, write_safetensors
from ..storage import atomic
from .schemas import MACHINE_KEYS, GanRecipe, RestorationRecipe, schema_of

FORMAT_VERSION = "2"
CHECKPOINT = "checkpoint.safetensors"
CURVE = "curve.png"
PERFECT_PSNR = 100.0  # stands in for the infinite score of a flat image
# A checkpoint of version 0.3.0 or before records no mix for the real degradation. It was this one.
_UNRECORDED_MIX = {
    "resampling": {"bicubic": 2, "box": 1, "bilinear": 1},
    "blur": 0.5,
    "blur_sigma": [0.1, 0.5],
    "noise": 0.4,
    "noise_level": [1, 10],
    "grain": 0,
    "jpeg": 0.85,
    "jpeg_quality": [[40, 95]],
    "jpeg_subsampling": 0.9,
    "webp": 0,
}

AnyRecipe = TypeVar("AnyRecipe", RestorationRecipe, GanRecipe)


class ValidationPoint(msgspec.Struct):
    step: int
    psnr: float

    @classmethod
    def of(cls, step: int, psnr: float) -> "ValidationPoint":
        if math.isnan(psnr):
            raise ValueError(f"training diverged by step {step}; start again with a lower optimizer.lr")
        return cls(step, min(psnr, PERFECT_PSNR))


class Record(msgspec.Struct, Generic[AnyRecipe]):
    """What a run is and how far it has come."""

    recipe: AnyRecipe
    config: dict[str, Any]  # the model's, as in a saved model
    images: str  # a fingerprint of the training and validation files
    steps: int
    step: int = 0
    seconds: float = 0.0
    scores: list[ValidationPoint] = []
    validation_inputs: str = ""  # a fingerprint of the inputs that the scores were measured on
    optimizer: str = ""  # the class and settings of the caller's own
    origins: dict[
        str, str
    ] = {}  # fingerprints of what the run began with, where they are known. See `Run.check_origin`
    ancestors: list[str] = []  # of the starting weights and the teacher. See `ancestors_of`
    is_concluded: bool = False  # whether all results are written. From then on, they are the user's to change

    def best(self) -> ValidationPoint:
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
    if (version := metadata["checkpoint_version"]) not in ("1", FORMAT_VERSION):
        raise ValueError(f"{path}: has checkpoint version {version!r}, not {FORMAT_VERSION}; upgrade attnlayers")
    try:
        record = msgspec.json.decode(metadata.get("record", ""), type=Record[dict])  # type: ignore[type-var]
        if version == "1":
            _migrate_from_version_1(record, path.parent)
        return msgspec.structs.replace(record, recipe=msgspec.convert(record.recipe, schema_of(record.recipe))), state
    except msgspec.DecodeError as error:
        raise ValueError(f"{path}: its record is damaged ({error})") from None


def _migrate_from_version_1(record: Record, folder: Path) -> None:
    """The tensors are the same. The origins stay unknown, and a run was concluded if it wrote its last picture."""
    if record.recipe.get("data", {}).get("degradation") == "real":
        record.recipe.setdefault("real", _UNRECORDED_MIX)
    record.ancestors = [name for name in map(record.recipe.get, ("init", "teacher")) if name in CATALOGUE]
    last_picture = CURVE
    if schema_of(record.recipe) is GanRecipe:
        last_picture = f"stage-{record.steps // record.recipe['steps']}/contact-sheet.png"
    record.is_concluded = record.step == record.steps and (folder / last_picture).exists()


def differences(stored: RestorationRecipe | GanRecipe, given: RestorationRecipe | GanRecipe) -> list[str]:
    """Where two recipes differ in a way that changes a run, a line a key."""
    ignored = {*MACHINE_KEYS, *(stored.idle_keys().keys() & given.idle_keys().keys())}
    if "finish.fraction" in stored.idle_keys() and "finish.patch" in given.idle_keys():
        ignored.add("finish.fraction")  # neither has a finish that changes anything

    def compare(old: Any, new: Any, key: str) -> list[str]:
        if old == new or key in ignored:
            return []
        if isinstance(old, dict) and isinstance(new, dict):
            names = sorted(old.keys() | new.keys())
            return [line for n in names for line in compare(old.get(n), new.get(n), f"{key}.{n}".lstrip("."))]
        return [f"{key} was {old!r} and is now {new!r}"]

    if type(stored) is not type(given):  # no other key is comparable
        return compare(stored.model, given.model, "model")
    old, new = (msgspec.json.decode(msgspec.json.encode(each)) for each in (stored, given))
    return compare(old, new, "")
