"""Masks, which say of each pixel whether it takes part."""

import torch
from torch import Tensor

from .tracing import fx_leaf


def check_mask(mask: Tensor | None, tokens: Tensor) -> None:
    """Raise a ValueError unless ``mask`` is None, or has one boolean for each of these (B, H, W, ...) tokens."""
    if mask is not None and (mask.dtype != torch.bool or mask.shape != tokens.shape[:3]):
        found = f"{mask.dtype} {tuple(mask.shape)}"
        raise ValueError(f"expected a boolean mask of shape (B, H, W) = {tuple(tokens.shape[:3])}, not {found}")


@fx_leaf
def zero_masked(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Set the masked pixels to zero.

    Args:
        tokens: Of shape (B, H, W, ...).
        mask: Booleans, (B, H, W), or None to keep every pixel.

    Returns:
        The tokens, with zeros where the mask is False.

    Raises:
        ValueError: If the mask has another shape or dtype.
    """
    check_mask(mask, tokens)
    return tokens if mask is None else tokens.masked_fill(~mask[(..., *[None] * (tokens.ndim - 3))], 0)
