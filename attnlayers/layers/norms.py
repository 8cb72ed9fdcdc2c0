"""Normalisation layers: LayerNorm for maps, and those of the single-image GAN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import to_map, to_tokens, without_autocast
from ..ops.backends.regions import join
from .factory import Factory


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of a (B, C, H, W) map.

    It takes the arguments of ``nn.LayerNorm``, with C as the first. So its ``eps`` is 1e-5, where timm's has 1e-6.

    Examples:
        >>> LayerNorm2d(64)(torch.randn(1, 64, 5, 7)).shape
        torch.Size([1, 64, 5, 7])
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each pixel's channels.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape.

        Raises:
            ValueError: If ``x`` does not have four axes and C channels.
        """
        return to_map(super().forward(to_tokens(x, self.normalized_shape[0])))


class SpectralConv(nn.Conv2d):
    """A 3x3 convolution whose weight is divided by its largest singular value.

    Each call in training takes one step of the power method. PyTorch's own parametrisation would put its private
    names into saved models, and its copies, such as a new stage, share one cache key.
    """

    left: Tensor
    right: Tensor

    def __init__(self, dim: int, out_dim: int, factory: Factory, padding: int = 0, bias: bool = True) -> None:
        super().__init__(dim, out_dim, 3, padding=padding, bias=bias, **factory)
        self.register_buffer("left", torch.empty(out_dim, **factory))
        self.register_buffer("right", torch.empty(9 * dim, **factory))
        self._reset_vectors()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        super().reset_parameters()
        if hasattr(self, "right"):  # nn.Conv2d's constructor calls this before the vectors exist
            self._reset_vectors()

    def _reset_vectors(self) -> None:
        if not self.weight.is_meta:
            for vector in (self.left, self.right):
                vector.copy_(F.normalize(vector.normal_(), dim=0))
            for _ in range(16):
                self._iterate()

    @torch.no_grad()
    def _iterate(self) -> None:
        matrix = self.weight.flatten(1)
        self.left.copy_(F.normalize(matrix.mv(self.right), dim=0))
        self.right.copy_(F.normalize(matrix.T.mv(self.left), dim=0))

    def normalised_weight(self) -> Tensor:
        """Return the weight, divided by its largest singular value."""
        with without_autocast(self.weight):
            if self.training:
                self._iterate()
            # Copies, since the next call moves the vectors, perhaps before this one's backward pass.
            return self.weight / self.left.clone().dot(self.weight.flatten(1).mv(self.right.clone()))

    def forward(self, x: Tensor) -> Tensor:
        """Convolve with the normalised weight."""
        return F.conv2d(x, self.normalised_weight(), self.bias, padding=self.padding)


class InstanceNorm(nn.GroupNorm):
    """Instance norm, computed as a batch norm of each sample, whose channels-last backward pass is much faster."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each channel of each sample."""
        return join([F.batch_norm(each, None, None, self.weight, self.bias, training=True) for each in x.split(1)], 0)


class Gain(nn.Module):
    """A learned factor on each channel."""

    def __init__(self, dim: int, start: float, factory: Factory) -> None:
        super().__init__()
        self.start = start
        self.weight = nn.Parameter(torch.empty(dim, 1, 1, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        nn.init.constant_(self.weight, self.start)

    def forward(self, x: Tensor) -> Tensor:
        """Scale the channels of a (B, C, H, W) map."""
        return x * self.weight.to(x.dtype)
