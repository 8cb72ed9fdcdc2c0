"""`fuse`: the twin of a module, in which the stock blocks run on the native kernels."""

from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import nn

from ..models.image_model import ImageModel
from .convolution import FusedConv2d
from .mlaab import FusedMLAAB
from .pool import shared_pool
from .stock import Twin

AnyModule = TypeVar("AnyModule", bound=nn.Module)

# The stock classes and their twins, by name, because importing HAT's would load timm for every model.
_TWINS = {
    "attnlayers.layers.mlaw.MLAAB": ("mlaab", "FusedMLAAB"),
    "attnlayers.layers.hat.HAB": ("hat", "FusedHAB"),
    "attnlayers.layers.hat.OCAB": ("hat", "FusedOCAB"),
    "attnlayers.layers.atd.ATDLayer": ("atd", "FusedATDLayer"),
    "attnlayers.models.upsamplers.ClassicalUpsampler": ("tails", "FusedClassicalUpsampler"),
    "attnlayers.models.carn.CARN": ("tails", "FusedCARN"),
}
# The 3x3 convolutions directly inside these are fused too, as are those directly inside our networks.
_WITH_CONVOLUTIONS = {
    "attnlayers.layers.hat.RHAG",
    "attnlayers.layers.atd.ATDBlock",
    "attnlayers.layers.cascade.ResidualBlock",
    "attnlayers.models.upsamplers.ClassicalUpsampler",
    "attnlayers.models.upsamplers.ShuffleRounds",
}


def fuse(module: AnyModule) -> AnyModule:
    """Return a faster twin of any module, in which each `MLAAB`, `HAB`, `OCAB` and `ATDLayer` runs on CPU kernels.

    The twin shares the module's parameters and all other layers, so it follows later changes of the weights, and
    training it trains the module. Its results equal the module's up to rounding. A block that has a hook or a
    replaced child stays as it is. A fused block takes the plain path for any call that its kernels cannot take: on a
    GPU, in another dtype than float32, under a tracer, or for the gradients of HAT and ATD.

    `upscale`, ``attnlayers eval`` and the trainer call this by themselves. While a twin is alive, it keeps the
    buffers of its last call for the next.

    Args:
        module: One of our layers or networks, or any module that contains some. It is not changed.

    Returns:
        The twin, or the module itself if it has nothing to fuse.

    Raises:
        TypeError: If ``module`` is not a ``torch.nn.Module``.

    Examples:
        >>> from attnlayers import create_model
        >>> net, image = create_model("mlaan-x2", depth=2), torch.rand(1, 3, 10, 13)
        >>> torch.allclose(fuse(net)(image), net(image), atol=1e-4)
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    return _fuse(module, None, {})


def trains_natively(block: nn.Module) -> bool:
    """Whether one kernel computes all of this block's twin, forward and backward, so that compiling gains nothing."""
    twin = fuse(block)
    return isinstance(twin, FusedMLAAB) and twin.is_one_kernel()


def _fuse(module: Any, parent: nn.Module | None, done: dict[int, nn.Module]) -> Any:
    """``done`` holds the twins so far, so that a block that is used twice gets one twin."""
    if id(module) in done:
        return done[id(module)]
    done[id(module)] = module  # a placeholder, in case a descendant refers back to this module
    if module is None or isinstance(module, Twin) or _runs_other_code(module):
        return module
    children = {name: _fuse(child, module, done) for name, child in module._modules.items()}
    kind = _twin_class(module, parent)
    if kind is None and all(child is module._modules[name] for name, child in children.items()):
        return module
    # The twin shares the dictionaries of parameters, buffers and hooks. It shares the children too, unless one changed.
    twin = done[id(module)] = object.__new__(kind or type(module))
    twin.__dict__.update(module.__dict__)
    if any(child is not module._modules[name] for name, child in children.items()):
        twin.__dict__["_modules"] = children
    if isinstance(twin, Twin):
        twin.pool = shared_pool()
    return twin


def _runs_other_code(module: nn.Module) -> bool:
    """Whether the module is compiled or patched. A twin of such a module would still run the original's code."""
    compiled = module._compiled_call_impl is not None or isinstance(module, torch.jit.ScriptModule)
    return compiled or "forward" in vars(module)


def _twin_class(module: nn.Module, parent: nn.Module | None) -> type[Twin] | None:
    kind: type[Twin]
    if _name(module) in _TWINS:
        file, name = _TWINS[_name(module)]
        kind = getattr(import_module(f".{file}", __package__), name)
    elif type(module) is nn.Conv2d and (isinstance(parent, ImageModel) or _name(parent) in _WITH_CONVOLUTIONS):
        kind = FusedConv2d
    else:
        return None
    return kind if kind.can_replace(module) else None


def _name(module: nn.Module | None) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"
