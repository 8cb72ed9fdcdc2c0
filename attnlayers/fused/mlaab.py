"""The fused forms of MLAAN's layers. One kernel computes all but softmax attention, forward and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers.additive import EAA, AdditiveHeads
from ..layers.mlaab import MLAAB
from ..layers.mlaw import MLAW, SoftmaxHeads
from ..layers.shift import FEM, ShiftConv
from ..layers.stack import Stack
from ..ops import Tiles, to_map, to_tokens
from ..ops.backends.native import library
from ..torch_private import may_run_other_code
from . import attention
from .attention import PROJECTION, QKV
from .mlaab_operator import Settings, compute, infer_in_turn
from .stock import NORM, Fused, Part, Weights, in_autocast_dtype, kernels_are_allowed, linear, needs_gradient

_LINEAR = linear("channels", "hidden")
_SHIFT_CONV = Part(ShiftConv, mix=_LINEAR)
_FEM = Part(FEM, expand=_SHIFT_CONV, act=Part(nn.GELU), reduce=Part(ShiftConv, mix=linear("hidden", "channels")))
_HEADS = Part(
    AdditiveHeads,
    query=linear("channels", "channels"),
    key=linear("channels", "channels"),
    pool=("heads", "head_width"),
    transform=("heads", "head_width", "head_width"),
    transform_bias=("heads", "head_width"),
)
_ATTENTION = Part(MLAW, EAA, heads=_HEADS, proj=PROJECTION)
_SOFTMAX = Part(MLAW, heads=Part(SoftmaxHeads, qkv=QKV), proj=PROJECTION)
_BLOCK = Part(MLAAB, norm1=NORM, fem=_FEM, norm2=NORM, attention=_ATTENTION)
_FIRST_HALF = Part(MLAAB, norm1=NORM, fem=_FEM, norm2=Part(), attention=Part())
_SOFTMAX_HALF = Part(MLAAB, norm1=Part(), fem=Part(), norm2=NORM, attention=_SOFTMAX)


class FusedMLAAB(Fused, MLAAB):
    """The additive block is one kernel. With any other attention, that kernel computes the first half."""

    has_backward = True

    def forward(self: Any, x: Tensor) -> Tensor:
        whole = self.as_one_kernel(x)
        if whole is not None:
            return to_map(compute(to_tokens(x), *whole)).to(x.dtype)
        weights = self.weights_for(x, _FIRST_HALF, channels=self.dim)
        if weights is None:
            return MLAAB.forward(self, x)
        x = to_map(compute(to_tokens(x), weights, self._settings(weights))).to(x.dtype)
        out = _attend_by_softmax(self, x, is_block=True)
        return x + self.attention(self.norm2(x)) if out is None else out.to(x.dtype)

    def as_one_kernel(self: Any, x: Tensor) -> tuple[Weights, Settings] | None:
        """What the kernel needs to compute the whole block for this input, or None if it cannot."""
        attention = self.attention
        weights = self.weights_for(x, _FIRST_HALF if attention is None else _BLOCK, channels=self.dim)
        if weights is None:
            return None
        if attention is None:
            return weights, self._settings(weights)
        heads = _head_settings(attention, weights)
        return None if heads is None else (weights, self._settings(weights, norm2_eps=self.norm2.eps, **heads))

    def _settings(self: Any, weights: Weights, **others: Any) -> Settings:
        hidden, eps = weights.sizes["hidden"], self.norm1.eps
        return Settings(self.dim, hidden, shifts=True, reduces=True, is_block=True, norm1_eps=eps, **others)


class FusedStack(Fused, Stack):
    """Additive blocks that are alike share one call of the operator, which saves time on small maps, and memory."""

    def forward(self, x: Tensor) -> Tensor:
        calls: list[tuple[Weights, Settings]] = []
        for block in self:
            if torch.is_grad_enabled() or type(block) is not FusedMLAAB or may_run_other_code(block):
                return Stack.forward(self, x)
            call = block.as_one_kernel(x)
            if call is None or not call[1].heads or (calls and call[1] != calls[0][1]):
                return Stack.forward(self, x)
            calls.append(call)
        if not calls:
            return x
        return to_map(infer_in_turn(to_tokens(x), [weights for weights, _ in calls], calls[0][1])).to(x.dtype)


class FusedShiftConv(Fused, ShiftConv):
    has_backward = True

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights_for(x, _SHIFT_CONV, prefix="fem.expand.", channels=self.dim)
        if weights is None:
            return ShiftConv.forward(self, x)
        return _alone(x, weights, Settings(self.dim, weights.sizes["hidden"], shifts=True))


class FusedFEM(Fused, FEM):
    has_backward = True

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights_for(x, _FEM, prefix="fem.")
        if weights is None:
            return FEM.forward(self, x)
        settings = Settings(weights.sizes["channels"], weights.sizes["hidden"], shifts=True, reduces=True)
        return _alone(x, weights, settings)


class FusedEAA(Fused, EAA):
    has_backward = True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        out = _attend(self, x) if mask is None else None
        return EAA.forward(self, x, mask) if out is None else out


class FusedMLAW(Fused, MLAW):
    has_backward = True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return MLAW.forward(self, x, mask)
        out = _attend_by_softmax(self, x, is_block=False) if isinstance(self.heads, SoftmaxHeads) else _attend(self, x)
        return MLAW.forward(self, x) if out is None else in_autocast_dtype(out)


class FusedLinear(Fused, nn.Linear):
    """For the maps of tokens in our layers. PyTorch's own product is MKL's, which is slow on AMD's processors."""

    has_backward = True

    def forward(self, x: Tensor) -> Tensor:
        # Under autocast, and on Arm, PyTorch does not use MKL.
        uses_mkl = not torch.is_autocast_enabled("cpu") and library.active is not None and library.active.name != "neon"
        is_map = uses_mkl and kernels_are_allowed(x) and x.ndim == 4
        weights = self.weights_for(to_map(x), _LINEAR, prefix="fem.expand.mix.") if is_map else None
        if weights is None:
            return nn.Linear.forward(self, x)
        return compute(x, weights, Settings(weights.sizes["channels"], weights.sizes["hidden"]))


