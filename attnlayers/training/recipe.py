"""Finding recipes and reading them strictly from TOML."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from ..checks import check_choice, suggest
from .schema_types import Table
from .schemas import GanRecipe, SuperresRecipe, schema_of


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by names such as ``mlaan/x4``."""
    here = Path(__file__).parent
    root = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "recipes"  # wheel, or clone
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.toml"))}


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> SuperresRecipe | GanRecipe:
    """Read a file or a shipped recipe, and apply overrides such as ``{"data.batch": 8}``."""
    table = _read(_locate(name, Path()), ())
    for key, value in (overrides or {}).items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        for part in reversed(key.split(".")):
            value = {part: value}
        table = _merge(table, value)
    schema = schema_of(table)
    try:
        _check_keys(table, schema)
        _check_choices(table, schema)
        return msgspec.convert(table, schema)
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


def parse_overrides(texts: Iterable[str]) -> dict[str, Any]:
    """From the command line's ``data.batch=8``, whose values are TOML."""
    overrides = {}
    for text in texts:
        key, equals, raw = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise ValueError(f"--set takes key=value, not {text!r}")
        try:
            overrides[key] = tomllib.loads(f"value = {raw}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = raw  # the shell has taken a string's quotes
    return overrides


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
