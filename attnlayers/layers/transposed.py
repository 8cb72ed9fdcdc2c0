"""Attention between channels."""

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_flags
from .factory import Device, Factory
from .layout import project_heads
from .window import ProjectedAttention


class TransposedAttention(ProjectedAttention):
    """Attention between the channels of each head, at a cost linear in the pixels.

    Paper: XCiT: Cross-Covariance Image Transformers (arXiv 2106.09681), and Restormer (arXiv 2111.09881).

    Equation: ``y = (softmax(t Q^T K) V^T)^T Wo`` in each head of width d, where each channel of Q and K has unit length
    over the pixels, and t is learned.

    Shapes: (B, C, H, W) to the same.

    Cost: ``4 H W C^2 + 2 H W C d`` multiply-adds, plus ``27 H W C`` if ``depthwise``. Here ``d = C / num_heads``.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        depthwise: Whether a depthwise 3x3 convolution follows the projection to q, k and v, as in Restormer.
        qkv_bias: Whether that projection and that convolution have a bias.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> TransposedAttention(64, depthwise=True)(torch.randn(1, 64, 30, 21)).shape
        torch.Size([1, 64, 30, 21])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        depthwise: bool = False,
        qkv_bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, False, factory, qkv_bias)
        check_flags(depthwise=depthwise)
        self.depthwise = None
        if depthwise:
            self.depthwise = nn.Conv2d(3 * dim, 3 * dim, 3, padding=1, groups=3 * dim, bias=qkv_bias, **factory)
        self.temperature = nn.Parameter(torch.ones(self.num_heads, 1, 1, **factory))

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        super().reset_parameters()
        nn.init.ones_(self.temperature)
        if self.depthwise is not None:
            self.depthwise.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Mix each head's channels by how alike they are over the whole map.

        Args:
            x: A feature map, (B, C, H, W).
            mask: Booleans, (B, H, W). Pixels where it is False have no effect on the others.

        Returns:
            A map of the same shape, without a residual.

        Raises:
            ValueError: If ``x`` or the mask has another shape.
        """
        qkv = self.qkv(ops.to_tokens(x, self.in_dim))
        if self.depthwise is not None:
            qkv = ops.to_tokens(self.depthwise(ops.to_map(ops.zero_masked(qkv, mask))))
        q, k, v = ops.split_qkv(qkv, self.num_heads)
        return project_heads(self.proj, ops.channel_attention(q, k, v, self.temperature, mask=mask))

    def extra_repr(self) -> str:
        """Describe the settings, for printing."""
        return f"num_heads={self.num_heads}"