def _attend_by_softmax(layer: Any, x: Tensor, is_block: bool) -> Tensor | None:
    """The output of a softmax `MLAW`, or of its block's second half, or None if the kernel cannot take the call."""
    part, prefix = (_SOFTMAX_HALF, "") if is_block else (_SOFTMAX, "attention.")
    weights = layer.weights_for(x, part, prefix=prefix, channels=layer.dim, qkv=3 * layer.dim)
    if weights is None or needs_gradient([x], weights.tensors.values()):
        return None
    heads = (layer.attention if is_block else layer).heads
    if heads.num_heads != sum(count for count, _ in heads.groups):
        return None
    # That kernel knows the parts by their names in HAT's block.
    weights.tensors = {
        name.replace("norm2", "norm").replace("heads.", ""): each for name, each in weights.tensors.items()
    }
    settings = attention.Settings(layer.dim, norm_eps=layer.norm2.eps if is_block else 0.0)
    return attention.attend(x, weights, heads.groups, settings)


def _attend(layer: Any, x: Tensor) -> Tensor | None:
    """The output of additive attention, or None if the kernel cannot take the call."""
    weights = layer.weights_for(x, _ATTENTION, prefix="attention.", channels=layer.dim)
    heads = None if weights is None else _head_settings(layer, weights)
    return None if heads is None else _alone(x, weights, Settings(layer.dim, **heads))


def _alone(x: Tensor, weights: Weights, settings: Settings) -> Tensor:
    return in_autocast_dtype(to_map(compute(to_tokens(x), weights, settings)))


def _head_settings(attention: Any, weights: Weights) -> dict[str, Any] | None:
    """The `Settings` of additive heads, or None unless the heads fit their weights and have plain tiles."""
    heads, sizes = attention.heads, weights.sizes
    groups: list[int] = []
    for count, tiles in heads.groups:
        if not isinstance(tiles, Tiles) or tiles.top or tiles.left or tiles.dilation != 1:
            return None
        groups += [count, tiles.height or 0, tiles.width or 0]
    fits = sum(groups[::3]) == heads.num_heads == sizes["heads"] == sizes["channels"] / sizes["head_width"]
    return (
        {"logit_scale": heads.scale, "groups": tuple(groups)} if fits and not isinstance(heads.scale, Tensor) else None
    )
