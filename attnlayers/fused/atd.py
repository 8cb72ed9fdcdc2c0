"""The fused `ATDLayer`, `TDCA` and `ADR`, for inference. Their kernels are in the files csrc/atd_*.cpp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..layers.atd import ATDLayer
from ..layers.dictionary import ACMSA, ADR, TDCA, check_dictionary
from ..layers.feed_forward import ConvFeedForward
from ..layers.window import WindowAttention
from ..ops import to_map, to_tokens
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, geometry, maps, sizes
from ..ops.backends.native.operators import register
from ..ops.backends.native.softmax import pairs
from . import buffers
from .attention import PROJECTION, QKV
from .stock import (
    NORM,
    Fused,
    Number,
    Part,
    convolution,
    in_autocast_dtype,
    kernels_are_allowed,
    linear,
    named_weights,
    wants_bf16,
)

_TDCA = Part(TDCA, query=linear("channels", "reduced"), key=Part(nn.Linear), value=Part(nn.Linear))
_ADR = Part(ADR, norm_weight=("entries",))
_LAYER = Part(
    ATDLayer,
    norm=NORM,
    qkv=QKV,
    window=Part(WindowAttention, qkv=Part(nn.Identity), proj=PROJECTION, bias_table=("rows", "heads")),
    tdca=_TDCA,
    acmsa=Part(ACMSA, qkv=Part(nn.Identity), proj=PROJECTION),
    adr=_ADR,
    feed_forward=Part(
        ConvFeedForward,
        norm=NORM,
        fc1=linear("channels", "hidden"),
        act1=Part(nn.GELU),
        depthwise=convolution("1", "hidden", "kernel_size"),
        act2=Part(nn.GELU),
        fc2=linear("hidden", "channels"),
    ),
)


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


class FusedATDLayer(Fused, ATDLayer):
    """The kernels do all the work on pixels. The small amount of work on the dictionary is left to the children."""

    def forward(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        others = [] if self.tdca is None or not kernels_are_allowed(x) else [dictionary, *self.parameters()]
        weights = self.weights_for(x, _LAYER, *others, channels=self.dim, qkv=3 * self.dim)
        settings = self._settings(weights.sizes) if weights is not None and self.window_shares_qkv else None
        if settings is None or weights is None:
            return ATDLayer.forward(self, x, dictionary)
        keys, values = (None, None) if self.tdca is None else _keys_and_values(self.tdca, dictionary)
        temperature = None if self.acmsa is None else self.acmsa.temperature()
        out, pooled = _layer(
            to_tokens(x), keys, values, temperature, *weights.as_operands(), list(settings), wants_bf16()
        )
        return to_map(out).to(x.dtype), dictionary if self.adr is None else self.adr.blend(dictionary, pooled)

    def _settings(self: Any, sizes: dict[str, int]) -> Settings | None:
        windows, feed_forward = self.window.windows, self.feed_forward
        window, kernel_size = windows.height or 1, sizes["kernel_size"]
        lacks_similarity = self.tdca is None and (self.acmsa is not None or self.adr is not None)
        if windows != ops.windows(window, windows.top) or kernel_size % 2 == 0 or lacks_similarity:
            return None
        entries = 0 if self.tdca is None else self.tdca.num_tokens
        if (sizes["rows"], sizes["heads"], sizes.get("entries", entries)) != (
            ops.table_rows(windows),
            self.window.num_heads,
            entries,
        ):
            return None
        return Settings(
            channels=self.dim,
            hidden=sizes["hidden"],
            kernel_size=kernel_size,
            norm_eps=self.norm.eps,
            mlp_norm_eps=feed_forward.norm.eps,
            window_heads=self.window.num_heads,
            window=window,
            shift=windows.top,
            entries=entries,
            reduced=sizes.get("reduced", 0),
            category_heads=0 if self.acmsa is None else self.acmsa.num_heads,
            category_size=0 if self.acmsa is None else self.acmsa.category_size,
            refines=self.adr is not None,
        )


class FusedTDCA(Fused, TDCA):
    def forward(self, x: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights_for(x, _TDCA, dictionary, *self.parameters(), prefix="tdca.", channels=self.dim)
        if weights is None:
            return TDCA.forward(self, x, dictionary)
        out, similarity = _retrieve(
            to_tokens(x), *_keys_and_values(self, dictionary), *weights.as_operands(), wants_bf16()
        )
        return in_autocast_dtype(to_map(out)), similarity.flatten(1, 2)


class FusedADR(Fused, ADR):
    def forward(self, dictionary: Tensor, similarity: Tensor, x: Tensor) -> Tensor:
        weights = self.weights_for(x, _ADR, similarity, *self.parameters(), channels=self.dim, entries=self.num_tokens)
        if weights is None or similarity.shape != (x.shape[0], x.shape[2] * x.shape[3], self.num_tokens):
            return ADR.forward(self, dictionary, similarity, x)
        check_dictionary(dictionary, self.num_tokens, self.dim)
        pooled = _pool(to_tokens(x), similarity.unflatten(1, x.shape[2:]), self.norm_weight, wants_bf16())
        return self.blend(dictionary, in_autocast_dtype(pooled))


def _keys_and_values(tdca: TDCA, dictionary: Tensor) -> tuple[Tensor, Tensor]:
    """The dictionary's keys, at unit length times their temperature, and its values."""
    check_dictionary(dictionary, tdca.num_tokens, tdca.dim)
    with ops.without_autocast(dictionary):
        return ops.unit_norm(tdca.key(dictionary.float())) * tdca.temperature()[:, None], tdca.value(dictionary.float())


