"""Running a layer for maps inside a model that works on tokens."""

import math

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_int


class TokenAdapter(nn.Module):
    """Runs any layer for (B, C, H, W) maps on the (B, N, C) tokens of a vision transformer.

    The first tokens, such as a class token, have no place in the map, and pass through unchanged. The others are the
    map's pixels, row by row.

    Args:
        layer: A module from (B, C, H, W) to the same shape.
        num_prefix_tokens: How many tokens come before the map's.
        grid_size: The map's (height, width). Left out, the map is square.

    Raises:
        ValueError: If ``num_prefix_tokens`` is negative.

    Examples:
        >>> from attnlayers import MLAW
        >>> TokenAdapter(MLAW(32), num_prefix_tokens=1)(torch.randn(2, 1 + 14 * 14, 32)).shape
        torch.Size([2, 197, 32])
    """

    def __init__(
        self, layer: nn.Module, *, num_prefix_tokens: int = 0, grid_size: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        check_int("num_prefix_tokens", num_prefix_tokens, 0)
        self.layer, self.num_prefix_tokens, self.grid_size = layer, num_prefix_tokens, grid_size

    def forward(
        self,
        x: Tensor,
        grid_size: tuple[int, int] | None = None,
        *,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Apply the layer.

        Args:
            x: Tokens, (B, N, C).
            grid_size: The map's (height, width) for this call.
            attn_mask: timm's blocks pass this. It must be None.
            is_causal: timm's blocks pass this. It must be False.

        Returns:
            Tokens of the same shape.

        Raises:
            ValueError: If the tokens do not fill the map, or attention is to be masked.
        """
        prefix, pixels = x[:, : self.num_prefix_tokens], x[:, self.num_prefix_tokens :]
        y = self.layer(_to_map(pixels, grid_size or self.grid_size, attn_mask, is_causal))
        return torch.cat([prefix, ops.rearrange(y, "b c h w -> b (h w) c")], 1)


@ops.fx_leaf
def _to_map(pixels: Tensor, size: tuple[int, int] | None, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
    if attn_mask is not None or is_causal:
        raise ValueError("a layer for maps cannot mask its attention")
    if pixels.ndim != 3:
        raise ValueError(f"expected tokens of shape (B, N, C), not {pixels.ndim} axes")
    height, width = size or (math.isqrt(int(pixels.shape[1])),) * 2
    if height * width != pixels.shape[1]:
        raise ValueError(
            f"{pixels.shape[1]} tokens are no map of {height}x{width}; set grid_size and num_prefix_tokens"
        )
    return ops.rearrange(pixels, "b (h w) c -> b c h w", h=height, w=width)
