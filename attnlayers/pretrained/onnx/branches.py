"""The input sizes at which a traced network might take another branch than the one that its graph holds."""

import math
from typing import Any

import sympy
from torch import SymInt
from torch.export import ExportedProgram

Size = tuple[int, int, int]  # batch, height and width

_LENGTHS = {3, *(2**power for power in range(21))}


def doubtful_sizes(program: ExportedProgram, example: Size) -> set[Size]:
    """For each assumption that the tracer made about the input's size, the smallest size that we find to break it."""
    (image,) = (node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    if not all(isinstance(image.shape[axis], SymInt) for axis in (0, 2, 3)):
        raise ValueError("PyTorch cannot export this model for every size: its graph holds for one size alone")
    batch, height, width = (image.shape[axis].node for axis in (0, 2, 3))
    symbols = [each.expr for each in (batch, height, width)]
    assumptions = list(height.shape_env.get_axioms())
    for symbol in symbols:
        bounds = program.range_constraints[symbol]
        assumptions += [symbol >= bounds.lower, symbol <= bounds.upper]
    about_sizes = (each for each in assumptions if each.free_symbols and each.free_symbols <= set(symbols))
    return {size for each in about_sizes if (size := _counterexample(each, symbols, example))}


def _counterexample(assumption: Any, symbols: list[Any], example: Size) -> Size | None:
    _, height, width = example
    named = {abs(int(number)) + step for number in assumption.atoms(sympy.Integer) for step in (-1, 0, 1)}
    lengths = (n for n in _LENGTHS | named if n > 0)
    sizes = (size for n in lengths for size in ((1, n, n), (1, n, width), (1, height, n), (n, height, width)))
    for size in sorted(sizes, key=math.prod):
        if not assumption.xreplace(dict(zip(symbols, map(sympy.Integer, size), strict=True))):
            return size
    return None
