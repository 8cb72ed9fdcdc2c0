"""The points on work and memory. Both are counted, never timed, and on the meta device if the layer runs there."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..analysis.cost import count_cost
from .meter import Meter
from .search import Broken, Sizes, for_all, summary
from .subject import Draw, Subject, run, trainable

POWERS = {"linear": 1.0, "axial": 1.5, "quadratic": 2.0}  # of the number of pixels

_SLACK = 1.25  # windows that the border cuts are cheaper, and a smaller map has more of them
_FIRST_SIDE, _LAST_SIDE = 32, 512
_MOST_OPERATORS, _MOST_OPERATORS_OF_A_SMALL_MAP = 10_000, 1_000  # a Python loop over windows is slow on any device
_MOST_REAL_VALUES, _MOST_REAL_MULTIPLY_ADDS, _MOST_REAL_PIXELS = 2**25, 2**32, 2**12
_LARGEST_WINDOW = 64
_COMMON_MULTIPLES = (16, 48, 64, 80, 112, 144)  # of the windows that a layer may have without a setting for them


class _Counter:
    """Counts for one layer at any size: on the meta device, or else with real tensors."""

    def __init__(self, subject: Subject, draw: Draw) -> None:
        self.subject, self.draw, self.layer = subject, draw, subject.build(draw, perturbed=False)
        with torch.no_grad(), Meter() as meter:
            run(self.layer, subject.inputs(subject.sized(draw, 16, 16)))
        self._use(real=meter.operators > _MOST_OPERATORS_OF_A_SMALL_MAP)  # each takes longer on the meta device

    def _use(self, *, real: bool) -> None:
        self.is_real = real
        self.multiply_adds, self.watch = cache(self._multiply_adds), cache(self._watch)

    def check(self, find_fault: "Callable[[_Counter], Broken | None]") -> None:
        """Raise the fault that the counts show, if any."""
        try:
            fault = find_fault(self)
        except Exception:
            if self.is_real:
                raise
            self._use(real=True)  # a layer that reads the values of its input fails on the meta device
            fault = find_fault(self)
        if fault:
            raise fault

    def _inputs(self, height: int, width: int, device: str) -> list[Tensor]:
        with torch.device(device):
            return self.subject.inputs(replace(self.draw, height=height, width=width))

    def _multiply_adds(self, height: int, width: int) -> int:
        if not self.is_real:
            return count_cost(self.layer, *(x.shape for x in self._inputs(height, width, "meta"))).multiply_adds
        # PyTorch does not count its fused attention on the CPU.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            run(self.layer, self._inputs(height, width, "cpu"))
        return counter.get_total_flops() // 2

    def _watch(self, side: int) -> tuple[Meter, int]:
        """The operators of a forward pass, and the bytes that it keeps for the backward pass."""
        device = "cpu" if self.is_real else "meta"
        layer, inputs = self.subject.build(self.draw, perturbed=False).to(device), self._inputs(side, side, device)
        kept = set()  # views share a storage, which counts once

        def keep(x: Tensor) -> Tensor:
            kept.add(x.untyped_storage())
            return x.detach()

        trainable(layer, inputs)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), Meter() as meter:
            run(layer, inputs)
        return meter, sum(storage.nbytes() for storage in kept)

    def measures(self, side: int) -> dict[str, int]:
        meter, kept = self.watch(side)
        return {
            "its multiply-adds": self.multiply_adds(side, side),
            "the values that it computes": meter.values,  # elementwise work counts too
            "the bytes of memory kept for the backward pass": kept,
        }

    def largest_side(self, side: int) -> int:
        """Double the side while the next pass is affordable. The larger the map, the smaller a step that shows."""
        while side < _LAST_SIDE:
            small, large = self.watch(side // 2)[0], self.watch(side)[0]
            if not self.is_real and (small.operators, small.largest_real) == (large.operators, large.largest_real):
                return side * 2 ** math.ceil(math.log2(_LAST_SIDE / side))  # any size takes the same time
            limits = [(small.operators, large.operators, _MOST_OPERATORS)]
            limits += [(small.largest_real, large.largest_real, _MOST_REAL_VALUES)]
            if self.is_real:
                before, after = (self.multiply_adds(each, each) for each in (side // 2, side))
                limits += [(before, after, _MOST_REAL_MULTIPLY_ADDS)]
            if any(after * after > limit * max(before, 1) for before, after, limit in limits):
                break
            side *= 2
        return side


def growth(subject: Subject) -> None:
    limit = 4 ** POWERS[subject.growth]
    first = subject.multiple_of * math.ceil(_FIRST_SIDE / subject.multiple_of)

    def excesses(counter: _Counter, side: int) -> list[str]:
        small, large = counter.measures(side // 2), counter.measures(side)
        too_fast = [name for name in small if large[name] > _SLACK * limit * small[name] > 0]
        return [f"{name} grow {large[name] / small[name]:.1f} times" for name in too_fast]

    def fault(counter: _Counter) -> Broken | None:
        side = counter.largest_side(2 * first)
        if not excesses(counter, side):
            return None
        while side > 2 * first and excesses(counter, side // 2):
            side //= 2
        return Broken(
            f"from {side // 2}x{side // 2} to {side}x{side} pixels, {', and '.join(excesses(counter, side))}, where "
            f"growth='{subject.growth}' allows {limit:g}.\n"
            "If that is intended, pass growth='axial' for rows and columns, or 'quadratic' for all pairs.",
            replace(counter.draw, height=side, width=side),
        )

    for_all(subject, lambda draw: _Counter(subject, draw).check(fault), Sizes([(1, 1)]), examples=2, batches=[1])


def cost(subject: Subject) -> None:
    if (formula := subject.cost) is None:
        return

    def fault(counter: _Counter) -> Broken | None:
        """The draw's height and width count tiles. The formula must hold for one of the likely sides of a tile."""
        draw, first = counter.draw, None
        for side in _whole_sides(subject, draw):
            height, width = (tiles // subject.multiple_of * side for tiles in (draw.height, draw.width))
            if counter.is_real and height * width > _MOST_REAL_PIXELS:
                if first and side**2 > _MOST_REAL_PIXELS:
                    continue
                height = width = side
            counted, whole = counter.multiply_adds(height, width), replace(draw, height=height, width=width)
            try:
                stated = float(formula(height, width, draw.dim, **draw.settings))
            except Exception as error:
                return Broken(f"cost(height, width, dim, **settings) raises {summary(error)}.", whole)
            if math.isclose(counted, stated, rel_tol=1e-14, abs_tol=0.25):
                return None
            first = first or Broken(f"it takes {counted:,} multiply-adds, and the formula gives {stated:,.0f}.", whole)
        return first

    tiles = Sizes([(2, 3), (3, 1)], longer=3, shorter=3)
    for_all(subject, lambda draw: _Counter(subject, draw).check(fault), tiles, batches=[1], thorough=True)


def _whole_sides(subject: Subject, draw: Draw) -> list[int]:
    """Sides that the layer's windows are likely to divide: multiples of each small integer among its settings."""
    try:
        defaults = {name: each.default for name, each in inspect.signature(subject.factory).parameters.items()}
    except ValueError:  # it has no signature
        defaults = {}
    values = (defaults | draw.settings).values()
    numbers = [each for value in values for each in (value if isinstance(value, tuple | list) else [value])]
    unit = math.lcm(subject.multiple_of, *(n for n in numbers if isinstance(n, int) and 0 < n <= _LARGEST_WINDOW))
    sides = [unit * math.ceil(_COMMON_MULTIPLES[0] / unit), *map(partial(math.lcm, unit), _COMMON_MULTIPLES)]
    return list(dict.fromkeys(sides))
