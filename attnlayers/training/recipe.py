"""The recipe: everything that decides a training run, read strictly from TOML."""

import math
import tomllib
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..checks import suggest

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
BelowOne = Annotated[float, Meta(ge=0, lt=1)]
Loss = Literal["l1", "l2"]
MACHINE_KEYS = ("compile", "checkpointing", "accumulate", "workers")  # they change only rounding, so a resume may


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Data(Table, frozen=True):
    patch: Count = 48
    batch: Count = 16
    draws: Count = 1
    permute_colours: bool = False
    degradation: Literal["bicubic", "real"] = "bicubic"
    scales: tuple[Count, ...] = ()
    skip_small: bool = False


class Optimizer(Table, frozen=True):
    kind: Literal["adam", "muon"] = "adam"
    lr: Positive = 2e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    weight_decay: Fraction = 0.0
    clip: Positive | None = None


class Schedule(Table, frozen=True):
    """Each value is a fraction of the run, so that a schedule fits any number of steps."""

    warmup: Fraction = 0.0
    milestones: tuple[Fraction, ...] = ()
    decay: Fraction = 0.0

    def factor(self, step: int, steps: int) -> float:
        """The multiple of the learning rate for the step of this index."""
        rise = min(1, (step + 1) / max(self.warmup * steps, 1))
        fall = min(1, (steps - step) / max(self.decay * steps, 1))
        return min(rise, fall) * 0.5 ** sum(step >= round(at * steps) for at in self.milestones)


class Finish(Table, frozen=True):
    """What changes for the last part of the run."""

    fraction: Fraction = 0.0
    patch: Count | None = None
    batch: Count | None = None
    loss: Loss | None = None


class Phase(Table, frozen=True):
    data: Data
    loss: Loss


class Recipe(Table, frozen=True):
    model: str | None = None
    settings: dict[str, Any] = {}
    init: str | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    loss: Loss = "l1"
    ema: BelowOne = 0.999
    precision: Literal["float32", "bf16"] = "float32"
    compile: bool = False
    checkpointing: bool = False
    accumulate: Count = 1
    workers: Annotated[int, Meta(ge=0, le=256)] | None = None
    validate_every: Count = 1000
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    finish: Finish = Finish()

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.minutes is None):
            raise ValueError("give either steps or minutes")
        if not self.model and not self.init:
            raise ValueError("give a model, or init to start from")

    def phases(self) -> list[tuple[float, Phase]]:
        """Each phase that takes place, in order, with its fraction of the steps."""
        end = self.finish
        data = msgspec.structs.replace(
            self.data, patch=end.patch or self.data.patch, batch=end.batch or self.data.batch
        )
        both = [
            (1 - end.fraction, Phase(data=self.data, loss=self.loss)),
            (end.fraction, Phase(data=data, loss=end.loss or self.loss)),
        ]
        return [(fraction, phase) for fraction, phase in both if fraction > 0]

    def phase(self, step: int, steps: int) -> Phase:
        return self.phases()[-1 if step >= steps - math.floor(self.finish.fraction * steps) else 0][1]


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by names such as ``mlaan/x4``."""
    here = Path(__file__).parent
    root = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "recipes"  # wheel, or clone
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.toml"))}


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a file or a shipped recipe, and apply overrides of the form ``data.batch=8``."""
    table = _read(_locate(name, Path()), ())
    for override in overrides:
        table = _merge(table, _parse_override(override))
    try:
        _check_keys(table)
        return msgspec.convert(table, Recipe)
    except ValueError as error:
        raise ValueError(f"recipe {name}: {str(error).replace('$.', '')}") from None


def _locate(name: str, folder: Path) -> Path:
    if (folder / name).is_file():
        return folder / name
    shipped = shipped_recipes()
    if name not in shipped:
        raise FileNotFoundError(f"{name!r} is neither a recipe file nor a shipped recipe; {suggest(name, shipped)}")
    return shipped[name]


def _read(path: Path, variants: tuple[Path, ...]) -> dict[str, Any]:
    """A recipe's table, over that of its ``base``."""
    if path.resolve() in variants:
        raise ValueError(f"{path}: this recipe is its own base")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}") from None
    if "base" not in table:
        return table
    return _merge(_read(_locate(str(table.pop("base")), path.parent), (*variants, path.resolve())), table)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    lengths = {"steps", "minutes"}  # a new length replaces the old one, whichever its unit
    merged = {key: value for key, value in base.items() if not (key in lengths and lengths & changes.keys())}
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if nested else value
    return merged


def _parse_override(text: str) -> dict[str, Any]:
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ValueError(f"--set takes key=value, not {text!r}")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw  # the shell has taken a string's quotes
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _check_keys(table: dict[str, Any]) -> None:
    """Like msgspec, refuse unknown keys, but name the nearest known one, in whichever table it is."""
    tables = {field.name: field.type for field in msgspec.structs.fields(Recipe) if isinstance(field.default, Table)}
    known: list[tuple[str, ...]] = [(name,) for name in Recipe.__struct_fields__]
    known += [(name, key) for name, schema in tables.items() for key in schema.__struct_fields__]
    given: list[tuple[str, ...]] = [(name,) for name in table]
    given += [(name, key) for name in tables if isinstance(table.get(name), dict) for key in table[name]]
    for path in given:
        if path not in known:
            near = get_close_matches(path[-1].lower(), [each[-1] for each in known], 1, cutoff=0)
            meant = max((each for each in known if each[-1] in near), key=lambda each: each[:-1] == path[:-1])
            raise ValueError(f"unknown key {'.'.join(path)!r}; did you mean {'.'.join(meant)!r}?")
