"""Local attribution maps (Gu and Dong, arXiv 2011.11036): which input pixels a patch of the output draws on."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import check_int, check_number
from ..models.probing import evaluating
from .hooks import as_batch


class Attribution(NamedTuple):
    """What `attribute` returns."""

    map: Tensor
    """(H, W): each input pixel's signed share of the edges that the patch gains over a blurred input's."""
    diffusion_index: float
    """100 (1 - the Gini coefficient of the map's magnitudes): from 0 for one pixel to 100 for all alike."""
    box: tuple[int, int, int, int]
    """The patch, as (top, left, height, width) in input pixels."""


def attribute(
    model: nn.Module,
    image: Tensor,
    *,
    centre: tuple[int, int] | None = None,
    patch: int = 4,
    steps: int = 20,
    sigma: float = 1.2,
    advance: Callable[[], object] = lambda: None,
) -> Attribution:
    """Compute the local attribution map of any super-resolution model, and its diffusion index.

    It integrates the gradient of the patch's edge strength along a path from the blurred image to the image.

    Args:
        model: Any module from (1, C, H, W) to an image a whole number of times as large, or as large.
        image: The model's input, (C, H, W) in [0, 1]. Indices are comparable only at one image size.
        centre: The patch's (row, column) in input pixels. Left out, the middle of the image.
        patch: Its side in input pixels: 16 output pixels at x4, by default.
        steps: The number of points on the path. Each costs a forward and a backward pass.
        sigma: The deviation of the blur where the path starts, in input pixels.
        advance: A function that is called after each step, for a progress bar.

    Returns:
        A named tuple. ``map`` is (H, W), and holds each input pixel's signed share of the patch's edge strength.
        ``diffusion_index`` runs from 0, if one pixel has it all, to 100, if all pixels count alike. ``box`` is the
        patch, as (top, left, height, width).

    Raises:
        ValueError: If the image is not one float image in [0, 1], or the patch does not fit in it.

    Examples:
        >>> result = attribute(nn.Conv2d(3, 3, 3, padding=1), torch.rand(3, 20, 30))
        >>> result.map.shape, result.box
        (torch.Size([20, 30]), (8, 13, 4, 4))
    """
    check_int("patch", patch, 2)
    check_int("steps", steps)
    check_number("sigma", sigma, 0.1, 100)
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model):
        image = as_batch(model, image).clone()
        box = _box(image.shape[2], image.shape[3], centre, patch)
        total = torch.zeros_like(image)
        for before, after in pairwise(_blur(image, sigma * (1 - step / steps)) for step in range(steps + 1)):
            point = ((before + after) / 2).requires_grad_()
            (gradient,) = torch.autograd.grad(edge_strength(model(point), image.shape[2], box), point)
            total += gradient * (after - before)
            advance()
    shares = total[0].sum(0).cpu()
    return Attribution(shares, diffusion_index(shares), box)


def diffusion_index(shares: Tensor) -> float:
    """100 (1 - the Gini coefficient of the magnitudes), or 0 if all are zero.

    >>> diffusion_index(torch.tensor([1.0, -1.0, 0.0, 0.0]))
    50.0
    """
    ordered = shares.double().abs().flatten().sort().values
    count = len(ordered)
    gini = (torch.arange(1 - count, count, 2) * ordered).sum() / (count * ordered.sum())
    return 100 * (1 - float(gini)) if ordered.any() else 0.0


def edge_strength(output: Tensor, input_height: int, box: tuple[int, int, int, int]) -> Tensor:
    """The sum of the intensity's gradient magnitudes over the patch of a (1, C, H, W) output."""
    if output.ndim != 4 or output.shape[2] % input_height:
        raise ValueError(f"the model's output, {tuple(output.shape)}, is not its input enlarged by a whole factor")
    top, left, height, width = (n * (output.shape[2] // input_height) for n in box)
    plane = output[0, :, top : top + height, left : left + width].mean(0)
    return torch.stack([plane.diff(dim=0)[:, :-1], plane.diff(dim=1)[:-1]]).norm(dim=0).sum()


def _box(height: int, width: int, centre: tuple[int, int] | None, patch: int) -> tuple[int, int, int, int]:
    row, column = centre or (height // 2, width // 2)
    check_int("the centre's row", row, 0, height - 1)
    check_int("the centre's column", column, 0, width - 1)
    if patch > min(height, width):
        raise ValueError(f"a patch of {patch} pixels does not fit in an image of {width}x{height}")
    top, left = (min(max(at - patch // 2, 0), length - patch) for at, length in ((row, height), (column, width)))
    return top, left, patch, patch


def _blur(image: Tensor, sigma: float) -> Tensor:
    if sigma == 0:
        return image
    radius = int(3 * sigma) + 1
    weights = (-((torch.arange(-radius, radius + 1) / sigma) ** 2) / 2).double().softmax(0).to(image)
    planes = F.pad(image.transpose(0, 1), [radius] * 4, mode="replicate")
    return F.conv2d(planes, torch.outer(weights, weights)[None, None]).transpose(0, 1)
