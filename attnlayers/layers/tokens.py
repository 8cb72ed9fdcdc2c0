"""Running a layer for maps inside a model that has another layout, or passes further arguments."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags, check_int

Size = Sequence[int]  # height and width


class TokenAdapter(nn.Module):
    """Runs any layer for (B, C, H, W) maps on a host's tokens, which are (B, N, C) or (B, H, W, C).

    Of (B, N, C), the first tokens, such as a class token, have no place in the map, and pass through unchanged. The
    others are the map's pixels, row by row.

    Args:
        layer: A module from (B, C, H, W) to the same shape.
        num_prefix_tokens: How many tokens come before the map's.
        grid_size: The map's (height, width). (B, N, C) tokens do not show it, so they need it here or in each call.
        channels_first: Whether the host passes (B, C, H, W) itself, as diffusers does.
        ignore: The names of the host's further arguments that are dropped, or True for all, also those without a
            name. Any other one must be None or False, so that no mask or condition is lost unnoticed.

    Raises:
        ValueError: If a setting is not valid.

    Examples:
        >>> from attnlayers import MLAW
        >>> TokenAdapter(MLAW(32), num_prefix_tokens=1, grid_size=(14, 14))(torch.randn(2, 1 + 14 * 14, 32)).shape
        torch.Size([2, 197, 32])
        >>> TokenAdapter(MLAW(32))(torch.randn(2, 5, 7, 32)).shape
        torch.Size([2, 5, 7, 32])
    """

    def __init__(
        self,
        layer: nn.Module,
        *,
        num_prefix_tokens: int = 0,
        grid_size: Size | None = None,
        channels_first: bool = False,
        ignore: Collection[str] | bool = ("temb",),
    ) -> None:
        super().__init__()
        check_int("num_prefix_tokens", num_prefix_tokens, 0)
        check_flags(channels_first=channels_first)
        if grid_size is not None:
            _check_grid(grid_size)
            for side in grid_size:
                check_int("each side of grid_size", side)
        if isinstance(ignore, str) or not isinstance(ignore, Collection | bool):
            raise ValueError(f"ignore must be a list of names, or True, not {ignore!r}")
        self.layer, self.num_prefix_tokens, self.grid_size = layer, num_prefix_tokens, grid_size
        self.channels_first, self.ignore = channels_first, ignore

    def forward(self, x: Tensor, *others: Any, grid_size: Size | None = None, **keywords: Any) -> Tensor:
        """Apply the layer.

        Args:
            x: Tokens, (B, N, C) or (B, H, W, C). With ``channels_first``, a map, (B, C, H, W).
            others: The host's further arguments. A tuple or a list in the first place is ``grid_size``.
            grid_size: The map's (height, width) for this call.
            keywords: The host's further arguments, such as timm's ``attn_mask`` or diffusers' ``temb``.

        Returns:
            A contiguous tensor of the same shape.

        Raises:
            ValueError: If the grid is unknown or the tokens do not fill it, or an argument would be lost.
        """
        if grid_size is None and others and isinstance(others[0], tuple | list):
            grid_size, others = others[0], others[1:]
        if self.ignore is not True:
            for value in others:
                _check_unused(value, None)
            for name, value in keywords.items():
                if name not in (self.ignore or ()):
                    _check_unused(value, name)
        size = self.grid_size if grid_size is None else grid_size
        y = self.layer(_to_map(x, size, self.num_prefix_tokens, self.channels_first))
        return _from_map(y, x, self.num_prefix_tokens, self.channels_first)


def _check_grid(size: object) -> None:
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"grid_size must be (height, width), not {size!r}")


@ops.fx_leaf
def _check_unused(value: object, name: str | None) -> None:
    if value is None or value is False:
        return
    if name is None:
        raise ValueError("the layer cannot use the host's further arguments; to drop them, pass ignore=True")
    problem = "mask its attention by" if "mask" in name or name == "is_causal" else "use"
    raise ValueError(f"the layer cannot {problem} the host's {name}; to drop that, pass ignore=[{name!r}]")


@ops.fx_leaf
def _to_map(x: Tensor, size: Size | None, num_prefix_tokens: int, channels_first: bool) -> Tensor:
    if size is not None:
        _check_grid(size)
    if x.ndim == 4:
        x = x if channels_first else ops.rearrange(x, "b h w c -> b c h w")
        if num_prefix_tokens:
            raise ValueError("an input of four axes has no prefix tokens; leave out num_prefix_tokens")
        if size is not None and tuple(size) != x.shape[2:]:
            raise ValueError(f"the input is a map of {x.shape[2]}x{x.shape[3]}, unlike grid_size={size}")
        return x
    if x.ndim != 3 or channels_first:
        layouts = "(B, C, H, W)" if channels_first else "(B, N, C) or (B, H, W, C)"
        raise ValueError(f"expected a tensor of shape {layouts}, not {tuple(x.shape)}")
    pixels = x[:, num_prefix_tokens:]
    if size is None:
        raise ValueError(f"{pixels.shape[1]} tokens do not show their map's height and width; set grid_size")
    height, width = size
    if height * width != pixels.shape[1]:
        raise ValueError(
            f"{pixels.shape[1]} tokens are no map of {height}x{width}; set grid_size and num_prefix_tokens"
        )
    return ops.rearrange(pixels, "b (h w) c -> b c h w", h=height, w=width)


@ops.fx_leaf
def _from_map(y: Tensor, x: Tensor, num_prefix_tokens: int, channels_first: bool) -> Tensor:
    """The layer's result in the layout of ``x``. It is contiguous, since hosts call ``view`` on it."""
    if x.ndim == 4:
        return (y if channels_first else ops.rearrange(y, "b c h w -> b h w c")).contiguous()
    return torch.cat([x[:, :num_prefix_tokens], ops.rearrange(y, "b c h w -> b (h w) c")], 1)