def _run(
    x: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    temperature: Tensor | None,
    weights: Sequence[Tensor],
    names: str,
    numbers: Sequence[Number],
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the pixels that each dictionary token has pooled for ADR."""
    settings, (batch, height, width, _) = Settings._make(numbers), x.shape
    channels, entries = settings.channels, settings.entries
    common = {
        **sizes(x),
        **named_weights(weights, names),
        "channels": channels,
        "norm.eps": settings.norm_eps,
        "feed_forward.norm.eps": settings.mlp_norm_eps,
    }

    def new_map(depth: int) -> Tensor:
        return buffers.empty((batch, height, width, depth))

    def as_argument(name: str, tensor: Tensor | None, depth: int = channels) -> Any:
        return maps(name, tensor, (batch, height, width, depth))

    middle, labels, similarity = new_map(channels), None, new_map(entries) if settings.refines else None
    if keys is not None and values is not None:
        common |= _dictionary(x, keys, values, settings.reduced)
        common |= as_argument("similarity", similarity, entries)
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
    out = new_map(channels)
    own = {"hidden": settings.hidden, "kernel_size": settings.kernel_size}
    library.run("atd_feed_forward", common | own | as_argument("x", middle) | as_argument("out", out), bf16)
    if similarity is None:
        return out, x.new_zeros(batch, entries, channels)
    return out, _run_pool(out, similarity, weights[names.split().index("adr.norm_weight")], bf16)


def _dictionary(x: Tensor, keys: Tensor, values: Tensor, reduced: int) -> Named:
    batch, entries = len(x), keys.shape[-2]
    arguments = dense("dictionary_keys", keys.expand(batch, -1, -1).contiguous(), (batch, entries, reduced))
    arguments |= dense("dictionary_values", values.expand(batch, -1, -1).contiguous(), (batch, entries, x.shape[3]))
    return arguments | {"entries": entries, "reduced": reduced}


def _run_retrieval(
    x: Tensor, keys: Tensor, values: Tensor, weights: Sequence[Tensor], names: str, bf16: bool
) -> tuple[Tensor, Tensor]:
    """What each pixel retrieves from the dictionary, and its similarity to each entry."""
    out, similarity = buffers.empty(x.shape), buffers.empty((*x.shape[:3], keys.shape[-2]))
    arguments = sizes(x) | named_weights(weights, names) | _dictionary(x, keys, values, len(weights[0]))
    arguments |= (
        maps("x", as_maps(x), x.shape) | maps("out", out, x.shape) | maps("similarity", similarity, similarity.shape)
    )
    library.run("atd_dictionary", arguments | {"channels": x.shape[3]}, bf16)
    return out, similarity


def _run_pool(x: Tensor, similarity: Tensor, norm_weight: Tensor, bf16: bool) -> Tensor:
    """The pixels that each dictionary entry pools."""
    entries, channels = similarity.shape[3], x.shape[3]
    pooled = x.new_empty(len(x), entries, channels)
    arguments = (
        sizes(x) | maps("x", as_maps(x), x.shape) | maps("similarity", as_maps(similarity), (*x.shape[:3], entries))
    )
    arguments |= dense("adr.norm_weight", norm_weight.contiguous(), (entries,)) | dense("pooled", pooled)
    library.run("atd_pool", arguments | {"entries": entries, "channels": channels}, bf16)
    return pooled


def _fake(
    x: Tensor, keys: Any, values: Any, temperature: Any, weights: Any, names: str, numbers: Any, bf16: bool
) -> Any:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], Settings._make(numbers).entries, x.shape[3])


def _multiply_adds(
    x: Tensor, keys: Any, values: Any, temperature: Any, weights: Any, names: str, numbers: Any, bf16: bool
) -> int:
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
_retrieve = register(
    "atd_dictionary",
    _run_retrieval,
    fake=lambda x, keys, *others: (x.new_empty(x.shape), x.new_empty(*x.shape[:3], keys.shape[-2])),
    multiply_adds=lambda x, keys, values, weights, *others: (
        x.shape[:3].numel() * (weights[0].numel() + keys.shape[-2] * (keys.shape[-1] + x.shape[3]))
    ),
)
_pool = register(
    "atd_pool",
    _run_pool,
    fake=lambda x, similarity, *others: x.new_empty(x.shape[0], similarity.shape[3], x.shape[3]),
    multiply_adds=lambda x, similarity, *others: x.numel() * similarity.shape[3],
)
