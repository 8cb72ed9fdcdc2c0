"""Centred kernel alignment: how alike two sets of activations are."""

from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor, nn

from ..models.adapter import Foreign
from ..models.network import Network
from .blocks import find_blocks
from .probing import watch


def cka(first: Tensor, second: Tensor) -> float:
    """Linear CKA: 1 for activations that differ only by a rotation and a scale, and near 0 for unrelated ones.

    Both are (samples, features), or (B, C, H, W) maps whose pixels are the samples. Their widths may differ.
    Activations that never vary give NaN.

    Examples:
        >>> x = torch.randn(1, 8, 20, 20)
        >>> round(cka(x, 3 * x.flip(1) + 1), 6)
        1.0
    """
    x, y = _normalised(first), _normalised(second)
    if len(x) != len(y):
        raise ValueError(f"CKA needs the same samples on both sides, not {len(x)} and {len(y)}")
    return _alignment(x, y)


def block_cka(model: nn.Module, image: Tensor, blocks: Iterable[nn.Module] | None = None) -> Tensor:
    """The `cka` between the outputs of every two blocks, in the order that they run: a symmetric matrix.

    Args:
        model: Any module.
        image: Its input, (C, H, W).
        blocks: Modules within it, whose outputs are maps of one size. Left out, the repeated blocks of a
            network from `create_model` or `from_pretrained`, or else the model's children.

    Examples:
        >>> from attnlayers import create_model
        >>> block_cka(create_model("mlaan-x2", depth=3), torch.rand(3, 16, 16)).shape
        torch.Size([3, 3])
    """
    if blocks is None and isinstance(model, Foreign):
        blocks = find_blocks(model, image)
    elif blocks is None:
        blocks = model.repeated_blocks() if isinstance(model, Network) else model.children()

    def keep(_: Tensor, output: Any) -> Tensor:
        x = output if isinstance(output, Tensor) else output[0]
        return _normalised(x.flatten(0, 1) if x.ndim == 3 else x)  # tokens are (B, H W, C)

    outputs = watch(model, image, blocks, keep)
    if len({len(each) for each in outputs}) != 1:
        raise ValueError("CKA needs blocks that the model calls, and whose outputs have one height and width")
    matrix = torch.empty(len(outputs), len(outputs), dtype=torch.float64)
    for i, j in combinations_with_replacement(range(len(outputs)), 2):
        matrix[i, j] = matrix[j, i] = _alignment(outputs[i], outputs[j])
    return matrix


def _normalised(x: Tensor) -> Tensor:
    """Centred rows, scaled so that their alignment with themselves is 1."""
    if x.ndim not in (2, 4):
        raise ValueError(f"expected (samples, features) or (B, C, H, W), not {tuple(x.shape)}")
    rows = x.detach().cpu().double().movedim(1, -1).flatten(0, -2)
    rows = rows - rows.mean(0)
    return rows / _alignment(rows, rows) ** 0.25


def _alignment(x: Tensor, y: Tensor) -> float:
    """``|X^T Y|^2``, through whichever of the samples and the features are fewer."""
    if len(x) ** 2 < x.shape[1] * y.shape[1]:
        return float(((x @ x.T) * (y @ y.T)).sum())
    return float((x.T @ y).square().sum())
