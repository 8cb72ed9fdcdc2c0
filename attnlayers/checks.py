"""Checks of settings and names. Each raises a ValueError that says what would be valid."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the near names, or else all of them."""
    known = list(known)
    near = get_close_matches(str(name).lower(), known)
    return f"did you mean {' or '.join(map(repr, near))}?" if near else f"choose from {', '.join(known)}"


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"unknown {what} {value!r}; {suggest(value, choices)}")


def check_int(name: str, value: object, low: int = 1, high: int = 2**20) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def nearest(value: int, valid: Iterable[int]) -> str:
    """The valid values on either side of ``value``, as text."""
    valid = sorted(valid)
    around = [v for v in valid if v < value][-1:] + [v for v in valid if v > value][:1]
    return " or ".join(map(str, around))


def divisors(number: int) -> list[int]:
    low = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return sorted({*low, *(number // k for k in low)})


def check_divides(name: str, value: int, dim: int) -> None:
    check_int(name, value)
    if dim % value:
        raise ValueError(f"{name}={value} does not divide dim={dim}; use {nearest(value, divisors(dim))}")


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < high:
        span = f"of at least {low:g}" + (f" and below {high:g}" if high < math.inf else "")
        raise ValueError(f"{name} must be a number {span}, not {value!r}")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {value!r}")


def floor(product: float) -> int:
    """A width from a ratio. The ratio 61 / 7 must give 61 at a width of 7, not 60."""
    return int(product + 1e-9)


def hidden_width(dim: int, mlp_ratio: float) -> int:
    """The width ``dim * mlp_ratio``, rounded down, which must be at least one channel."""
    check_int("dim", dim)
    check_number("mlp_ratio", mlp_ratio, 1 / dim, 1024)
    return floor(dim * mlp_ratio)


def resolve_heads(dim: int, num_heads: int | None, usual: float, multiple: int = 1) -> int:
    """Check a head count, or choose the valid one nearest ``usual`` whose heads are at least 4 wide."""
    check_int("dim", dim)
    valid = [k for k in divisors(dim) if k % multiple == 0]
    if not valid:
        near = nearest(dim, range(multiple, dim + multiple, multiple))
        raise ValueError(f"dim={dim} must be a multiple of {multiple}; use {near}")
    if num_heads is None:
        return min(valid, key=lambda k: (dim // k < 4, k if dim // k < 4 else abs(k - usual)))
    check_int("num_heads", num_heads)
    if num_heads not in valid:
        rule = f"divide dim={dim}" + (f" and be a multiple of {multiple}" if multiple > 1 else "")
        raise ValueError(f"num_heads={num_heads} must {rule}; use {nearest(num_heads, valid)}")
    return num_heads
