"""The single-image GAN with linear attention: a generator that grows, and its patch discriminator."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import check_choice, check_flags, check_int, check_number
from ..devices import float32_precision
from ..layers.factory import Device, Factory
from ..layers.linear import LinearAttention, SelfAttention
from ..layers.norms import Gain, InstanceNorm, SpectralConv
from ..layers.slots import Slot, build_activation, build_part
from ..ops import channels_last, to_map
from .base import ModelWithSettings
from .registry import register_model

MAX_STAGES = 16
MAX_SIDE = 65_535
SMALLEST_SIDE = 11  # the discriminator's patch
_TRIM = 3  # what a stage's three unpadded convolutions take from each border
_HEAD_TRIM = 1
_ACTIVATION = partial(nn.LeakyReLU, 0.05)

Size = tuple[int, int]


@register_model("LAGAN", variants={"lagan": {}})
class LAGAN(ModelWithSettings):
    """The generator of "Single Sample Generative Adversarial Network Based on Attention Using Linear Layers".

    It learns from one picture, and turns noise into new ones like it, from coarse to fine:

        x = stage_0(head(noise))
        x = enlarge(x) + residual_scale stage_i(enlarge(x) + amplitude_i noise)      for each later stage
        image = (1 + tanh(tail(x))) / 2

    A stage is three convolutions with attention among them. `sample` draws images, `grow` adds a stage, and
    `discriminator` builds the matching critic.

    Args:
        in_chans: The number of channels of the image, including alpha.
        dim: The number of feature channels.
        sizes: The (height, width) of each stage, which sampling scales in proportion.
        attention: The type of attention: ``"linear"``, ``"self"`` or ``"none"``.
        attention_after: Which convolution the attention follows, in each stage and in the discriminator: 1, 2 or 3.
        num_slots: The number of slots in each memory of linear attention, S.
        instance_norm: Whether to normalise after each of the generator's convolutions except the last. This is our
            addition to the paper.
        gain: The initial value of a learned factor on each of the discriminator's channels, or 0 for no such factor.
            This is our addition to the paper.
        padding: With ``"zeros"``, as in ConSinGAN, the first stage can tell where the borders are, which anchors the
            layout. With ``"replicate"`` it can too, but the later stages and the tail repeat their outermost pixels.
            ``"noise"`` does that as well, and gives the first stage a margin of noise, which frees the layout.
        row_embeddings: The number of learned vectors, spread evenly from top to bottom, that tell the first stage how
            high each pixel is. With 0, as in the paper, there are none.
        residual_scale: The factor on what each later stage adds. The paper's is 1.
        attn_layer: Replaces the attention, in the discriminator too. See `register_layer`.
        norm_layer: Replaces the generator's instance norms.
        act_layer: Replaces each leaky ReLU, in the discriminator too.
        device: The device to create the parameters on.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a setting is not valid. The message names valid values.

    Examples:
        >>> LAGAN(dim=8).sample(2, size=(30, 50), seed=0).shape
        torch.Size([2, 3, 30, 50])
    """

    amplitudes: Tensor
    added_settings: ClassVar[dict[str, Any]] = {
        "padding": "zeros",
        "row_embeddings": 0,
        "residual_scale": 1.0,
        **dict.fromkeys(["attn_layer", "norm_layer", "act_layer"]),
    }

    def __init__(
        self,
        *,
        in_chans: int = 3,
        dim: int = 64,
        sizes: Sequence[Sequence[int]] = ((25, 25), (79, 79), (250, 250)),
        attention: Literal["linear", "self", "none"] = "linear",
        attention_after: int = 2,
        num_slots: int = 64,
        instance_norm: bool = True,
        gain: float = 1.5,
        padding: Literal["zeros", "replicate", "noise"] = "zeros",
        row_embeddings: int = 0,
        residual_scale: float = 1.0,
        attn_layer: Slot = None,
        norm_layer: Slot = None,
        act_layer: Slot = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_int("dim", dim)
        check_choice("attention", attention, ("linear", "self", "none"))
        check_int("attention_after", attention_after, 1, 3)
        check_int("num_slots", num_slots)
        check_flags(instance_norm=instance_norm)
        check_number("gain", gain, 0, 1000)
        check_choice("padding", padding, ("zeros", "replicate", "noise"))
        check_int("row_embeddings", row_embeddings, 0)
        check_number("residual_scale", residual_scale, 0, 1000)
        if attention == "none" and attn_layer is not None:
            raise ValueError("attention='none' removes the attention that attn_layer replaces; leave out one of them")
        if not instance_norm and norm_layer is not None:
            raise ValueError("instance_norm=False removes the norms that norm_layer replaces; leave out one of them")
        if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= MAX_STAGES:
            raise ValueError(f"sizes must list a (height, width) for each of 1 to {MAX_STAGES} stages, not {sizes!r}")
        self.settings["sizes"] = [list(_checked(size)) for size in sizes]
        super().__init__(in_chans)
        factory = Factory(device=device, dtype=dtype)

        def unit(channels: int, zeros: int = 0) -> nn.Sequential:
            stock = partial(InstanceNorm, dim) if instance_norm else nn.Identity
            norm = build_part("norm_layer", norm_layer, stock, dim, factory)
            conv = SpectralConv(channels, dim, factory, zeros, bias=not instance_norm)
            return nn.Sequential(conv, norm, build_activation(act_layer, _ACTIVATION, factory))

        self.sees_borders, self.pads_with_zeros = padding != "noise", padding == "zeros"
        self.head = unit(in_chans, zeros=_HEAD_TRIM if self.sees_borders else 0)
        if row_embeddings:
            self.head.append(RowEmbedding(dim, row_embeddings, factory))
        self.stages = nn.ModuleList(
            _with_attention([unit(dim) for _ in range(3)], self.settings, factory) for _ in sizes
        )
        self.tail = nn.Conv2d(
            dim, in_chans, 3, padding=1, padding_mode="zeros" if self.pads_with_zeros else "replicate", **factory
        )
        self.register_buffer("amplitudes", torch.tensor([1.0] + [0.1] * (len(sizes) - 1), **factory))

    @property
    def size(self) -> Size:
        """The (height, width) of the last stage, which is that of the picture it learned."""
        height, width = self.settings["sizes"][-1]
        return height, width

    def grow(self, size: Sequence[int], amplitude: float) -> None:
        """Add a stage, which starts as a copy of the last and adds noise of this deviation."""
        check_int("the number of stages", len(self.stages) + 1, 1, MAX_STAGES)
        self.settings["sizes"].append(list(_checked(size)))
        self.stages.append(copy.deepcopy(self.stages[-1]))
        self.amplitudes = torch.cat([self.amplitudes, self.amplitudes.new_tensor([amplitude])])

    def discriminator(self) -> "PatchDiscriminator":
        """A new discriminator with this generator's settings, on its device. It is not saved with it."""
        return PatchDiscriminator(self.settings, Factory(device=self.amplitudes.device, dtype=self.amplitudes.dtype))

    def noise_shapes(self, size: Sequence[int] | None = None) -> list[tuple[int, int, int]]:
        """The (C, H, W) of each stage's input, for an image of this (height, width)."""
        size, shapes = self.size if size is None else _checked(size), []
        first_margin = 0 if self.sees_borders else _HEAD_TRIM + _TRIM
        for index, learned in enumerate(self.settings["sizes"]):
            # A norm needs more than one pixel.
            height, width = (max(2, round(a * b / c)) for a, b, c in zip(learned, size, self.size, strict=True))
            margin, channels = (_TRIM, self.settings["dim"]) if index else (first_margin, self.in_chans)
            shapes.append((channels, height + 2 * margin, width + 2 * margin))
        return shapes

    def noise(
        self, size: Sequence[int] | None = None, generator: torch.Generator | None = None, stages: slice = slice(None)
    ) -> list[Tensor]:
        """Draw the standard normal inputs of one image, for every stage or for a slice of the ``stages``.

        The noise is drawn on the device of ``generator``, so a CPU generator gives the same image on every device.
        Without one, it is drawn on the model's device.
        """
        device = self.amplitudes.device if generator is None else generator.device
        shapes = self.noise_shapes(size)[stages]
        draws = (torch.randn(1, h, w, c, generator=generator, device=device) for c, h, w in shapes)
        return [to_map(each.to(self.amplitudes)) for each in draws]

    def forward(self, noise: Sequence[Tensor]) -> Tensor:
        """Turn noise into images. To draw images, call `sample` instead.

        Args:
            noise: One map for each stage, as `noise` returns them. Several draws may be concatenated into batches.

        Returns:
            Images in [0, 1], shaped (B, ``in_chans``, H, W).

        Raises:
            ValueError: If ``noise`` is not a list with one map for each stage.
        """
        if isinstance(noise, Tensor) or len(noise) != len(self.stages):
            raise ValueError(f"expected a list of {len(self.stages)} maps from noise(); to draw images, call sample()")
        return self.to_image(self.features(noise))

    def features(self, noise: Sequence[Tensor], first: int = 0, x: Any = None) -> Tensor:
        """Run one stage for each map of noise, from the stage ``first``. ``x`` is the output of the one before."""
        for index, z in enumerate(noise, first):
            if index == 0:
                x = self.head(channels_last(z, self.in_chans))
                if self.sees_borders:
                    x = F.pad(_resize(x, [side + 2 for side in x.shape[2:]]), [_TRIM - 1] * 4)
                x = self.stages[0](x)
            else:
                enlarged = _resize(x, [side - 2 * _TRIM for side in z.shape[2:]])
                x = _resize(x, z.shape[2:]) if self.pads_with_zeros else F.pad(enlarged, [_TRIM] * 4, "replicate")
                detail = self.stages[index](x.addcmul(z, self.amplitudes[index]))
                x = enlarged.add(detail, alpha=self.settings["residual_scale"])
        return x

    def to_image(self, x: Tensor) -> Tensor:
        """Turn the last stage's `features` into images."""
        return (1 + self.tail(x).to(self.amplitudes.dtype).tanh()) / 2

    @torch.no_grad()
    def sample(self, count: int = 1, *, size: Sequence[int] | None = None, seed: int | None = None) -> Tensor:
        """New images in [0, 1], shaped (``count``, ``in_chans``, height, width).

        Args:
            count: How many. With one seed, the first images are the same whatever the count.
            size: Any (height, width). A larger one holds more of the scene, not a magnified one. Left out, it
                is the size of the picture learned.
            seed: Left out, the noise comes from PyTorch's global generator.

        Returns:
            The images, on the model's device.

        Raises:
            ValueError: If the count, the size or the seed is out of range.
        """
        check_int("count", count)
        if seed is not None:
            check_int("seed", seed, 0, 2**32 - 1)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return torch.cat([self.draw(size, generator) for _ in range(count)])

    @torch.no_grad()
    def draw(self, size: Sequence[int] | None, generator: torch.Generator | None) -> Tensor:
        """The next image of a generator's stream, as a batch of one."""
        height, width = self.size if size is None else _checked(size)
        model = copy.deepcopy(self).eval() if self.training else self  # or the spectral norms would move
        with float32_precision(tf32=False):
            return model(self.noise(size, generator))[..., :height, :width].contiguous()


