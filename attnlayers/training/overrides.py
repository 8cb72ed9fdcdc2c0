"""Reading the text of ``--set key=value`` as the type that its key has."""

import ast
import inspect
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Text(str):
    """A value from the command line, whose type is not yet known."""


def parse_overrides(texts: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise ValueError(f"--set takes key=value, not {text!r}")
        overrides[key] = Text(value)
    return overrides


def read_as(text: str, kind: Any) -> Any:
    """Return the first reading of the text that has this type. Raises a ValueError if none has."""
    errors = []
    for reading in _readings(str(text)):
        try:
            msgspec.convert(reading, kind)
        except msgspec.ValidationError as error:
            errors.append(str(error))
        except TypeError:  # a type that msgspec does not know
            return reading
        else:
            return reading
    raise ValueError(errors[0])


def _readings(text: str) -> Iterator[Any]:
    """All that the text could mean, the likeliest first. Numbers, lists and tables are spelt as in TOML or Python."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        yield text[1:-1]  # with no escapes, so that a Windows path stays as it is
        return
    values: list[Any] = []
    for parse in (
        lambda: tomllib.loads(f"value = {text}")["value"],
        lambda: ast.literal_eval(text),
        lambda: float(text),
    ):
        with suppress(ValueError, SyntaxError, TypeError):
            value = parse()
            if "#" not in text and isinstance(value, int | float | list | tuple | dict | None):
                values.append(list(value) if isinstance(value, tuple) else value)
    values += [int(value) for value in values if isinstance(value, float) and value.is_integer()]
    yield from (*values, text)
    if text.lower() in _TRUTHS:
        yield _TRUTHS[text.lower()]
    if text.lower() in ("none", "null"):
        yield None
    yield from ([value] for value in (*values, text))


def setting_types(table: Mapping[str, Any]) -> dict[str, Any]:
    """The type of each setting of a recipe's model: its annotation, or else what its default suggests."""
    from ..models.registry import architecture_of, architectures
    from ..pretrained.loading import from_pretrained

    name, found = str(table.get("model", "")), None
    if name:
        found = next((each for each in architectures(likely=name) if name in each.variants), None)
    elif table.get("init"):
        with suppress(ValueError, OSError):  # a new run will report it, and a resumed one does not need it
            found = architecture_of(type(from_pretrained(table["init"])))
    if found is None:
        return {}
    of_defaults = {bool: bool, str: str, int: int | float, float: int | float, tuple: list, list: list}
    types: dict[str, Any] = {key: of_defaults.get(type(default), Any) for key, default in found.defaults().items()}
    with suppress(NameError):  # an annotation whose import only a type checker runs
        types |= typing.get_type_hints(inspect.unwrap(found.kind.__init__))
    return {key: kind | None if found.defaults().get(key, 0) is None else kind for key, kind in types.items()}
