"""Finding recipes and reading them strictly from TOML."""

import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from ..checks import check_choice, suggest
from .degradation_schemas import RealMix
from .overrides import Text, read_as, setting_types
from .schema_types import Table
from .schemas import GanRecipe, RestorationRecipe, schema_of


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by names such as ``mlaan/x4``."""
    here = Path(__file__).parent
    root = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "recipes"  # wheel, or clone
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.toml"))}


def load_recipe(
    name: str, overrides: Mapping[str, Any] | None = None, losses: dict[str, float] | None = None
) -> RestorationRecipe | GanRecipe:
    """Read a file or a shipped recipe, and apply overrides such as ``{"data.batch": 8}``.

    ``losses`` replace those of every phase. They are empty if the caller has functions of its own alone.
    """
    path, overrides = _locate(name, Path()), dict(overrides or {})
    table = _read(path, ())
    try:
        types: dict[str, Any] | None = None  # finding them can load a model, so it happens once, and only if needed
        for key in sorted(overrides, key=lambda key: key not in ("model", "init")):  # these decide the others' types
            if isinstance(overrides[key], Text) and key.rpartition(".")[0] == "settings":
                types = setting_types(table) if types is None else types
                overrides[key] = _typed_setting(types, key, overrides[key])
            elif isinstance(overrides[key], Text):
                overrides[key] = _typed(table, key, overrides[key])
            table = _with_override(table, key, overrides[key])
        schema, written = schema_of(table), _keys(_parse(path))
        if losses is not None and schema is RestorationRecipe:
            finish = {key: value for key, value in _inner(table, "finish").items() if key != "loss"}
            table, written = table | {"loss": losses or "l1", "finish": finish}, []  # l1 is a placeholder
        _check_keys(table, schema)
        _check_choices(table, schema)
        recipe = msgspec.convert(table, schema)
        _check_effects(recipe, written, _keys(overrides))
    except ValueError as error:
        raise ValueError(f"recipe {name}: {str(error).replace('$.', '')}") from None
    return recipe


def _locate(name: str, folder: Path) -> Path:
    if (folder / name).is_file():
        return folder / name
    shipped = shipped_recipes()
    if name not in shipped:
        raise FileNotFoundError(f"{name!r} is neither a recipe file nor a shipped recipe; {suggest(name, shipped)}")
    return shipped[name]


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}") from None


def _read(path: Path, variants: tuple[Path, ...]) -> dict[str, Any]:
    """A recipe's table, over that of its ``base``."""
    if path.resolve() in variants:
        raise ValueError(f"{path}: this recipe is its own base")
    table = _parse(path)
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


def _with_override(table: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """One entry of a table of weights, such as ``loss.fourier``, changes that entry and keeps the others."""
    *parents, name = key.split(".")
    changes = {name: os.fspath(value) if isinstance(value, os.PathLike) else value}
    if schema_of(table) is RestorationRecipe:
        loss, finish, real = table.get("loss", "l1"), _inner(table, "finish"), _inner(table, "real")
        weights = {
            "loss": loss,
            "finish.loss": finish.get("loss", loss),
            "real.resampling": real.get("resampling", RealMix().resampling),
        }.get(".".join(parents), {})
        if isinstance(weights, str):
            weights = {weights: 1}
        if isinstance(weights, dict):
            changes = weights | changes
    for parent in reversed(parents):
        changes = {parent: changes}
    return _merge(table, changes)


def _inner(table: dict[str, Any], name: str) -> dict[str, Any]:
    return table[name] if isinstance(table.get(name), dict) else {}


def _typed_setting(types: Mapping[str, Any], key: str, text: Text) -> Any:
    try:
        return read_as(text, types.get(key.removeprefix("settings."), Any))
    except ValueError as error:
        raise ValueError(f"{key} cannot be {str(text)!r}: {error}") from None


def _typed(table: dict[str, Any], key: str, text: Text) -> Any:
    parent, _, name = key.rpartition(".")
    schema = schema_of(table)
    fields = msgspec.structs.fields(_tables(schema).get(parent, Table) if parent else schema)
    with suppress(ValueError):  # the checks of the whole recipe will explain it
        return read_as(text, next((each.type for each in fields if each.name == name), Any))
    return read_as(text, Any)


def _check_effects(recipe: RestorationRecipe | GanRecipe, written: Iterable[str], overridden: Collection[str]) -> None:
    """Refuse a key that the run would ignore, unless it is inherited, or an override has switched its part off."""
    if {"steps", "minutes"} <= set(overridden):
        raise ValueError("give either steps or minutes")
    for idle, (switch, need) in recipe.idle_keys().items():
        is_switched_off = any(key.startswith(switch) for key in overridden)
        for key in [*overridden, *([] if is_switched_off else written)]:
            if key == idle or key.startswith(f"{idle}."):
                raise ValueError(f"{key} has no effect without {need}")


def _keys(table: Mapping[str, Any]) -> list[str]:
    """The dotted name of each value in the table."""
    nested = ((key, _keys(value) if isinstance(value, dict) else [""]) for key, value in table.items())
    return [f"{key}.{rest}".rstrip(".") for key, inner in nested for rest in inner]


def _tables(schema: type[Table]) -> dict[str, type[Table]]:
    """The keys that are tables, optional ones too."""
    kinds = ((f.name, kind) for f in msgspec.structs.fields(schema) for kind in (f.type, *get_args(f.type)))
    return {name: kind for name, kind in kinds if isinstance(kind, type) and issubclass(kind, Table)}


def _check_keys(table: dict[str, Any], recipe: type[Table]) -> None:
    """Like msgspec, refuse unknown keys, but name the nearest known one, in whichever table it is."""
    tables = _tables(recipe)
    known: list[tuple[str, ...]] = [(name,) for name in recipe.__struct_fields__]
    known += [(name, key) for name, schema in tables.items() for key in schema.__struct_fields__]
    given: list[tuple[str, ...]] = [(name,) for name in table]
    given += [(name, key) for name in tables if isinstance(table.get(name), dict) for key in table[name]]
    for path in given:
        if path not in known:
            near = get_close_matches(path[-1].lower(), [each[-1] for each in known], 1, cutoff=0)
            meant = max((each for each in known if each[-1] in near), key=lambda each: each[:-1] == path[:-1])
            raise ValueError(f"unknown key {'.'.join(path)!r}; did you mean {'.'.join(meant)!r}?")


def _check_choices(table: dict[str, Any], schema: type[Table], prefix: str = "") -> None:
    """Like msgspec, refuse a value that is none of its key's choices, but name the choices."""
    for name, inner in _tables(schema).items():
        if isinstance(table.get(name), dict):
            _check_choices(table[name], inner, f"{prefix}{name}.")
    for field in msgspec.structs.fields(schema):
        kinds = (field.type, *get_args(field.type))
        is_table_of_choices = any(get_origin(kind) is dict for kind in kinds)
        for kind in kinds:
            if get_origin(kind) is Literal and field.name in table:
                value = table[field.name]
                if bool in kinds and isinstance(value, bool):
                    continue
                for each in value if is_table_of_choices and isinstance(value, dict) else [value]:
                    check_choice(prefix + field.name, each, get_args(kind))
