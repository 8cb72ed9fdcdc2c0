"""The frame that the window transformers share: padding, head, groups of blocks, long skip and tail."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import check_choice, check_flags, check_int, check_number
from ..layers.factory import Factory, conv3x3
from ..layers.norms import LayerNorm2d
from ..layers.slots import SLOTS, build_part
from ..layers.window import MAX_WINDOW, default_heads
from ..ops import channels_last, fx_leaf
from .image_model import MAX_DEPTH, ImageModel, Tiling, check_image, mean_colour
from .upsamplers import ClassicalUpsampler, in_full_precision

Upsampler = Literal["classical", "direct", "residual"]


def per_group(dim: int, depths: Sequence[int], num_heads: int | Sequence[int] | None) -> dict[str, list[int]]:
    """The settings ``depths`` and ``num_heads``, checked, with one entry for each group."""
    if not isinstance(depths, Sequence) or not depths:
        raise ValueError(f"depths must list the number of blocks in each group, not {depths!r}")
    for depth in depths:
        check_int("each of depths", depth)
    check_int("the sum of depths", sum(depths), 1, MAX_DEPTH)
    heads = num_heads if isinstance(num_heads, Sequence) else [num_heads] * len(depths)
    if len(heads) != len(depths):
        raise ValueError(f"num_heads must be one count or {len(depths)}, not {num_heads!r}")
    return {"depths": list(depths), "num_heads": [default_heads(dim, count) for count in heads]}


class Transformer(ImageModel):
    """``s = conv3x3(image);  out = tail(conv3x3(LN(groups(LN(s)))) + s)``, on the padded, centred image.

    It reads the family's ``settings``, and a family may replace `make_conv`, `make_tail` and `pad`.
    """

    upsamplers: ClassVar[tuple[str, ...]] = get_args(Upsampler)
    added_settings: ClassVar[dict[str, Any]] = dict.fromkeys(["mean", *SLOTS])

    def __init__(self, groups: Iterable[nn.Module], factory: Factory) -> None:
        settings = self.settings
        super().__init__(settings["scale"], settings["in_chans"])
        dim, upsampler = settings["dim"], settings["upsampler"]
        check_choice("upsampler", upsampler, self.upsamplers)
        check_int("window_size", settings["window_size"], 1, MAX_WINDOW)
        check_number("img_range", settings["img_range"], 1e-6)
        check_flags(subtract_mean=settings["subtract_mean"])
        if settings["mean"] is not None:
            check_number("mean", settings["mean"], 0, 1)
        if upsampler == "residual" and self.scale != 1:
            raise ValueError(f"upsampler='residual' does not enlarge, so it needs scale=1, not {self.scale}")
        self.head = conv3x3(self.in_chans, dim, factory)
        self.norm_in = self._make_norm(0, factory)
        self.groups = nn.Sequential(*groups)
        self.norm_out = self._make_norm(-1, factory)
        self.conv = self.make_conv(dim, factory)
        self.tail = self.make_tail(dim, factory)

    def _make_norm(self, group: int, factory: Factory) -> nn.Module:
        """The norm beside this group, which is offered what the group's first block offers."""
        settings = self.settings
        offered = {"num_heads": settings["num_heads"][group], "window_size": settings["window_size"], "shift": False}
        return build_part("norm_layer", settings["norm_layer"], LayerNorm2d, settings["dim"], offered | factory)

    def make_conv(self, dim: int, factory: Factory) -> nn.Module:
        """What follows the groups, before the long skip."""
        return conv3x3(dim, dim, factory)

    def make_tail(self, dim: int, factory: Factory) -> nn.Module:
        """Build the upsampler."""
        if self.settings["upsampler"] == "classical":
            return ClassicalUpsampler(dim, self.in_chans, self.scale, factory)
        return conv3x3(dim, self.in_chans * self.scale**2, factory)

    def pad(self, image: Tensor) -> Tensor:
        """The image, extended at its bottom and right to whole windows."""
        return _reflect_to_windows(image, self.settings["window_size"])

    def stock_tiling(self) -> Tiling:
        """Return the tiling that suits the paper's parts."""
        dim, window = self.settings["dim"], self.settings["window_size"]
        floats = int(dim * (20 + 2 * self.settings["mlp_ratio"]))
        return Tiling(256, window, overlap=32, margin=8, floats_per_pixel=floats + 24 * self.scale**2)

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
        height, width = image.shape[2], image.shape[3]
        mean = mean_colour(image, self.settings["mean"]) if self.settings["subtract_mean"] else 0.0
        padded = self.pad(image)
        x = (padded - mean) * self.settings["img_range"]
        shallow = in_full_precision(self.head, channels_last(x, self.in_chans))
        features = self.conv(self.norm_out(self.groups(self.norm_in(shallow)))) + shallow
        if self.settings["upsampler"] in ("direct", "residual"):
            out = F.pixel_shuffle(in_full_precision(self.tail, features), self.scale)
        else:
            out = self.tail(features)
        if self.settings["upsampler"] == "residual":
            out = out + x
        return (out[..., : height * self.scale, : width * self.scale] / self.settings["img_range"] + mean).contiguous()


def whole_windows(image: Tensor, axis: int, window: int) -> Tensor:
    """The positions along an axis, up to the end of its last window."""
    return torch.arange((image.shape[axis] + window - 1) // window * window, device=image.device)


@fx_leaf
def _reflect_to_windows(image: Tensor, window: int) -> Tensor:
    """Reflect about the last pixel; or repeat it, where the image is too small for the official code."""
    for axis in (2, 3):
        positions, last = whole_windows(image, axis, window), image.shape[axis] - 1
        reflected = torch.minimum(positions, 2 * last - positions)
        image = image.index_select(axis, torch.where(reflected[-1] >= 0, reflected, positions.clamp(max=last)))
    return image
