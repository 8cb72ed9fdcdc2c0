"""The points on work and memory. Both are counted, never timed, and on the meta device if the layer runs there."""

import copy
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
from .subject import Draw, Subject, Unmet, run, trainable

POWERS = {"linear": 1.0, "axial": 1.5, "quadratic": 2.0}  # of the number of pixels

_SLACK = 1.25  # windows that the border cuts are cheaper, and a smaller map has more of them
_FIRST_SIDE, _LAST_SIDE = 32, 512
_MOST_OPERATORS = 10_000  # a Python loop over windows is slow on any device
_MOST_REAL_VALUES, _MOST_REAL_MULTIPLY_ADDS, _MOST_REAL_PIXELS = 2**25, 2**32, 2**12
_LARGEST_WINDOW = 64
_COMMON_MULTIPLES = (16, 48, 64, 80, 112, 144)  # of the windows that a layer may have without a setting for them


class _Counter:
    """Counts for one layer at any size. One that cannot run on the meta device gets real tensors."""

    def __init__(self, subject: Subject, draw: Draw) -> None:
        self.subject, self.draw, self.layer = subject, draw, subject.build(draw, perturbed=False)
        self.is_real = False
        self.multiply_adds, self.watch = cache(self._multiply_adds), cache(self._watch)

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
        layer, inputs = copy.deepcopy(self.layer).to(device), self._inputs(side, side, device)
        kept = set()  # views share a storage, which counts once

        def keep(x: Tensor) -> Tensor:
            kept.add(x.untyped_storage())
            return x.detach()

        trainable(layer, inputs)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), Meter() as meter:
            run(layer, inputs)
        return meter, sum(storage.nbytes() for storage in kept)

    def start(self, first_count: Callable[[], object]) -> None:
        """Try a count on the meta device, where a layer cannot read the values of its input."""
        try:
            first_count()
        except Exception:
            self.is_real = True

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

    def holds(draw: Draw) -> None:
        counter = _Counter(subject, draw)
        counter.start(partial(counter.watch, first))

        def excesses(side: int) -> list[str]:
            small, large = counter.measures(side // 2), counter.measures(side)
            too_fast = [name for name in small if large[name] > _SLACK * limit * small[name] > 0]
            return [f"{name} grow {large[name] / small[name]:.1f} times" for name in too_fast]

        side = counter.largest_side(2 * first)
        if excesses(side):
            while side > 2 * first and excesses(side // 2):
                side //= 2
            raise Broken(
                f"from {side // 2}x{side // 2} to {side}x{side} pixels, {', and '.join(excesses(side))}, where "
                f"growth='{subject.growth}' allows {limit:g}.\n"
                "If that is intended, pass growth='axial' for rows and columns, or 'quadratic' for all pairs.",
                replace(draw, height=side, width=side),
            )

    for_all(subject, holds, Sizes([(1, 1)]), examples=2, batches=[1])


def cost(subject: Subject) -> None:
    if (formula := subject.cost) is None:
        return

    def holds(draw: Draw) -> None:
        """The draw's height and width count tiles. The formula must hold for one of the likely sides of a tile."""
        down, across = draw.height // subject.multiple_of, draw.width // subject.multiple_of
        sizes = [(down * side, across * side) for side in _whole_sides(subject, draw)]
        counter, failures = _Counter(subject, draw), list[Broken]()
        counter.start(partial(counter.multiply_adds, *sizes[0]))
        for height, width in sizes:
            if failures and counter.is_real and height * width > _MOST_REAL_PIXELS:
                continue
            counted = counter.multiply_adds(height, width)
            try:
                stated = float(formula(height, width, draw.dim, **draw.settings))
            except Exception as error:
                raise Unmet(f"cost(height, width, dim, **settings) raises {summary(error)}") from error
            if math.isclose(counted, stated, rel_tol=1e-14, abs_tol=0.25):
                return
            reason = f"it takes {counted:,} multiply-adds, and the formula gives {stated:,.0f}."
            failures.append(Broken(reason, replace(draw, height=height, width=width)))
        raise failures[0]

    for_all(subject, holds, Sizes([(2, 3), (3, 1)], longer=3, shorter=3), batches=[1], thorough=True)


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
