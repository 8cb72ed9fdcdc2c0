"""The linear map that follows additive attention."""

import torch
from torch import Tensor


def headwise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A separate linear map for each head: ``weight`` is (heads, d out, d in) and ``bias`` (heads, d)."""
    return torch.einsum("bhwni,noi->bhwno", x, weight) + bias
