"""The fused `HAB` and `OCAB`, for inference."""

from typing import Any

from timm.layers import Sigmoid, SqueezeExcite
from torch import Tensor, nn

from ..layers.cab import CAB
from ..layers.drop_path import DropPath
from ..layers.feed_forward import MLP, FeedForward
from ..layers.hat import HAB, OCAB
from .attention import WINDOWS, Settings, attend
from .stock import NORM, Fused, Part, convolution

_MLP = Part(
    MLP, fc1=convolution("channels", "hidden", "1"), act=Part(nn.GELU), fc2=convolution("hidden", "channels", "1")
)
_GATE = Part(
    SqueezeExcite,
    nn.Identity,
    fc1=convolution("channels", "squeezed", "1"),
    bn=Part(nn.Identity),
    act=Part(nn.ReLU),
    fc2=convolution("squeezed", "channels", "1"),
    gate=Part(Sigmoid, nn.Sigmoid),
)
_CAB = Part(
    CAB,
    compress=convolution("channels", "compressed", "3"),
    act=Part(nn.GELU),
    expand=convolution("compressed", "channels", "3"),
    gate=_GATE,
)
_BLOCK = Part(
    HAB,
    OCAB,
    norm=NORM,
    attention=WINDOWS,
    cab=_CAB,
    drop_path=Part(DropPath),
    feed_forward=Part(FeedForward, norm=NORM, mlp=_MLP),
    feed_forward_drop_path=Part(DropPath),
)


class FusedHAB(Fused, HAB):
    def forward(self, x: Tensor) -> Tensor:
        out = _fused(self, x, self.cab, self.cab_weight)
        return HAB.forward(self, x) if out is None else out


class FusedOCAB(Fused, OCAB):
    def forward(self, x: Tensor) -> Tensor:
        out = _fused(self, x, None, 0.0)
        return OCAB.forward(self, x) if out is None else out


def _fused(block: Any, x: Tensor, cab: CAB | None, cab_weight: float) -> Tensor | None:
    """The block's output, or None if the kernel cannot take the call."""
    weights = block.weights_for(x, _BLOCK, channels=block.dim, qkv=3 * block.dim)
    if weights is None or any(
        isinstance(each, DropPath) and each.training and each.drop_prob > 0 for each in block.children()
    ):
        return None
    if cab is not None and isinstance(cab.gate, SqueezeExcite) and cab.gate.add_maxpool:
        return None
    settings = Settings(
        channels=block.dim,
        norm_eps=block.norm.eps,
        hidden=weights.sizes["hidden"],
        mlp_norm_eps=block.feed_forward.norm.eps,
        compressed=weights.sizes.get("compressed", 0),
        squeezed=weights.sizes.get("squeezed", 0),
        cab_weight=cab_weight,
    )
    out = attend(x, weights, [(block.attention.num_heads, block.attention.windows)], settings)
    return None if out is None else out.to(x.dtype)
