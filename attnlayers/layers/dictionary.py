"""ATD's three ideas: attention to a token dictionary, its refinement, and attention within categories."""

import math

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_int
from ..ops import split_qkv, to_map, to_tokens
from .factory import Device, Factory, init_transformer
from .layout import project_heads
from .window import ProjectedAttention

_FIRST_LOG_TEMPERATURE = math.log(10)


class TDCA(nn.Module):
    """Token dictionary cross-attention: each pixel attends to M dictionary tokens.

    Paper: Transcending the Limit of Local Window: Advanced Super-Resolution Transformer with Adaptive
    Token Dictionary (arXiv 2401.08209).

    Equation: ``A = softmax(cos(X Wq, D Wk) (1 + clamp(s, 0, 1) ln M));  y = A (D Wv)``.

    Shapes: x (B, C, H, W) and the dictionary, (M, C) or (B, M, C), to y (B, C, H, W) and the similarity
    map A (B, H W, M).

    Cost: ``H W (C r + M r + M C) + M C (r + C)`` multiply-adds, where ``M = num_tokens`` and ``r = reduced_dim``:
    linear in the pixels.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_tokens: The number of tokens in the dictionary, M.
        reduced_dim: The width r of the queries and keys that compare pixels with dictionary tokens.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> y, similarity = TDCA(48)(torch.randn(1, 48, 5, 7), torch.randn(64, 48))
        >>> y.shape, similarity.shape
        (torch.Size([1, 48, 5, 7]), torch.Size([1, 35, 64]))
    """

    def __init__(
        self,
        dim: int,
        *,
        num_tokens: int = 64,
        reduced_dim: int = 8,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("dim", dim), ("num_tokens", num_tokens), ("reduced_dim", reduced_dim)):
            check_int(name, value)
        factory = Factory(device=device, dtype=dtype)
        self.dim, self.num_tokens = dim, num_tokens
        self.query = nn.Linear(dim, reduced_dim, **factory)
        self.key = nn.Linear(dim, reduced_dim, **factory)
        self.value = nn.Linear(dim, dim, **factory)
        self.sharpness = nn.Parameter(torch.empty(num_tokens, **factory))  # s
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        nn.init.constant_(self.sharpness, 0.5)
        init_transformer(self)

    def temperature(self) -> Tensor:
        """The factor on each dictionary token's cosine, (M,)."""
        return 1 + self.sharpness.clamp(0.0, 1.0) * math.log(self.num_tokens)

    def forward(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        """Let each pixel attend to the dictionary.

        Args:
            x: A feature map, (B, C, H, W).
            dictionary: The dictionary: (M, C) for the whole batch, or (B, M, C) for each sample.

        Returns:
            The retrieved features, (B, C, H, W), without a residual, and the similarity map, (B, H W, M).

        Raises:
            ValueError: If the shapes of the arguments do not fit the layer or each other.
        """
        x = to_tokens(x, self.dim)
        check_dictionary(dictionary, self.num_tokens, self.dim)
        similarity = ops.cosine_attention(self.query(x).flatten(1, 2), self.key(dictionary), self.temperature())
        values = self.value(dictionary)
        return to_map((similarity.to(values.dtype) @ values).reshape_as(x)), similarity


class ADR(nn.Module):
    """Adaptive dictionary refinement: each dictionary token moves towards the pixels that chose it.

    Paper: Transcending the Limit of Local Window (arXiv 2401.08209).

    Equation: ``P = softmax over pixels of InstanceNorm(A^T);  D' = sigmoid(s) D + (1 - sigmoid(s)) P X``.
    The norm's bias cancels in the softmax; it is kept because official checkpoints have it.

    Shapes: the dictionary, (M, C) or (B, M, C), the similarity map (B, H W, M) and x (B, C, H, W), to the
    new dictionary (B, M, C).

    Cost: ``H W M C`` multiply-adds, where ``M = num_tokens``.

    Residual: the old dictionary is part of the new one.

    Args:
        dim: The number of channels, C.
        num_tokens: The number of tokens in the dictionary, M.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> ADR(48)(torch.randn(64, 48), torch.rand(2, 35, 64), torch.randn(2, 48, 5, 7)).shape
        torch.Size([2, 64, 48])
    """

    def __init__(
        self, dim: int, *, num_tokens: int = 64, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_int("num_tokens", num_tokens)
        factory = Factory(device=device, dtype=dtype)
        self.dim, self.num_tokens = dim, num_tokens
        self.norm_weight = nn.Parameter(torch.empty(num_tokens, **factory))
        self.norm_bias = nn.Parameter(torch.empty(num_tokens, **factory))
        self.inertia = nn.Parameter(torch.empty(num_tokens, 1, **factory))  # s
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        nn.init.ones_(self.norm_weight)
        nn.init.zeros_(self.norm_bias)
        nn.init.zeros_(self.inertia)

    def forward(self, dictionary: Tensor, similarity: Tensor, x: Tensor) -> Tensor:
        """Refine the dictionary.

        Args:
            dictionary: The dictionary: (M, C) for the whole batch, or (B, M, C) for each sample.
            similarity: The similarity map that `TDCA` returned, (B, H W, M).
            x: A feature map, (B, C, H, W).

        Returns:
            The new dictionary of each sample, (B, M, C).

        Raises:
            ValueError: If the shapes of the arguments do not fit the layer or each other.
        """
        x = to_tokens(x, self.dim)
        check_dictionary(dictionary, self.num_tokens, self.dim)
        _check_similarity(similarity, x)
        pooled = ops.pool_by_similarity(x.flatten(1, 2), similarity, self.norm_weight, self.norm_bias)
        return self.blend(dictionary, pooled)

    def blend(self, dictionary: Tensor, pooled: Tensor) -> Tensor:
        """The new dictionary, from the old one and the pixels that each of its tokens has pooled."""
        kept = self.inertia.sigmoid()
        return kept * dictionary + (1 - kept) * pooled


class ACMSA(ProjectedAttention):
    """Adaptive category-based self-attention: pixels attend to like pixels, however far away.

    Paper: Transcending the Limit of Local Window (arXiv 2401.08209).

    Equation: a pixel's category is the argmax of its row of A. The pixels are sorted by category, then by
    position, and cut into groups of ``g = min(H W, category_size)``. In each group,
    ``y = softmax(t Q K^T) V Wo``, with one learned temperature t of at most 100. The official code breaks
    ties as its device's unstable sort happens to; here the groups are the same everywhere.

    Shapes: x (B, C, H, W) and the similarity map (B, H W, M), to (B, C, H, W).

    Cost: ``4 H W C^2 + 2 H W C g`` multiply-adds for whole groups, where ``g = min(H W, category_size)``, and one sort.

    Residual: none.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        category_size: The number of pixels in each group of category attention.
        projected: If True, the input already holds q, k and v, as (B, 3 C, H, W), so that several layers can share one
            projection.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> ACMSA(48)(torch.randn(1, 48, 20, 10), torch.rand(1, 200, 64)).shape
        torch.Size([1, 48, 20, 10])
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        category_size: int = 128,
        projected: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        super().__init__(dim, num_heads, projected, factory)
        check_int("category_size", category_size)
        self.category_size = category_size
        self.log_temperature = nn.Parameter(torch.full((1, 1), _FIRST_LOG_TEMPERATURE, **factory))

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        super().reset_parameters()
        nn.init.constant_(self.log_temperature, _FIRST_LOG_TEMPERATURE)

    def temperature(self) -> Tensor:
        """The factor t on the scores, as a scalar."""
        return self.log_temperature.clamp(max=math.log(100)).exp().squeeze()

    def forward(self, x: Tensor, similarity: Tensor) -> Tensor:
        """Attend within groups of pixels of like category.

        Args:
            x: A feature map, (B, C, H, W). A layer built with ``projected=True`` takes (B, 3 C, H, W).
            similarity: The similarity map that `TDCA` returned, (B, H W, M).

        Returns:
            A map of shape (B, C, H, W), without a residual.

        Raises:
            ValueError: If the shapes of the arguments do not fit the layer or each other.
        """
        x = to_tokens(x, self.in_dim)
        _check_similarity(similarity, x)
        q, k, v = split_qkv(self.qkv(x), self.num_heads)
        categories = ops.Categories(similarity.argmax(-1), self.category_size)
        return project_heads(self.proj, ops.attention(q * self.temperature(), k, v, categories, scale=1.0))


@ops.fx_leaf
def check_dictionary(dictionary: Tensor, entries: int, dim: int) -> None:
    """Raise a ValueError unless the dictionary has this many entries of this width."""
    if dictionary.ndim not in (2, 3) or dictionary.shape[-2:] != (entries, dim):
        raise ValueError(f"expected a dictionary of shape ({entries}, {dim}), not {tuple(dictionary.shape)}")


@ops.fx_leaf
def _check_similarity(similarity: Tensor, x: Tensor) -> None:
    batch, pixels = x.shape[0], x.shape[1] * x.shape[2]
    if similarity.shape[:-1] != (batch, pixels):
        raise ValueError(f"expected a similarity map of shape ({batch}, {pixels}, M), not {tuple(similarity.shape)}")
