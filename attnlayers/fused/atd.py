"""The fused `ATDLayer`, for inference. Its four kernels are in the files csrc/atd_*.cpp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..layers.atd import ATDLayer
from ..layers.dictionary import ACMSA, ADR, TDCA, check_dictionary
from ..layers.feed_forward import ConvFeedForward
from ..layers.norms import LayerNorm2d
from ..layers.window import WindowAttention
from ..ops import to_map, to_tokens
from ..ops.backends.native import library
from ..ops.backends.native.arguments import as_maps, dense, geometry, maps, sizes
from ..ops.backends.native.operators import register
from ..ops.backends.native.softmax import pairs
from . import buffers
from .stock import Fused, Number, Shapes, linear_shapes, named_weights, norm_shapes, wants_bf16


class Settings(NamedTuple):
    """All that the kernels need to know of a layer."""

    channels: int
    hidden: int
    kernel_size: int
    norm_eps: float
    mlp_norm_eps: float
    window_heads: int
    window: int
    shift: int
    entries: int  # of the dictionary, or 0 without TDCA
    reduced: int
    category_heads: int  # 0 without AC-MSA
    category_size: int
    refines: bool  # whether it has ADR

    def shapes(self) -> Shapes:
        channels, hidden, side = self.channels, self.hidden, self.kernel_size
        shapes = norm_shapes("norm", channels) | norm_shapes("feed_forward.norm", channels)
        shapes |= linear_shapes("qkv", channels, 3 * channels) | linear_shapes("window.proj", channels, channels)
        shapes |= linear_shapes("feed_forward.fc1", channels, hidden)
        shapes |= linear_shapes("feed_forward.depthwise", 1, hidden, side, side)
        shapes |= linear_shapes("feed_forward.fc2", hidden, channels)
        shapes["window.bias_table"] = ((2 * self.window - 1) ** 2, self.window_heads)
        if self.entries:
            shapes |= linear_shapes("tdca.query", channels, self.reduced)
        if self.category_heads:
            shapes |= linear_shapes("acmsa.proj", channels, channels)
        if self.refines:
            shapes["adr.norm_weight"] = (self.entries,)
        return shapes


class FusedATDLayer(Fused, ATDLayer):
    """The kernels do all the work on pixels. The small amount of work on the dictionary is left to the children."""

    parts = {  # noqa: RUF012
        **dict.fromkeys(("qkv", "window.proj", "acmsa.proj", "feed_forward.fc1", "feed_forward.fc2"), (nn.Linear,)),
        **dict.fromkeys(("tdca.query", "tdca.key", "tdca.value"), (nn.Linear,)),
        **dict.fromkeys(("window.qkv", "acmsa.qkv"), (nn.Identity,)),
        **dict.fromkeys(("norm", "feed_forward.norm"), (LayerNorm2d,)),
        **dict.fromkeys(("feed_forward.act1", "feed_forward.act2"), (nn.GELU,)),
        "window": (WindowAttention,),
        "tdca": (TDCA,),
        "acmsa": (ACMSA,),
        "adr": (ADR,),
        "feed_forward": (ConvFeedForward,),
        "feed_forward.depthwise": (nn.Conv2d,),
    }

    def forward(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        settings = self._settings() if self.window_shares_qkv and self.may_use_kernels(x) else None
        others = [] if self.tdca is None else [dictionary, *self.parameters()]
        weights = None if settings is None else self.weights_for(x, self.dim, settings.shapes(), *others)
        if settings is None or weights is None:
            return ATDLayer.forward(self, x, dictionary)
        keys = values = None
        if self.tdca is not None:
            check_dictionary(dictionary, self.tdca.num_tokens, self.dim)
            with ops.without_autocast(x):
                keys = ops.unit_norm(self.tdca.key(dictionary.float())) * self.tdca.temperature()[:, None]
                values = self.tdca.value(dictionary.float())
        temperature = None if self.acmsa is None else self.acmsa.temperature()
        out, pooled = _layer(to_tokens(x, self.dim), keys, values, temperature, weights, list(settings), wants_bf16())
        return to_map(out).to(x.dtype), dictionary if self.adr is None else self.adr.blend(dictionary, pooled)

    def _settings(self: Any) -> Settings | None:
        windows, feed_forward = self.window.windows, self.feed_forward
        window, kernel_size = windows.height or 1, feed_forward.depthwise.kernel_size[0]
        lacks_similarity = self.tdca is None and (self.acmsa is not None or self.adr is not None)
        if windows != ops.windows(window, windows.top) or kernel_size % 2 == 0 or lacks_similarity:
            return None
        return Settings(
            channels=self.dim,
            hidden=feed_forward.hidden,
            kernel_size=kernel_size,
            norm_eps=self.norm.eps,
            mlp_norm_eps=feed_forward.norm.eps,
            window_heads=self.window.num_heads,
            window=window,
            shift=windows.top,
            entries=0 if self.tdca is None else self.tdca.num_tokens,
            reduced=0 if self.tdca is None else self.tdca.query.out_features,
            category_heads=0 if self.acmsa is None else self.acmsa.num_heads,
            category_size=0 if self.acmsa is None else self.acmsa.category_size,
            refines=self.adr is not None,
        )


def _run(
    x: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    temperature: Tensor | None,
    weights: Sequence[Tensor],
    numbers: Sequence[Number],
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the pixels that each dictionary token has pooled for ADR."""
    settings, (batch, height, width, _) = Settings._make(numbers), x.shape
    channels, entries = settings.channels, settings.entries
    common = {
        **sizes(x),
        **named_weights(weights, settings.shapes()),
        "channels": channels,
        "norm.eps": settings.norm_eps,
        "feed_forward.norm.eps": settings.mlp_norm_eps,
    }

    def new_map(depth: int) -> Tensor:
        return buffers.empty((batch, height, width, depth))

    def as_argument(name: str, tensor: Tensor | None, depth: int = channels) -> Any:
        return maps(name, tensor, (batch, height, width, depth))

    middle, labels = new_map(channels), None
    if keys is not None and values is not None:
        common |= {"entries": entries, "reduced": settings.reduced}
        common |= dense("dictionary_keys", keys.expand(batch, -1, -1).contiguous(), (batch, entries, settings.reduced))
        common |= dense("dictionary_values", values.expand(batch, -1, -1).contiguous(), (batch, entries, channels))
    if settings.refines:
        common |= as_argument("similarity", new_map(entries), entries)
    if settings.category_heads:
        labels = x.new_zeros(batch, height * width, dtype=torch.int64)
        common |= dense("labels", labels, labels.shape, torch.int64)
        common |= as_argument("qkv", new_map(3 * channels), 3 * channels)

    own = geometry(ops.windows(settings.window, settings.shift), x) | {"heads": settings.window_heads}
    library.run("atd_windows", common | own | as_argument("x", as_maps(x)) | as_argument("out", middle), bf16)
    if labels is not None and temperature is not None:
        own = geometry(ops.Categories(labels, settings.category_size), x)
        own |= {"heads": settings.category_heads, "temperature": float(temperature)}
        library.run("atd_categories", common | own | as_argument("out", middle), bf16)
    out, pooled = new_map(channels), x.new_zeros(batch, entries, channels)
    own = {"hidden": settings.hidden, "kernel_size": settings.kernel_size}
    library.run("atd_feed_forward", common | own | as_argument("x", middle) | as_argument("out", out), bf16)
    if settings.refines:
        library.run("atd_pool", common | as_argument("x", out) | dense("pooled", pooled, pooled.shape), bf16)
    return out, pooled


def _fake(x: Tensor, keys: Any, values: Any, temperature: Any, weights: Any, numbers: Any, bf16: bool) -> Any:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], Settings._make(numbers).entries, x.shape[3])


def _multiply_adds(x: Tensor, keys: Any, values: Any, temperature: Any, weights: Any, numbers: Any, bf16: bool) -> int:
    settings, (batch, height, width, channels) = Settings._make(numbers), x.shape
    for_each_pixel = 4 * channels**2 + settings.hidden * (2 * channels + settings.kernel_size**2)
    for_each_pixel += channels * settings.reduced + settings.entries * (settings.reduced + channels)
    if settings.category_heads:
        for_each_pixel += channels**2 + 2 * channels * min(settings.category_size, height * width)
    if settings.refines:
        for_each_pixel += settings.entries * channels
    in_windows = 2 * channels * pairs(ops.windows(settings.window, settings.shift), height, width)
    return batch * (height * width * for_each_pixel + in_windows)


_layer = register("atd_layer", _run, fake=_fake, multiply_adds=_multiply_adds)
