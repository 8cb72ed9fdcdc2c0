"""The cascading residual network."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_divides, check_flags, check_int
from ..layers.cascade import CascadingBlock, EfficientResidualBlock, ResidualBlock
from ..layers.factory import Device, Factory, conv3x3
from ..layers.slots import Slot
from ..layers.stack import Stack
from ..ops import channels_last
from .image_model import MAX_SCALE, RGB_MEAN, ImageModel, Tiling, check_image, mean_colour
from .key_layout import KeyLayout, Rules, State, count
from .registry import Settings, at_each_scale, register_model
from .upsamplers import ShuffleRounds, in_full_precision

VARIANTS: dict[str, Settings] = {"carn": {}, "carn-m": {"efficient": True, "groups": 4, "shared": True}}


@register_model("CARN", variants=at_each_scale(VARIANTS))
class CARN(ImageModel):
    """The network of "Fast, Accurate, and Lightweight Super-Resolution with Cascading Residual Network".

    A cascade of cascades of residual blocks (arXiv 1803.08664). One model holds an upsampler for each of
    its ``scales``: ``net(image)`` uses ``scale``, and ``net(image, scale=2)`` another.

    Args:
        scale: The upscaling factor that ``forward`` uses by default. At 1, the network restores an image without
            enlarging it.
        in_chans: The number of channels of the image.
        dim: The number of feature channels.
        scales: All factors that the model has an upsampler for. The default is 2, 3 and 4 if ``scale`` is one of those,
            and otherwise ``scale`` alone.
        depth: The number of steps in each cascade.
        efficient: Whether to use `EfficientResidualBlock`, as CARN-M does.
        groups: The number of groups in the convolutions of the efficient blocks and of the upsamplers.
        shared: Whether one unit serves all steps of a local cascade, as in CARN-M.
        local_cascade: If False, the residual blocks are simply chained. This is an ablation.
        global_cascade: If False, the cascading blocks are simply chained. This is an ablation.
        init: ``"paper"`` draws all weights and biases from U(-k, k), where k = 1 / sqrt(input channels). If left out,
            they have PyTorch's default, which for 3x3 convolutions is a third as wide.
        act_layer: Replaces each ReLU of the cascades. The upsamplers keep theirs. See `register_layer`.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> CARN()(torch.rand(1, 3, 10, 13), scale=3).shape
        torch.Size([1, 3, 30, 39])
    """

    added_settings: ClassVar[dict[str, Any]] = {"init": None, "act_layer": None}

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 64,
        scales: Sequence[int] | None = None,
        depth: int = 3,
        efficient: bool = False,
        groups: int = 1,
        shared: bool = False,
        local_cascade: bool = True,
        global_cascade: bool = True,
        init: Literal["paper"] | None = None,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if scales is None:
            scales = [2, 3, 4] if scale in (2, 3, 4) else [scale]
        if not isinstance(scales, Sequence):
            raise ValueError(f"scales must be a list of integers, not {scales!r}")
        for each in scales:
            check_int("scale", each, 1, MAX_SCALE)
        check_int("dim", dim)
        check_int("depth", depth, 1, 16)
        check_divides("groups", groups, dim)
        check_flags(efficient=efficient, local_cascade=local_cascade, global_cascade=global_cascade)
        super().__init__(scale, in_chans)
        self.scales = self.settings["scales"] = sorted(set(scales))
        self._check_scale(scale)
        factory = Factory(device=device, dtype=dtype)
        unit = partial(EfficientResidualBlock, groups=groups) if efficient else ResidualBlock
        block = partial(CascadingBlock, unit=unit, depth=depth, shared=shared, cascade=local_cascade)
        self.head = conv3x3(in_chans, dim, factory)
        self.body = CascadingBlock(dim, unit=block, depth=depth, cascade=global_cascade, act_layer=act_layer, **factory)
        self.upsamplers = nn.ModuleDict(
            {f"x{each}": ShuffleRounds(dim, each, factory, groups, relu=True) for each in self.settings["scales"]}
        )
        self.tail = conv3x3(dim, in_chans, factory)
        if init is not None:
            check_choice("init", init, ["paper"])
            for conv in _own_convolutions(self):
                for parameter in conv.parameters():
                    nn.init.uniform_(parameter, -(conv.in_channels**-0.5), conv.in_channels**-0.5)

    def block_stacks(self) -> list[Stack]:
        """Return the stacks that hold the repeated blocks."""
        return [self.body.units]  # whole cascades, since their fusions keep more memory than their units

    def stock_tiling(self) -> Tiling:
        """Return the tiling that suits the paper's parts."""
        dim, depth = self.settings["dim"], self.settings["depth"]
        reach = 2 * depth**2 + 3  # with this margin dropped, tiles equal the whole image
        floats = dim * (4 * depth + 20 + self.scale**2)
        return Tiling(max(384, 8 * reach), 1, overlap=2 * reach + 2, margin=reach, floats_per_pixel=floats)

    def forward(self, image: Tensor, scale: int | None = None) -> Tensor:
        """Upscale a batch of images.

        Args:
            image: A batch of float images in [0, 1], shaped (B, ``in_chans``, H, W), of any height and width.
            scale: One of the model's ``scales``. The default is its ``scale``.

        Returns:
            The images, ``scale`` times as high and as wide. They are not clamped.

        Raises:
            ValueError: If ``image`` has another shape or is not of floats, or if the model lacks this scale.
        """
        scale = self.scale if scale is None else scale
        check_image(image, self.in_chans)
        self._check_scale(scale)
        mean = mean_colour(image)
        features = self.body(in_full_precision(self.head, channels_last(image - mean, self.in_chans)))
        return (self.reconstruct(features, scale) + mean).contiguous()

    def reconstruct(self, features: Tensor, scale: int) -> Tensor:
        """The centred image, from the features."""
        return in_full_precision(self.tail, self.upsamplers[f"x{scale}"](features))

    def _check_scale(self, scale: int) -> None:
        if scale not in self.settings["scales"]:
            raise ValueError(f"scale={scale} is not among this model's scales, {self.settings['scales']}")


