"""The 3x3 convolution, by Winograd's method. csrc/convolution.cpp describes the kernel."""

from torch import Tensor, nn

from ..ops import to_map, to_tokens
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, as_maps, dense, maps, sizes
from ..ops.backends.native.operators import register
from .stock import Fused, Weights, convolution, wants_bf16

_FEWEST_CHANNELS = 32  # with fewer, the transforms cost more than they save
_CONVOLUTION = convolution("channels", "outputs", "3")


class FusedConv2d(Fused, nn.Conv2d):
    """Under autocast this still computes in float32, except with AMX, where PyTorch's bfloat16 is faster."""

    def forward(self, x: Tensor) -> Tensor:
        is_slower = wants_bf16() and library.active is not None and library.active.name == "amx"
        weights = None if is_slower else self.weights_for(x, _CONVOLUTION, channels=self.in_channels)
        if weights is None:
            return nn.Conv2d.forward(self, x)
        return to_map(_convolution(to_tokens(x), *weights.tensors.values()))


def gains_by_fusing(part: nn.Module) -> bool:
    """Whether this is a stock 3x3 convolution that is wide enough for the kernel."""
    weights = Weights()
    is_stock = type(part) is nn.Conv2d and weights.collect(part, _CONVOLUTION) and part.groups == 1
    return is_stock and min(weights.sizes["channels"], weights.sizes["outputs"]) >= _FEWEST_CHANNELS


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, norm: Named | None = None, gelu: bool = False
) -> Tensor:
    """Fill ``out`` with the convolution of a (B, H, W, C) map, optionally after a layer norm and before a GELU.

    ``norm`` holds the checked arguments ``norm.weight``, ``norm.bias`` and ``norm.eps``.
    """
    inputs, outputs = x.shape[3], len(weight)
    arguments = {
        **sizes(x),
        **maps("x", as_maps(x), x.shape),
        **maps("out", out, (*x.shape[:3], outputs)),
        **dense("weight", weight.contiguous(), (outputs, inputs, 3, 3)),
        **dense("bias", bias.contiguous(), (outputs,)),
        **(norm or {}),
        "inputs": inputs,
        "outputs": outputs,
        "gelu": gelu,
    }
    library.run("convolution", arguments, bf16=False)
    return out


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:3], weight.shape[0])


def _run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return convolve(x, weight, bias, _empty_output(x, weight, bias))


_convolution = register(
    "convolution", _run, fake=_empty_output, multiply_adds=lambda x, weight, bias: x.shape[:3].numel() * weight.numel()
)
