"""Slots, the parts of a block that can be replaced, and the registry of layers that can fill them by name."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar, overload

import torch
from torch import nn

from ..checks import suggest
from .factory import Factory

ENTRY_POINT_GROUP = "attnlayers.models"
SLOTS = ("attn_layer", "norm_layer", "act_layer", "mlp_layer")

Builder = Callable[..., nn.Module]
Slot = str | Builder | None
AnyBuilder = TypeVar("AnyBuilder", bound=Builder)

# Each is imported on first use, since some bring timm along. Saved models hold these names, so they never change.
_LAYERS = {
    "batchnorm": "torch.nn.modules.batchnorm.BatchNorm2d",
    "cab": "attnlayers.layers.cab.CAB",
    "eaa": "attnlayers.layers.additive.EAA",
    "fem": "attnlayers.layers.shift.FEM",
    "layernorm": "attnlayers.layers.norms.LayerNorm2d",
    "linear": "attnlayers.layers.linear.LinearAttention",
    "mlaw": "attnlayers.layers.mlaw.MLAW",
    "oca": "attnlayers.layers.window.OCA",
    "self": "attnlayers.layers.linear.SelfAttention",
    "sliding": "attnlayers.layers.sliding.SlidingAttention",
    "transposed": "attnlayers.layers.transposed.TransposedAttention",
    "window": "attnlayers.layers.window.WindowAttention",
}
_ACTIVATIONS = {
    name.lower(): f"torch.nn.modules.activation.{name}"
    for name in ("GELU", "LeakyReLU", "Mish", "PReLU", "ReLU", "SiLU")
}
_BUILT_IN = _LAYERS | _ACTIVATIONS

_registered: dict[str, Builder] = {}


@overload
def register_layer(name: str, /) -> Callable[[AnyBuilder], AnyBuilder]: ...
@overload
def register_layer(name: AnyBuilder, /) -> AnyBuilder: ...
def register_layer(name: Any, /) -> Any:
    """Give a layer a name, by which it can fill a slot in a recipe, on the command line and in a saved model.

    The slots of blocks and networks are ``attn_layer``, ``norm_layer``, ``act_layer`` and ``mlp_layer``. Each takes a
    name, or a class or function that builds a module from (B, C, H, W) to the same shape. None is the paper's part.

    ``act_layer`` is called with nothing, and must treat each value alone. The others are called with ``dim``, and with
    those of the block's ``num_heads``, ``window_size``, ``shift``, ``device`` and ``dtype`` that their signature names.
    Fix any argument with ``functools.partial``. The block adds the residual, and keeps the module's initial weights.
    A class may change what it is offered in a static method ``adapt_to_block``, from a dict of those settings to
    another. That is how `SlidingAttention` gets an odd window.

    Args:
        name: What slots call it. Used bare, the decorator takes the name of the class or function.

    Returns:
        The decorator, which returns the class or function itself.

    Raises:
        ValueError: If another layer has the name, or it is not made of letters, digits and the signs ``_ . + -``.
        TypeError: If what is decorated is not a class or a function.

    Examples:
        >>> from attnlayers import MLAAB
        >>> @register_layer("window-mean")
        ... def window_mean(dim, window_size):
        ...     return nn.AvgPool2d(window_size + 1, stride=1, padding=window_size // 2)
        >>> MLAAB(16, attn_layer="window-mean").attention
        AvgPool2d(kernel_size=9, stride=1, padding=4)
    """
    if callable(name) and hasattr(name, "__name__"):
        return register_layer(name.__name__)(name)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(f"a layer's name is made of letters, digits and the signs _ . + -, unlike {name!r}")

    def register(layer: AnyBuilder) -> AnyBuilder:
        if isinstance(layer, nn.Module) or not callable(layer):
            raise TypeError(f"register_layer takes a class or a function, not an instance of {type(layer).__name__}")
        owner = _origin(_registered[name]) if name in _registered else _BUILT_IN.get(name)
        if owner is not None and (_origin(layer) != owner or (name in _BUILT_IN and isinstance(layer, partial))):
            raise ValueError(f"the name {name!r} belongs to {owner}")
        _registered[name] = layer
        return layer

    return register


def list_layers() -> list[str]:
    """List the names that slots take: those of our layers and norms, and all from `register_layer`.

    ``act_layer`` also takes PyTorch's ``gelu``, ``leakyrelu``, ``mish``, ``prelu``, ``relu`` and ``silu``.

    Returns:
        The names, sorted.

    Raises:
        UserWarning: Only as a warning, if an installed plugin fails to load.

    Examples:
        >>> "window" in list_layers()
        True
    """
    load_installed_plugins()
    return sorted({*_LAYERS, *_registered})


@cache
def load_installed_plugins() -> None:
    """Load every installed plugin, so that no saved model or recipe can decide what is imported."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:  # one broken package must not stop the others' models
            warnings.warn(f"the attnlayers plugin {entry.name} failed to load: {error!r}", stacklevel=1)


def filled_slots(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a model's settings that replace a part."""
    return {slot: settings[slot] for slot in SLOTS if settings.get(slot) is not None}


def foreign_names(settings: Mapping[str, Any]) -> list[str]:
    """Return the names in a saved model's slots that other code has to register."""
    return [name for name in filled_slots(settings).values() if isinstance(name, str) and name not in _BUILT_IN]


def registered_name(layer: object) -> str | None:
    """Return the name under which a class or a function is registered, if it is."""
    known = _BUILT_IN | {name: _identity(each) for name, each in _registered.items()}
    return next((name for name, each in known.items() if each == _identity(layer)), None)


def _origin(layer: Any) -> str:
    """Where a layer was defined. A notebook's cell defines and registers it again each time that it runs."""
    if isinstance(layer, partial):
        return _origin(layer.func)
    return f"{layer.__module__}.{getattr(layer, '__qualname__', type(layer).__qualname__)}"


def _identity(layer: Any) -> Any:
    """A value that is equal for a layer, for its copy in a copied model, and for its class when defined again."""
    if isinstance(layer, partial):
        return _identity(layer.func), layer.args, layer.keywords
    # The classes that one function makes have the same name, and may all differ.
    return _origin(layer) if isinstance(layer, type) and "<locals>" not in layer.__qualname__ else layer


def build_part(slot: str, layer: Slot, default: Builder, dim: int, offered: Mapping[str, Any]) -> nn.Module:
    """Build what fills a slot, from ``dim`` and those ``offered`` keywords that its signature names."""
    part = _build(slot, default if layer is None else layer, [dim], offered, offered)
    if type(part) in (nn.LayerNorm, nn.RMSNorm):
        raise ValueError(
            f"{slot} gets (B, C, H, W), of which nn.{type(part).__name__} would normalise the width; "
            "use a norm for maps, such as 'layernorm' or timm's RmsNorm2d"
        )
    return part


def build_activation(layer: Slot, default: Builder, factory: Factory) -> nn.Module:
    """Build what fills ``act_layer``."""
    return default() if layer is None else _build("act_layer", layer, [], {}, factory)


def _build(slot: str, layer: Any, arguments: list[int], offered: Mapping[str, Any], factory: Any) -> nn.Module:
    builder = _named(slot, layer) if isinstance(layer, str) else layer
    advice = f"{slot} must build a layer: pass a registered name, a class or a function"
    if isinstance(builder, nn.Module) or not callable(builder):
        raise ValueError(f"{advice}, not an instance of {type(builder).__name__}")
    adapt = getattr(builder.func if isinstance(builder, partial) else builder, "adapt_to_block", dict)
    offered = adapt(dict(offered))
    try:
        signature, fixed = inspect.signature(builder), builder.keywords if isinstance(builder, partial) else {}
        keywords = {key: value for key, value in offered.items() if key in signature.parameters and key not in fixed}
        signature.bind(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        given = ", ".join(["dim", *offered]) if arguments else "nothing"
        raise ValueError(f"{slot}={layer!r} cannot be built from {given}: {error}") from None
    # A layer that takes no device or dtype is still created on the block's, and then converted.
    device, dtype = (None if key in keywords else factory[key] for key in ("device", "dtype"))
    with nullcontext() if device is None else torch.device(device):
        part = builder(*arguments, **keywords)
    if not isinstance(part, nn.Module):
        raise ValueError(f"{advice} that returns a module, and not a {type(part).__name__}")
    return part if device is None and dtype is None else part.to(device=device, dtype=dtype)


def _named(slot: str, name: str) -> Builder:
    if name in _ACTIVATIONS and slot != "act_layer":
        raise ValueError(f"{slot} cannot be the activation {name!r}; {suggest(name, list_layers())}")
    if name in _BUILT_IN:
        return resolve_name(":".join(_BUILT_IN[name].rsplit(".", 1)))
    load_installed_plugins()
    if name not in _registered:
        known = [*_ACTIVATIONS, *_registered] if slot == "act_layer" else list_layers()
        raise ValueError(
            f"unknown {slot} {name!r}; {suggest(name, known)}; "
            "to use a layer of your own, import the file that registers it, or name that file with --plugin"
        )
    return _registered[name]
