"""The parts of efficient additive attention. Maps are (B, H, W, heads, d)."""

import torch
from torch import Tensor

from . import portable
from .neighbourhoods import Tiles, map_tiles
from .pointwise import linear, widen

_WITHIN_TILE = (2, 4)


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """``k * sum_i softmax(logits)_i q_i``, the softmax and the sum running over each neighbourhood.

    ``logits`` is (B, H, W, heads, 1). Only reductions and broadcasts over views of the maps are used.
    """
    if portable.is_exporting_onnx():
        return portable.additive_context(q, k, logits, neighbourhood)
    return map_tiles(_context_of_tiles, neighbourhood, q, k, logits)


def _context_of_tiles(q: Tensor, k: Tensor, logits: Tensor) -> Tensor:
    logits = widen(logits)
    weights = (logits - logits.detach().amax(_WITHIN_TILE, keepdim=True)).exp()
    summary = (weights * q).sum(_WITHIN_TILE, keepdim=True) / weights.sum(_WITHIN_TILE, keepdim=True)
    return k * summary.to(k.dtype)


def headwise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A separate linear map for each head: ``weight`` is (heads, d out, d in) and ``bias`` (heads, d)."""
    if x.is_meta:  # where cost is counted, and the zeros below are no part of it
        return torch.einsum("...ni,noi->...no", x, weight) + bias
    # One product with a block-diagonal matrix is several times faster than a narrow product a head.
    heads, width = bias.shape
    diagonal = torch.eye(heads, device=weight.device, dtype=weight.dtype)
    matrix = (diagonal[:, None, :, None] * weight[:, :, None, :]).reshape(heads * width, heads * width)
    return linear(x.flatten(-2), matrix, bias.flatten()).unflatten(-1, (heads, width))
