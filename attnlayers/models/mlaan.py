"""The multi-level axial additive network."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import check_int
from ..layers.factory import Device, Factory, conv3x3
from ..layers.mlaab import MLAAB, count_heads
from ..layers.mlaw import split_heads
from ..layers.slots import SLOTS, Slot
from ..layers.stack import Stack
from ..ops import channels_last
from .image_model import MAX_DEPTH, ImageModel, Tiling, check_image, degradation_of
from .registry import Settings, at_each_scale, register_model
from .upsamplers import in_full_precision

VARIANTS: dict[str, Settings] = {"mlaan": {}, "mlaan-softmax": {"kernel": "softmax"}}


@register_model("MLAAN", variants=at_each_scale(VARIANTS))
class MLAAN(ImageModel):
    """The network of "Lightweight Single Image Super-Resolution with Multi-Level Axial Additive Network".

    ``s = conv3x3(image - 1/2);  out = shuffle(conv3x3(MLAABs(s) + s)) + bicubic(image)``

    The paper gives no width, head count or window size. Those, the centring of the input and the bicubic
    term are our choices.

    Args:
        scale: The upscaling factor. At 1, the network restores an image without enlarging it.
        in_chans: The number of channels of the image.
        dim: The number of feature channels.
        depth: The number of blocks.
        num_heads: The number of attention heads. It must divide ``dim`` and, without ``head_split``, be a multiple of
            4. The default is the count nearest to 8 whose heads are at least 4 channels wide.
        window_size: The side of a square attention window, in pixels.
        kernel: The type of attention: ``"softmax"`` for dot products, ``"additive"`` for efficient additive attention,
            or ``"none"`` for the ablation without attention.
        head_split: The numbers of heads for (rows, columns, windows). The default is a quarter, a quarter and half of
            ``num_heads``.
        mlp_ratio: The hidden width of the feature extraction module, as a multiple of ``dim``.
        attn_layer: Replaces `MLAW`, with its ``kernel`` and ``head_split``. See `register_layer`.
        norm_layer: Replaces each LayerNorm.
        act_layer: Replaces each GELU.
        mlp_layer: Replaces `FEM`, with its ``mlp_ratio`` and its activation.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> MLAAN(scale=3, depth=2)(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 30, 39])
    """

    added_settings: ClassVar[dict[str, Any]] = dict.fromkeys(SLOTS)

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 64,
        depth: int = 24,
        num_heads: int | None = None,
        window_size: int = 8,
        kernel: Literal["additive", "softmax", "none"] = "additive",
        head_split: Sequence[int] | None = None,
        mlp_ratio: float = 2.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        mlp_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_int("depth", depth, 1, MAX_DEPTH)
        check_int("dim", dim)
        if attn_layer is None:
            head_split = split_heads(dim, num_heads, head_split)
            self.settings["head_split"] = list(head_split)
        self.settings["num_heads"] = count_heads(dim, num_heads, head_split, attn_layer)
        super().__init__(scale, in_chans)
        factory = Factory(device=device, dtype=dtype)
        blocks = [
            MLAAB(
                dim,
                num_heads=self.settings["num_heads"],
                window_size=window_size,
                kernel=kernel,
                head_split=head_split,
                mlp_ratio=mlp_ratio,
                attn_layer=attn_layer,
                norm_layer=norm_layer,
                act_layer=act_layer,
                mlp_layer=mlp_layer,
                **factory,
            )
            for _ in range(depth)
        ]
        self.head = conv3x3(in_chans, dim, factory)
        self.blocks = Stack(blocks)
        self.tail = conv3x3(dim, in_chans * scale**2, factory)

        # Start close to bicubic, with blocks close to the identity. A replacement keeps its own start.
        _shrink(self.tail, 0.02)
        for each in blocks:
            if mlp_layer is None:
                _shrink(each.get_submodule("fem.reduce"), 0.1)
            if attn_layer is None and kernel != "none":
                _shrink(each.get_submodule("attention.proj"), 0.1)

    def stock_tiling(self) -> Tiling:
        """Return the tiling that suits the paper's parts."""
        floats = int(self.settings["dim"] * (26 + 3 * self.settings["mlp_ratio"])) + 4 * self.in_chans * self.scale**2
        # Zero padding draws a frame of two pixels. Models of other degradations keep it, as their papers' results do.
        border = 2 if (degradation_of(self) or {}).get("name") == "real" else 0
        return Tiling(256, self.settings["window_size"], overlap=24, margin=4, floats_per_pixel=floats, border=border)

    def forward(self, image: Tensor) -> Tensor:
        """Upscale a batch of images.

        Args:
            image: A batch of float images in [0, 1], shaped (B, ``in_chans``, H, W), of any height and width.

        Returns:
            The images, ``scale`` times as high and as wide. They are not clamped.

        Raises:
            ValueError: If ``image`` has another shape, or is not of floats.
        """
        check_image(image, self.in_chans)
        shallow = in_full_precision(self.head, channels_last(image - 0.5, self.in_chans))
        base = F.interpolate(image.to(shallow.dtype).contiguous(), scale_factor=self.scale, mode="bicubic")
        return base + F.pixel_shuffle(in_full_precision(self.tail, self.blocks(shallow) + shallow), self.scale)


@torch.no_grad()
def _shrink(module: nn.Module, factor: float) -> None:
    for parameter in module.parameters():
        parameter.mul_(factor)
