"""The points of the layer contract, and the function that checks them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from ..checks import check_choice, check_int
from ..extras import require
from . import behaviour, complexity, numerics, tools
from .search import Broken, isolated
from .subject import Subject

# A fault often breaks several points. Those that name its cause most directly come first.
_QUICK = {
    "construction": behaviour.construction,
    "shape": behaviour.shape,
    "inputs": behaviour.inputs_unchanged,
    "determinism": behaviour.determinism,
    "state": behaviour.state,
    "layout": behaviour.layout,
    "independence": behaviour.independence,
    "gradients": numerics.gradients_arrive,
    "growth": complexity.growth,
    "cost": complexity.cost,
    "oracle": numerics.oracle,
    "settings": behaviour.settings_matter,
    "derivatives": numerics.derivatives,
    "dtypes": numerics.dtypes,
    "autocast": numerics.autocast,
    "checkpointing": tools.checkpointing,
}
_SLOW = {"transforms": tools.transforms, "compile": tools.compiles, "export": tools.exports, "onnx": tools.onnx}

POINTS = (*_QUICK, *_SLOW)
"""The names that ``skip`` takes, in the order in which the points are checked."""


def check_layer(
    layer: Callable[..., nn.Module],
    *,
    cost: Callable[..., float] | None = None,
    oracle: Callable[..., Any] | None = None,
    settings: Mapping[str, Sequence[Any]] | None = None,
    growth: Literal["linear", "axial", "quadratic"] = "linear",
    skip: Iterable[str] = (),
    slow: bool = False,
    dims: Sequence[int] | None = None,
    multiple_of: int = 1,
    inputs: Callable[..., Sequence[Tensor]] | None = None,
) -> None:
    """Check a layer against the contract, at drawn sizes, widths and settings.

    It runs on the CPU, needs no test framework, and leaves the random number generators as they were.

    Args:
        layer: A class or function that builds the layer as ``layer(dim, **settings)``.
        cost: The formula ``cost(height, width, dim, **settings)`` for the multiply-adds of one sample, as `count_cost`
            counts them. It need only hold for maps of whole windows.
        oracle: A plain form of the layer, ``oracle(parameters, x, **settings)``. ``parameters`` is a dict of the
            layer's parameters and buffers by name. They and ``x`` are float64, and the settings are the drawn ones.
        settings: For each keyword of the constructor, a list of values to draw, simplest first. Every combination
            must be valid.
        growth: How fast the work, and the memory kept for the backward pass, may grow with the N pixels of a square
            map: as N for ``"linear"``, as N^1.5 for ``"axial"``, or as N^2 for ``"quadratic"``.
        skip: The names of points to leave out, from `POINTS`.
        slow: Whether to add ``torch.func``, the compiler and the exporters. That resets the compiler's caches, and
            ONNX needs the ``export`` extra. An exported graph that refuses some sizes gives a warning.
        dims: The widths to draw. The default is the first three of 16, 24, 32, 48, 64, 96, 128, 192 and 384 that
            the layer takes.
        multiple_of: Draw only heights and widths that are multiples of this, for a layer that takes no others.
        inputs: For a layer that takes more than one map, ``inputs(batch, dim, height, width, **settings)`` makes the
            arguments of ``forward``: float32 tensors with the batch first. The oracle gets them in place of ``x``,
            and the layer may return any tensors.

    Returns:
        None, if the layer keeps every point.

    Raises:
        AssertionError: If it breaks one. The message names the point and the smallest failing input.
        ValueError: If an argument is not valid, such as an unknown name in ``skip``.

    Examples:
        >>> check_layer(lambda dim: nn.Conv2d(dim, dim, 3, padding=1), cost=lambda h, w, c: 9 * h * w * c**2)
    """
    if isinstance(layer, nn.Module) or not callable(layer):
        raise ValueError("layer must build a layer from its width: pass the class or a function, not an instance")
    for name, function in (("cost", cost), ("oracle", oracle), ("inputs", inputs)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function, not {function!r}")
    check_choice("growth", growth, complexity.POWERS)
    check_int("multiple_of", multiple_of, 1, 128)
    values = {name: _listed(f"settings[{name!r}]", each) for name, each in (settings or {}).items()}
    widths = [] if dims is None else _listed("dims", dims)
    for dim in widths:
        check_int("each of dims", dim)
    points = _chosen_points(skip, slow)

    subject = Subject(layer, values, sorted(widths), multiple_of, inputs, cost, oracle, growth)
    with isolated():
        subject.dims = subject.dims or subject.usable_dims()
        for name, point in points.items():
            try:
                point(subject)
            except Broken as broken:
                raise AssertionError(
                    f"{subject.name} breaks the point '{name}': {broken}\n"
                    f"Smallest failing input: {subject.describe(broken.draw)}\n"
                    f"To leave this point out, pass skip=['{name}']."
                ) from broken.__cause__
    if subject.limits:
        warnings.warn(f"{subject.name} keeps the contract, but {', and '.join(subject.limits)}", stacklevel=2)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name} must be a list of one or more values to draw, not {values!r}")
    return list(values)


def _chosen_points(skip: Iterable[str], slow: bool) -> Mapping[str, Callable[[Subject], None]]:
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        check_choice("point", name, POINTS)
    points = {name: point for name, point in (_QUICK | _SLOW if slow else _QUICK).items() if name not in skipped}
    if "onnx" in points:
        require("export", "the point 'onnx', unless it is in skip,")
    return points
