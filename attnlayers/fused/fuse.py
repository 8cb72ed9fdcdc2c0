"""`fuse`: putting a module's stock blocks on the native kernels, by changing their classes."""

from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import nn

from ..layers.feed_forward import ConvFeedForward
from ..layers.mlaab import MLAAB
from ..layers.mlaw import MLAW, SoftmaxHeads
from ..layers.stack import Stack
from ..layers.window import ProjectedAttention
from ..models.base import class_name
from ..models.image_model import ImageModel
from ..torch_private import children_of, may_run_other_code, shallow_copy
from .convolution import FusedConv2d, gains_by_fusing
from .mlaab import FusedLinear, FusedMLAAB, FusedStack
from .stock import Fused, stock_class

AnyModule = TypeVar("AnyModule", bound=nn.Module)

# The stock classes and their fused forms, by name, because importing HAT's would load timm for every model.
_FUSED_FORMS = {
    "attnlayers.layers.mlaab.MLAAB": ("mlaab", "FusedMLAAB"),
    "attnlayers.layers.mlaw.MLAW": ("mlaab", "FusedMLAW"),
    "attnlayers.layers.additive.EAA": ("mlaab", "FusedEAA"),
    "attnlayers.layers.shift.FEM": ("mlaab", "FusedFEM"),
    "attnlayers.layers.shift.ShiftConv": ("mlaab", "FusedShiftConv"),
    "attnlayers.layers.window.WindowAttention": ("attention", "FusedWindowAttention"),
    "attnlayers.layers.window.OCA": ("attention", "FusedOCA"),
    "attnlayers.layers.hat.HAB": ("hat", "FusedHAB"),
    "attnlayers.layers.hat.OCAB": ("hat", "FusedOCAB"),
    "attnlayers.layers.atd.ATDLayer": ("atd", "FusedATDLayer"),
    "attnlayers.layers.dictionary.TDCA": ("atd", "FusedTDCA"),
    "attnlayers.layers.dictionary.ADR": ("atd", "FusedADR"),
    "attnlayers.models.upsamplers.ClassicalUpsampler": ("tails", "FusedClassicalUpsampler"),
    "attnlayers.models.carn.CARN": ("tails", "FusedCARN"),
}
# The 3x3 convolutions directly inside these are fused too, as are those directly inside our networks.
_WITH_CONVOLUTIONS = {
    "attnlayers.layers.cab.CAB",
    "attnlayers.layers.hat.RHAG",
    "attnlayers.layers.atd.ATDBlock",
    "attnlayers.layers.cascade.ResidualBlock",
    "attnlayers.models.upsamplers.ClassicalUpsampler",
    "attnlayers.models.upsamplers.ShuffleRounds",
}
# So are the linear maps directly inside these, which serve them wherever no larger kernel does.
_WITH_LINEAR_MAPS = (ProjectedAttention, MLAW, SoftmaxHeads, ConvFeedForward)


def fuse(module: AnyModule) -> AnyModule:
    """Make our layers and blocks, in any module, run on CPU kernels, in place.

    Each such block gets a subclass of its class, and nothing else changes. Results stay the same up to rounding, also
    after any later change of the module: a block takes the plain path for every call that its kernels cannot take.
    That is so if it has a hook or a replaced child, on a GPU, in another dtype than float32, under a tracer, and for
    the gradients of HAT and ATD. Our layers inside such a block still use their own kernels.

    `upscale`, `evaluate` and the trainer use the kernels by themselves, and leave your model as it is.

    Args:
        module: One of our layers or networks, or any module that contains some.

    Returns:
        The module itself.

    Raises:
        TypeError: If ``module`` is not a ``torch.nn.Module``.

    Examples:
        >>> from attnlayers import create_model
        >>> type(fuse(create_model("mlaan-x2", depth=2)).blocks[0]).__name__
        'FusedMLAAB'
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    for part, kind in _fused_classes(module).items():
        part.__class__ = kind
    return module


def fused_view(module: AnyModule) -> AnyModule:
    """Return a fused stand-in for a module that must stay as it is. Use it at once, since it can go out of date.

    Only the fused blocks and the modules that hold them are copied. The weights and all other modules are shared.
    """
    kinds, views = _fused_classes(module), dict[nn.Module, nn.Module]()

    def view_of(part: Any) -> Any:
        if part is None or part in views or may_run_other_code(part):
            return views.get(part, part)
        views[part] = part  # a placeholder, in case a descendant refers back to this module
        children = {name: view_of(child) for name, child in children_of(part).items()}
        if part in kinds or any(children[name] is not child for name, child in children_of(part).items()):
            views[part] = shallow_copy(part, kinds.get(part, type(part)), children)
        return views[part]

    return view_of(module)


def trains_natively(block: nn.Module) -> bool:
    """Whether one kernel can compute all of this block, forward and backward, so that compiling gains nothing."""
    fused = fused_view(block)
    return (
        isinstance(fused, FusedMLAAB) and fused.as_one_kernel(torch.empty(1, fused.dim, 1, 1, device="cpu")) is not None
    )


def _fused_classes(module: nn.Module) -> dict[nn.Module, type[Fused]]:
    """The fused class of each part that has one."""
    kinds: dict[nn.Module, type[Fused]] = {}
    for part in module.modules():
        if class_name(type(part)) in _FUSED_FORMS:
            file, name = _FUSED_FORMS[class_name(type(part))]
            kinds[part] = getattr(import_module(f".{file}", __package__), name)
        if type(part) is Stack and any(isinstance(block, MLAAB) for block in part):
            kinds[part] = FusedStack
        if isinstance(part, ImageModel) or class_name(stock_class(part)) in _WITH_CONVOLUTIONS:
            kinds |= {child: FusedConv2d for child in part.children() if gains_by_fusing(child)}
        if isinstance(part, _WITH_LINEAR_MAPS) or class_name(stock_class(part)) == "attnlayers.layers.atd.ATDLayer":
            kinds |= {child: FusedLinear for child in part.children() if type(child) is nn.Linear}
    return kinds