def _own_convolutions(module: nn.Module) -> Iterator[nn.Conv2d]:
    """All but those inside an ``act_layer``, which keeps its own start."""
    for name, child in module.named_children():
        if not name.startswith(("act", "after_fusions")):
            yield from [child] if isinstance(child, nn.Conv2d) else _own_convolutions(child)


def _infer(state: State) -> Settings:
    dim, in_chans = state["entry.weight"].shape[:2]
    if "upsample.up.body.0.weight" in state:
        rounds = range(count(state, "upsample.up.body.{}.weight", step=3))
        scales = [math.prod(math.isqrt(len(state[f"upsample.up.body.{3 * n}.weight"]) // dim) for n in rounds)]
    else:
        scales = [scale for scale in (2, 3, 4, 8) if f"upsample.up{scale}.body.0.weight" in state] or [1]
    for key, expected in _mean_shifts(in_chans).items():
        if key in state and (state[key].shape != expected.shape or (state[key] - expected).abs().max() > 1e-3):
            raise ValueError(f"its {key} is not the official mean colour's, which is not supported")
    return {
        "scale": max(scales),
        "in_chans": in_chans,
        "dim": dim,
        "scales": scales,
        "depth": count(state, "c{}.body.0.weight", start=1),
        "efficient": "b1.b1.body.4.weight" in state,
        "groups": dim // state["b1.b1.body.0.weight"].shape[1],
        "shared": "b1.b2.body.0.weight" not in state,
        "local_cascade": True,
        "global_cascade": True,
    }


def _rules(settings: Settings) -> Rules:
    steps = range(settings["depth"])
    return [
        (r"^head\.", "entry."),
        (r"^tail\.", "exit."),
        (r"^body\.", ""),
        *((rf"units\.{step}\.", f"b{step + 1}.") for step in steps),
        *((rf"fusions\.{step}\.", f"c{step + 1}.body.0.") for step in steps),
        *((rf"conv{n + 1}\.", f"body.{2 * n}.") for n in range(3)),
        *((rf"^upsamplers\.x(\d+)\.{n}\.", rf"upsample.up\1.body.{3 * n}.") for n in range(4)),
        *([(r"^upsample\.up\d+", "upsample.up")] if len(settings["scales"]) == 1 else []),
    ]


def _mean_shifts(channels: int) -> dict[str, Tensor]:
    mean = torch.tensor(RGB_MEAN) if channels == 3 else torch.zeros(channels)
    identity = torch.eye(channels)[..., None, None]
    return {
        "sub_mean.shifter.weight": identity,
        "sub_mean.shifter.bias": -mean,
        "add_mean.shifter.weight": identity,
        "add_mean.shifter.bias": mean,
    }


def _unreadable(settings: Settings) -> list[str]:
    return [key for key in ("local_cascade", "global_cascade") if not settings[key]]


CARN.official_layout = KeyLayout(
    marker="entry.weight",
    infer=_infer,
    rules=_rules,
    extras=lambda model: _mean_shifts(model.in_chans),
    extra_keys=r"^(sub|add)_mean\.shifter\.",
    unreadable=_unreadable,
    has_other_readers=False,
)
