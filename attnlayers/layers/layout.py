"""Layers take and return (B, C, H, W) and work on (B, H, W, C). Both moves here are views."""

from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor

from .. import ops

Device = torch.device | str | None


class Factory(TypedDict):
    """The keywords that every layer hands on to its parts."""

    device: Device
    dtype: torch.dtype | None


def to_tokens(x: Tensor, dim: int) -> Tensor:
    if x.ndim != 4 or x.shape[1] != dim:
        raise ValueError(f"expected a tensor of shape (B, {dim}, H, W), not {tuple(x.shape)}")
    return x.permute(0, 2, 3, 1)


def to_map(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def in_bands(function: Callable[..., Tensor], *maps: Tensor, halo: int = 0) -> Tensor:
    """`ops.in_bands` for a function of (B, C, H, W) maps."""

    def of_tokens(*bands: Tensor) -> Tensor:
        return function(*map(to_map, bands)).permute(0, 2, 3, 1)

    return to_map(ops.in_bands(of_tokens, *(x.permute(0, 2, 3, 1) for x in maps), halo=halo))


def channels_last(x: Tensor, dim: int) -> Tensor:
    """The same (B, C, H, W) map, copied only if its channels are not already last in memory."""
    return to_map(to_tokens(x, dim).contiguous())