class PatchDiscriminator(nn.Sequential):
    """Five unpadded convolutions: (B, C, H, W) images in [0, 1] to a score for each 11x11 patch."""

    def __init__(self, settings: Mapping[str, Any], factory: Factory) -> None:
        dim, gain = settings["dim"], settings["gain"]

        def unit(channels: int, out_dim: int, act_layer: Slot) -> nn.Module:
            scale = Gain(out_dim, gain, factory) if gain else nn.Identity()
            conv = SpectralConv(channels, out_dim, factory)
            return nn.Sequential(conv, scale, build_activation(act_layer, _ACTIVATION, factory))

        units = [unit(channels, dim, settings["act_layer"]) for channels in (settings["in_chans"], dim, dim, dim)]
        super().__init__(*_with_attention([*units, unit(dim, 1, nn.Identity)], settings, factory))

    def forward(self, input: Tensor) -> Tensor:
        """Score each patch. A higher score means more like the real image."""
        return super().forward(_centred(input))

    def features(self, image: Tensor, depth: int) -> list[Tensor]:
        """The activations after each of the first ``depth`` convolutions."""
        x, found = _centred(image), list[Tensor]()
        for part in self:
            if len(found) < depth:
                x = part(x)
                found += [x] if isinstance(part, nn.Sequential) else []
        return found


