"""The linear map that follows additive attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .tracing import fx_leaf, is_recording

_FEW_CHANNELS = 64  # up to this many, the products with zeros cost a CPU less than a pass over the map for each head


@fx_leaf
def headwise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A separate linear map for each head: ``weight`` is (heads, d out, d in) and ``bias`` (heads, d)."""
    is_faster_as_one = x.is_cuda or (x.is_cpu and bias.numel() <= _FEW_CHANNELS)
    if not is_recording() and is_faster_as_one:
        return _as_one_product(x, weight, bias)
    return torch.einsum("bhwni,noi->bhwno", x, weight) + bias


def _as_one_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Multiply by one block-diagonal matrix. A GPU would give each head's tiny product to a few of its cores alone."""
    is_same_head = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    matrix = (weight[:, :, None, :] * is_same_head[:, None, :, None]).reshape(bias.numel(), -1)
    return F.linear(x.flatten(3), matrix, bias.flatten()).unflatten(3, bias.shape)
