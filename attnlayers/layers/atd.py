"""The layer and the block of the adaptive token dictionary network."""

from functools import partial

import torch
from torch import Tensor, nn

from ..checks import check_flags, check_int
from ..ops import channels_last, to_map, to_tokens
from .dictionary import ACMSA, ADR, TDCA
from .factory import Device, Factory, conv3x3, init_normal, init_transformer
from .feed_forward import ConvFeedForward, build_feed_forward
from .norms import LayerNorm2d
from .slots import Slot, build_part
from .stack import Stack
from .window import WindowAttention, default_heads


class ATDLayer(nn.Module):
    """Window, category and dictionary attention side by side, then a convolutional MLP.

    Paper: Transcending the Limit of Local Window: Advanced Super-Resolution Transformer with Adaptive
    Token Dictionary (arXiv 2401.08209).

    Equation: with ``n = LN(x)``, whose one projection to q, k and v both self-attentions share:

        x = x + WindowAttention(q, k, v) + ACMSA(q, k, v, A) + TDCA(n, D)
        x = x + ConvFFN(LN(x))
        D = ADR(D, A, x)

    Shapes: x (B, C, H, W) and the dictionary, (M, C) or (B, M, C), to x and the refined dictionary.

    Cost: that of `WindowAttention`, plus ``mlp_ratio H W C (2 C + kernel_size^2)``, plus that of `TDCA` if
    ``use_tdca``, plus that of `ADR` if ``use_tdca and use_adr``, plus that of `ACMSA` if ``use_tdca and use_acmsa``,
    less ``3 H W C^2`` if ``use_tdca and use_acmsa``, since the two self-attentions share one projection.

    Residual: it adds its own, around both parts.

    Args:
        dim: The number of channels, C.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        shift: Whether to move the windows down and right by half a window.
        num_tokens: The number of tokens in the dictionary, M.
        reduced_dim: The width r of the queries and keys that compare pixels with dictionary tokens.
        category_size: The number of pixels in each group of category attention.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        kernel_size: The side of the MLP's depthwise convolution. It must be odd.
        use_tdca: If False, there is no dictionary, and so no TDCA, ADR or AC-MSA. This is an ablation.
        use_adr: If False, the dictionary is not refined. This is an ablation.
        use_acmsa: If False, there is no category attention. This is an ablation.
        attn_layer: Replaces the window attention, and gets the normalised map. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the convolutional MLP, with its ``mlp_ratio``, ``kernel_size`` and activations.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> x, dictionary = ATDLayer(48)(torch.randn(1, 48, 20, 10), torch.randn(64, 48))
        >>> x.shape, dictionary.shape
        (torch.Size([1, 48, 20, 10]), torch.Size([1, 64, 48]))
    """

    def __init__(
        self,
        dim: int,
        *,
        num_heads: int | None = None,
        window_size: int = 16,
        shift: bool = False,
        num_tokens: int = 64,
        reduced_dim: int = 8,
        category_size: int = 128,
        mlp_ratio: float = 1.0,
        kernel_size: int = 7,
        use_tdca: bool = True,
        use_adr: bool = True,
        use_acmsa: bool = True,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim)
        check_flags(shift=shift, use_tdca=use_tdca, use_adr=use_adr, use_acmsa=use_acmsa)
        factory = Factory(device=device, dtype=dtype)
        offered = {"num_heads": default_heads(dim, num_heads), "window_size": window_size, "shift": shift, **factory}
        use_acmsa = use_tdca and use_acmsa
        self.dim, self.window_shares_qkv = dim, attn_layer is None
        self.norm = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
        self.qkv = nn.Linear(dim, 3 * dim, **factory) if self.window_shares_qkv or use_acmsa else None
        self.window = build_part("attn_layer", attn_layer, partial(WindowAttention, projected=True), dim, offered)
        self.tdca = TDCA(dim, num_tokens=num_tokens, reduced_dim=reduced_dim, **factory) if use_tdca else None
        self.acmsa: ACMSA | None = None
        if use_acmsa:
            self.acmsa = ACMSA(dim, num_heads=num_heads, category_size=category_size, projected=True, **factory)
        self.feed_forward: nn.Module
        if mlp_layer is None:
            norm = build_part("norm_layer", norm_layer, LayerNorm2d, dim, offered)
            self.feed_forward = ConvFeedForward(norm, dim, mlp_ratio, kernel_size, act_layer, factory)
        else:
            self.feed_forward = build_feed_forward(dim, mlp_ratio, norm_layer, act_layer, mlp_layer, offered)
        self.adr = ADR(dim, num_tokens=num_tokens, **factory) if use_tdca and use_adr else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        if self.qkv is not None:
            init_transformer(self.qkv)

    def forward(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the three attentions and the MLP, and refine the dictionary.

        Args:
            x: A feature map, (B, C, H, W).
            dictionary: The dictionary: (M, C) for the whole batch, or (B, M, C) for each sample.

        Returns:
            A map of the same shape as ``x``, which includes the residual, and the dictionary for the next layer.

        Raises:
            ValueError: If the shapes of the arguments do not fit the layer or each other.
        """
        x, similarity = self._attend(channels_last(x, self.dim), dictionary)
        x = x + self.feed_forward(x)
        return x, dictionary if self.adr is None else self.adr(dictionary, similarity, x)

    def _attend(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor | None]:
        n, similarity = self.norm(x), None
        qkv = None if self.qkv is None else to_map(self.qkv(to_tokens(n, self.dim)))
        x = x + self.window(qkv if self.window_shares_qkv else n)
        if self.tdca is not None:
            retrieved, similarity = self.tdca(n, dictionary)
            x = x + retrieved
        if self.acmsa is not None:
            x = x + self.acmsa(qkv, similarity)
        return x, similarity


class DictionaryStack(Stack):
    """Layers applied in turn, each of which hands its refined dictionary to the next."""

    def forward(self, x: Tensor, dictionary: Tensor | None = None) -> Tensor:
        """Pass a map and a dictionary through all layers, and return the map."""
        for layer in self:
            x, dictionary = self.call(layer, x, dictionary)
        return x


class ATDBlock(nn.Module):
    """A learned dictionary and the layers that use and refine it: the drop-in form of ATD.

    Paper: Transcending the Limit of Local Window (arXiv 2401.08209).

    Equation: ``y = x + conv3x3(ATDLayers(x, D))``. Every second layer is shifted, and the last has no ADR.
    Each sample refines its own copy of D.

    Shapes: (B, C, H, W) to the same.

    Cost: ``depth`` times that of `ATDLayer`, plus ``9 H W C^2``, less that of `ADR` if ``use_tdca and use_adr``.

    Residual: it adds its own.

    Args:
        dim: The number of channels, C.
        depth: The number of layers.
        num_heads: The number of attention heads, which must divide ``dim``. The default is 4 up to 128 channels, 6
            below 256, and then one for each 32 channels, or the nearest count that divides ``dim``.
        window_size: The side of a square attention window, in pixels.
        shift: Whether every second layer has shifted windows.
        num_tokens: The number of tokens in the dictionary, M.
        reduced_dim: The width r of the queries and keys that compare pixels with dictionary tokens.
        category_size: The number of pixels in each group of category attention.
        mlp_ratio: The hidden width of the MLP, as a multiple of ``dim``.
        kernel_size: The side of the MLP's depthwise convolution. It must be odd.
        use_tdca: If False, there is no dictionary, and so no TDCA, ADR or AC-MSA. This is an ablation.
        use_adr: If False, the dictionary is not refined. This is an ablation.
        use_acmsa: If False, there is no category attention. This is an ablation.
        attn_layer: Replaces the window attention, and gets the normalised map. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces the convolutional MLP, with its ``mlp_ratio``, ``kernel_size`` and activations.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> ATDBlock(48, depth=2)(torch.randn(1, 48, 20, 10)).shape
        torch.Size([1, 48, 20, 10])
    """

    def __init__(
        self,
        dim: int,
        *,
        depth: int = 6,
        num_heads: int | None = None,
        window_size: int = 16,
        shift: bool = True,
        num_tokens: int = 64,
        reduced_dim: int = 8,
        category_size: int = 128,
        mlp_ratio: float = 1.0,
        kernel_size: int = 7,
        use_tdca: bool = True,
        use_adr: bool = True,
        use_acmsa: bool = True,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("depth", depth)
        check_flags(shift=shift, use_adr=use_adr)
        factory = Factory(device=device, dtype=dtype)
        self.dim = dim
        self.blocks = DictionaryStack(
            ATDLayer(
                dim,
                num_heads=num_heads,
                window_size=window_size,
                shift=shift and index % 2 == 1,
                num_tokens=num_tokens,
                reduced_dim=reduced_dim,
                category_size=category_size,
                mlp_ratio=mlp_ratio,
                kernel_size=kernel_size,
                use_tdca=use_tdca,
                use_adr=use_adr and index < depth - 1,
                use_acmsa=use_acmsa,
                attn_layer=attn_layer,
                norm_layer=norm_layer,
                act_layer=act_layer,
                mlp_layer=mlp_layer,
                **factory,
            )
            for index in range(depth)
        )
        self.conv = conv3x3(dim, dim, factory)
        self.dictionary = nn.Parameter(torch.empty(num_tokens, dim, **factory)) if use_tdca else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        if self.dictionary is not None:
            init_normal(self.dictionary, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layers, starting from the block's own dictionary, and then the convolution.

        Args:
            x: A feature map, (B, C, H, W).

        Returns:
            A map of the same shape, which includes the residual.

        Raises:
            ValueError: If ``x`` does not have four axes and ``dim`` channels.
        """
        x = channels_last(x, self.dim)
        return x + self.conv(self.blocks(x, self.dictionary))
