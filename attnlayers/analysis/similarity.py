"""Centred kernel alignment: how alike two sets of activations are."""

from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor, nn

from ..models.adapter import ForeignModel
from ..models.image_model import ImageModel
from .blocks import find_blocks
from .hooks import watch


def cka(first: Tensor, second: Tensor) -> float:
    """Compute the linear centred kernel alignment (CKA) of two sets of activations.

    Args:
        first: Activations shaped (samples, features), or a (B, C, H, W) map whose pixels are the samples.
        second: Activations of the same samples. The number of features may differ.

    Returns:
        1 for activations that differ only by a rotation and a scale, and near 0 for unrelated ones. Activations that
        never vary give NaN.

    Raises:
        ValueError: If the shapes are not those above, or the numbers of samples differ.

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
    """Compute the `cka` between the outputs of every two blocks of a model.

    Args:
        model: Any module.
        image: Its input, (C, H, W).
        blocks: Modules within it, whose outputs are maps of one size. Left out, the repeated blocks of a
            network from `create_model` or `from_pretrained`, or else the model's children.

    Returns:
        A symmetric (blocks, blocks) matrix, with the blocks in the order that they run.

    Raises:
        ValueError: If the model calls none of the blocks, or their outputs differ in height or width.

    Examples:
        >>> from attnlayers import create_model
        >>> block_cka(create_model("mlaan-x2", depth=3), torch.rand(3, 16, 16)).shape
        torch.Size([3, 3])
    """
    if blocks is None and isinstance(model, ForeignModel):
        blocks = find_blocks(model, image)
    elif blocks is None:
        blocks = model.repeated_blocks() if isinstance(model, ImageModel) else model.children()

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
    """Return one row for each sample, centred, and scaled so that the rows' alignment with themselves is 1."""
    if x.ndim not in (2, 4):
        raise ValueError(f"expected (samples, features) or (B, C, H, W), not {tuple(x.shape)}")
    rows = x.detach().cpu().double().movedim(1, -1).flatten(0, -2)
    rows = rows - rows.mean(0)
    return rows / _alignment(rows, rows) ** 0.25


def _alignment(x: Tensor, y: Tensor) -> float:
    """Compute ``|X^T Y|^2``. With few samples, their Gram matrices are the cheaper way."""
    if len(x) ** 2 < x.shape[1] * y.shape[1]:
        return float(((x @ x.T) * (y @ y.T)).sum())
    return float((x.T @ y).square().sum())
