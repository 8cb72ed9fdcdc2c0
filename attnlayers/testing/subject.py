"""The layer under test: building it for a draw, running it, and comparing its results."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..randomness import seed_all
from .meter import Meter

_USUAL_DIMS = (16, 24, 32, 48, 64, 96, 128, 192, 384)  # at 8, heads are often one channel wide, and degenerate

# Each is a limit on the largest error, as a fraction of the largest value.
EXACT, SINGLE = 1e-9, 1e-4


@dataclass(frozen=True)
class Draw:
    """One input of a property: how to build the layer, and the size of its map."""

    dim: int
    settings: dict[str, Any]
    batch: int = 2
    height: int = 9
    width: int = 6


@dataclass
class Subject:
    """What the caller of `check_layer` has said about a layer."""

    factory: Callable[..., nn.Module]
    settings: dict[str, list[Any]]
    dims: list[int]
    multiple_of: int
    make_inputs: Callable[..., Sequence[Tensor]] | None
    cost: Callable[..., float] | None
    oracle: Callable[..., Any] | None
    growth: str
    exported: Any = None  # the program of torch.export, which two points share
    limits: list[str] = field(default_factory=list)  # what breaks no point, but is worth a warning

    @property
    def name(self) -> str:
        name = getattr(getattr(self.factory, "func", self.factory), "__name__", "")  # a partial has a func
        return name if name.isidentifier() else "layer"

    def describe(self, draw: Draw) -> str:
        arguments = [str(draw.dim), *(f"{name}={value!r}" for name, value in draw.settings.items())]
        return f"{self.name}({', '.join(arguments)}) on a map of shape {draw.batch, draw.dim, draw.height, draw.width}"

    def variations(self, *, numbers_together: bool = False) -> list[dict[str, Any]]:
        """The first value of every setting, and then each other value on its own.

        Changing all numbers together takes fewer draws. A flag still changes alone, since it may switch parts off.
        """
        first = {name: values[0] for name, values in self.settings.items()}
        numbers = {
            name: values
            for name, values in self.settings.items()
            if numbers_together and all(type(value) in (int, float) for value in values)
        }
        rows = range(max(map(len, numbers.values()), default=1))
        changes = [{name: values[row % len(values)] for name, values in numbers.items()} for row in rows]
        changes += [{name: each} for name in self.settings if name not in numbers for each in self.settings[name][1:]]
        return [first | change for change in changes]

    def sized(self, draw: Draw, height: int, width: int) -> Draw:
        """The draw at this size, or at the next larger one that the layer takes."""
        height, width = (math.ceil(side / self.multiple_of) * self.multiple_of for side in (height, width))
        return replace(draw, height=height, width=width)

    def usual(self) -> Draw:
        """The one draw of the points that are too slow for many."""
        return self.sized(Draw(self.dims[len(self.dims) // 2], self.variations()[0]), 9, 6)

    def usable_dims(self) -> list[int]:
        """The first three usual widths at which the layer runs.

        If it runs at fewer than two, its fault is not a matter of widths, and the points will name it.
        """
        built, running = [], []
        for dim in _USUAL_DIMS:
            draws = [self.sized(Draw(dim, settings), 16, 16) for settings in self.variations()]
            try:
                layers = [self.build(draw) for draw in draws]
                if all(parameter.numel() for layer in layers for parameter in layer.parameters()):
                    built.append(dim)
                    for layer, draw in zip(layers, draws, strict=True):
                        run(layer, self.inputs(draw))
                    running.append(dim)
            except Exception:
                continue
            if len(running) == 3:
                break
        return running if len(running) > 1 else built[:3] or list(_USUAL_DIMS[:3])

    def build(self, draw: Draw, seed: int = 0, perturbed: bool = True) -> nn.Module:
        """A new layer in float32 and eval mode.

        Its weights are perturbed, since a gate that starts at zero would hide all that lies behind it. Each keeps its
        sign, in case the layer takes its root or its logarithm.
        """
        seed_all(seed)
        layer = self.factory(draw.dim, **draw.settings)
        if not isinstance(layer, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, not {type(layer).__name__}")
        layer.float().eval()
        with torch.no_grad():
            if any(map(nn.parameter.is_lazy, layer.parameters())):
                layer(*self.inputs(draw))
            for parameter in layer.parameters():
                if perturbed and parameter.requires_grad and parameter.is_floating_point():
                    fan_in = math.prod(parameter.shape[1:])
                    noise = torch.randn_like(parameter) * 0.5 / math.sqrt(max(fan_in, 4))
                    parameter.add_(torch.where(parameter == 0, noise, noise.copysign(parameter)))
        return layer

    def inputs(self, draw: Draw, seed: int = 1) -> list[Tensor]:
        """The arguments of ``forward``."""
        seed_all(seed)
        shape = (draw.batch, draw.dim, draw.height, draw.width)
        if self.make_inputs is None:
            return [torch.randn(shape, dtype=torch.float32)]
        return list(self.make_inputs(*shape, **draw.settings))

    def precise(self, draw: Draw) -> tuple[nn.Module, list[Tensor], float]:
        """The layer and its inputs in float64 if it runs so, and the tolerance that its arithmetic deserves."""
        layer, inputs = self.build(draw).double(), cast(self.inputs(draw), torch.float64)
        try:
            with torch.no_grad(), Meter() as meter:
                run(layer, inputs)
        except RuntimeError:  # the point "dtypes" reports that
            return self.build(draw), self.inputs(draw), SINGLE
        has_rounded_constants = any(buffer.is_floating_point() for buffer in layer.buffers())
        return layer, inputs, SINGLE if has_rounded_constants or torch.float32 in meter.dtypes else EXACT


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def run(layer: Callable[..., Any], inputs: Iterable[Tensor], seed: int = 2) -> list[Tensor]:
    """The layer's results. It gets copies and a seed, so that changed inputs or noise break only their own points."""
    seed_all(seed)
    return tensors_in(layer(*(x.clone() for x in inputs)))