class RowEmbedding(nn.Module):
    """Adds a learned vector to each row of a map. A few vectors are interpolated to its height."""

    def __init__(self, dim: int, count: int, factory: Factory) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, dim, count, 1, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the parameters again."""
        nn.init.normal_(self.weight, std=0.5)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape."""
        return x + _resize(self.weight, (x.shape[2], 1))


class Residual(nn.Module):
    """The residual around an ``attn_layer``, which other networks' blocks add. The paper's two layers add their own."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape."""
        return x + self.attention(x)


def _with_attention(units: list[nn.Module], settings: Mapping[str, Any], factory: Factory) -> nn.Sequential:
    dim, after = settings["dim"], settings["attention_after"]
    if settings["attn_layer"] is not None:
        layer = build_part("attn_layer", settings["attn_layer"], LinearAttention, dim, factory)
        units.insert(after, layer if isinstance(layer, LinearAttention | SelfAttention) else Residual(layer))
    elif settings["attention"] == "linear":
        units.insert(after, LinearAttention(dim, num_slots=settings["num_slots"], **factory))
    elif settings["attention"] == "self":
        units.insert(after, SelfAttention(dim, **factory))
    return nn.Sequential(*units)


def _centred(image: Tensor) -> Tensor:
    return (2 * image - 1).contiguous(memory_format=torch.channels_last)


def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)


def _checked(size: Sequence[int]) -> Size:
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"a size must be (height, width), not {size!r}")
    for side in size:
        check_int("each side of a size", side, 1, MAX_SIDE)
    return size[0], size[1]
