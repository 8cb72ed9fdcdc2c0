"""The second half of a transformer block: a norm and an MLP."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_int, hidden_width
from ..ops import to_map, to_tokens
from .factory import Device, Factory, init_transformer
from .norms import LayerNorm2d
from .slots import Slot, build_activation, build_part


class FeedForward(nn.Module):
    """``MLP(LN(x))``."""

    def __init__(self, norm: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.norm, self.mlp = norm, mlp

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape, without a residual."""
        return self.mlp(self.norm(x))


class MLP(nn.Module):
    """``conv1x1(GELU(conv1x1(x)))``."""

    def __init__(self, dim: int, mlp_ratio: float, act_layer: Slot, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        hidden, factory = hidden_width(dim, mlp_ratio), Factory(device=device, dtype=dtype)
        self.fc1 = nn.Conv2d(dim, hidden, 1, **factory)
        self.act = build_activation(act_layer, nn.GELU, factory)
        self.fc2 = nn.Conv2d(hidden, dim, 1, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        init_transformer(self.fc1, self.fc2)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape."""
        return self.fc2(self.act(self.fc1(x)))


def build_feed_forward(
    dim: int, mlp_ratio: float, norm_layer: Slot, act_layer: Slot, mlp_layer: Slot, offered: Mapping[str, Any]
) -> FeedForward:
    """Build a block's second half from its slots, and the keywords that it offers them."""
    stock = partial(MLP, mlp_ratio=mlp_ratio, act_layer=act_layer)
    norm = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
    return FeedForward(norm, build_part("mlp_layer", mlp_layer, stock, dim, offered))


class ConvFeedForward(nn.Module):
    """ATD's: ``h = GELU(fc1(LN(x)));  y = fc2(h + GELU(depthwise(h)))``."""

    def __init__(
        self, norm: nn.Module, dim: int, mlp_ratio: float, kernel_size: int, act_layer: Slot, factory: Factory
    ) -> None:
        super().__init__()
        check_int("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size={kernel_size} must be odd; use {kernel_size - 1} or {kernel_size + 1}")
        hidden = hidden_width(dim, mlp_ratio)
        self.dim, self.hidden = dim, hidden
        self.norm = norm
        self.fc1 = nn.Linear(dim, hidden, **factory)
        self.act1 = build_activation(act_layer, nn.GELU, factory)
        self.depthwise = nn.Conv2d(hidden, hidden, kernel_size, padding=kernel_size // 2, groups=hidden, **factory)
        self.act2 = build_activation(act_layer, nn.GELU, factory)
        self.fc2 = nn.Linear(hidden, dim, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        init_transformer(self.fc1, self.fc2)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape, without a residual."""
        h = self.act1(self.fc1(to_tokens(self.norm(x), self.dim)))
        local = to_tokens(self.depthwise(to_map(h)), self.hidden)
        return to_map(self.fc2(h + self.act2(local)))