def cast(inputs: Iterable[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [x.to(dtype) if x.is_floating_point() else x for x in inputs]


def trainable(layer: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Make the inputs require gradients, and return them and the trainable parameters by name."""
    named = {f"input {index}": x.requires_grad_() for index, x in enumerate(inputs) if x.is_floating_point()}
    return named | {name: parameter for name, parameter in layer.named_parameters() if parameter.requires_grad}


def projection(outputs: Sequence[Tensor]) -> Tensor:
    """A loss that weights each value at random. A plain sum would give a normalised map no gradient."""
    weights = np.random.default_rng(3)
    return torch.stack([(y * torch.tensor(weights.normal(size=y.shape)).float()).sum() for y in outputs]).sum()


def gradients(outputs: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of `projection`. Leaves that play no part get zeros."""
    loss = projection(outputs)
    if not loss.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


class Unmet(Exception):
    """An expectation of a point is not met. Any other error comes from the layer."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unmet(otherwise)


def expect_close(found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float, otherwise: str) -> None:
    shapes = [[tuple(y.shape) for y in each] for each in (found, wanted)]
    expect(shapes[0] == shapes[1], f"{otherwise}: the shapes are {shapes[0]} and {shapes[1]}")
    for y, z in zip(found, wanted, strict=True):
        _expect_within(y, z, _largest(z), tolerance, otherwise)


def expect_close_gradients(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], tolerance: float, otherwise: str
) -> None:
    """A gradient that is zero in theory holds only rounding errors, so none counts as far smaller than the largest."""
    least = max(map(_largest, wanted.values())) / 20
    for name, gradient in wanted.items():
        scale = max(_largest(gradient), least)
        _expect_within(found[name], gradient, scale, tolerance, f"the gradient of {name} {otherwise}")


def _largest(x: Tensor) -> float:
    return x.detach().abs().max().item() if x.numel() else 0.0


def _expect_within(found: Tensor, wanted: Tensor, scale: float, tolerance: float, otherwise: str) -> None:
    error = _largest(found - wanted)
    expect(error <= tolerance * scale, f"{otherwise}: by {error:.3g}, among values of up to {scale:.3g}")
