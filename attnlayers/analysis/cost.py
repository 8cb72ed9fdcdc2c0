"""Counting parameters and multiply-adds."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..checks import check_int
from ..models.lagan import LAGAN
from ..torch_private import uncompiled


class Cost(NamedTuple):
    """What `count_cost` returns."""

    parameters: int
    multiply_adds: int


def count_cost(module: nn.Module, *shapes: Sequence[int], **keywords: Any) -> Cost:
    """Count the parameters of any layer or network, and the multiply-adds of one forward pass.

    As in the papers, matrix products, convolutions and attention are counted, and elementwise work is not. Attention
    counts the keys that a query sees; for `ops.Groups`, all K places of its group.

    Nothing is computed or allocated, so any size takes a moment, and the module is left as it is.

    Args:
        module: Any module that runs on the ``meta`` device.
        shapes: The shape of each input, such as (B, C, H, W). For a `LAGAN`, that of the images that it draws.
        keywords: Keyword arguments of the module's ``forward``, such as CARN's ``scale``, or a ``context``.

    Returns:
        A named tuple of ``parameters`` and ``multiply_adds``. The latter is also known as MACs.

    Raises:
        ValueError: If no shape is given, or a shape is not a sequence of positive integers.

    Examples:
        >>> from attnlayers import create_model
        >>> count_cost(create_model("carn-m-x4"), (1, 3, 180, 320))
        Cost(parameters=414787, multiply_adds=32480870400)
    """
    for shape in shapes or [None]:
        if not isinstance(shape, Sequence):
            raise ValueError(f"expected the shape of each input, such as (1, 3, 64, 64), not {shape!r}")
        for length in shape:
            check_int("each length of a shape", length, 1, 2**40)
    module = uncompiled(module)
    # A copy whose tensors are empty, because a forward pass may store what it computes in the module.
    empty = copy.deepcopy(module, {id(x): _emptied(x) for x in _tensors_of(module)})
    inputs: list[Any] = [torch.empty(tuple(shape), device="meta") for shape in shapes]
    if isinstance(module, LAGAN):
        inputs = [[torch.empty(shapes[0][0], *each, device="meta") for each in module.noise_shapes(shapes[0][2:])]]
    keywords = {name: _emptied(x) if isinstance(x, Tensor) else x for name, x in keywords.items()}
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        empty(*inputs, **keywords)
    return Cost(sum(parameter.numel() for parameter in module.parameters()), counter.get_total_flops() // 2)


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    for part in module.modules():
        held = (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values())
        yield from (x for x in held if isinstance(x, Tensor))


def _emptied(x: Tensor) -> Tensor:
    empty = torch.empty_like(x, device="meta", dtype=torch.float32 if x.is_floating_point() else None)
    return nn.Parameter(empty, requires_grad=False) if isinstance(x, nn.Parameter) else empty
