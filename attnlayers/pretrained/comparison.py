"""Finding where a model differs from the one that loading it would give."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ..fused.stock import is_watched, stock_class
from ..layers.drop_path import DropPath
from ..layers.slots import registered_name
from ..models.adapter import as_image_model
from ..models.base import class_name
from ..models.probing import evaluating

_LIBRARIES = ("attnlayers.", "torch.nn.", "timm.layers.")  # their modules do what their attributes say
# These say where and how a model runs or trains, and not what it computes in eval mode.
_IGNORED = {*vars(nn.Module()), "device", "dtype", "grad_checkpointing", "inplace"}
_ORDERED = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PROBE_SIZE = (35, 42)  # more than one window, and no multiple of one
_TOLERANCE = 1e-3  # a quarter of an 8-bit level

Attributes = dict[tuple[str, str], Any]  # by the name of the part, and that of its attribute


def different_part(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """Describe the first part or tensor that only one of the two has, or that is of another class or shape."""
    ours, theirs = _parts(model), _parts(rebuilt)
    for name in ours | theirs:
        found, expected = (stock_class(each[name]) if name in each else None for each in (ours, theirs))
        if found is None or expected is None or class_name(found) != class_name(expected):
            return f"{name} is {_described(found)}, and by its settings {_described(expected)}"
        if isinstance(ours[name], _ORDERED) and _order(ours[name]) != _order(theirs[name]):
            return f"{name or 'it'} has other parts, or another order, than its settings give"
    shapes, expected_shapes = ({key: x.shape for key, x in each.state_dict().items()} for each in (model, rebuilt))
    for key in (key for key in shapes | expected_shapes if shapes.get(key) != expected_shapes.get(key)):
        return f"the tensor {key} is not one that its settings give" if key in shapes else f"it lacks the tensor {key}"
    return None


def different_behaviour(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """Describe the first attribute that differs between models of the same parts and weights, or else their results.

    An attribute that ``forward`` itself writes, such as a cache or a counter, does not count.
    """
    weight = next(model.parameters(), torch.zeros(()))
    ours, theirs = _attributes(model), _attributes(rebuilt.to(weight.dtype))
    changed = [key for key, value in theirs.items() if ours.get(key, value) != value]
    watched = [name for name, part in _parts(model).items() if is_watched(part)]
    has_other_code = watched or not all(type(part).__module__.startswith(_LIBRARIES) for part in model.modules())
    if has_other_code and (image := _probe_image(rebuilt.to(weight.device))) is not None:
        expected = _result(rebuilt, image)
        with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):  # it may need more to train than an image
            as_image_model(rebuilt).train()(image.clone())
        afterwards = _attributes(rebuilt)
        changed = [key for key in changed if afterwards.get(key) == theirs[key]]
        limit = max(_TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
        if not changed and not _result(model, image).allclose(expected, limit, limit, equal_nan=True):
            cause = f"a hook or a replaced forward on {watched[0] or 'the model'}" if watched else "its unsaved state"
            return f"{cause} changes its result"
    return f"{'.'.join(filter(None, changed[0]))} is not what its settings give" if changed else None


def _parts(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False))


def _order(container: nn.Module) -> list[str]:
    return [name for name in _parts(container) if "." not in name]


def _described(kind: type | None) -> str:
    return "absent" if kind is None else f"of class {kind.__name__}"


def _attributes(model: nn.Module) -> Attributes:
    saved = model.state_dict().keys()

    def of(name: str, part: nn.Module) -> Iterator[tuple[str, Any]]:
        if type(part) not in (nn.Dropout, DropPath):  # which do nothing in eval mode
            yield from (item for item in vars(part).items() if item[0] not in _IGNORED)
        buffers = part.named_buffers(recurse=False)
        yield from ((key, x) for key, x in buffers if f"{name}.{key}".lstrip(".") not in saved and key not in _IGNORED)

    return {(name, key): _comparable(value) for name, part in _parts(model).items() for key, value in of(name, part)}


def _comparable(value: Any) -> Any:
    """Reduce a value to one that is equal for two instances that were built alike."""
    if isinstance(value, Tensor):
        return None if value.is_meta else (value.shape, value.detach().to("cpu", torch.float32).numpy().tobytes())
    if isinstance(value, Mapping):
        return {key: _comparable(each) for key, each in value.items() if key not in ("device", "dtype")}
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if isinstance(value, Real):
        return repr(float(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, _comparable(vars(value))]
    if value is None or isinstance(value, str | Enum):
        return str(value)
    if callable(value) and (name := registered_name(value)):  # which a saved model has in its place
        return name
    return getattr(value, "__qualname__", type(value).__qualname__)  # of a function or a class, or else of its class


def _probe_image(model: nn.Module) -> Tensor | None:
    """An input for the model, or None if it is not image-to-image."""
    try:
        channels = as_image_model(model).in_chans
    except ValueError:
        return None
    image = torch.rand(2, channels, *_PROBE_SIZE, generator=torch.Generator().manual_seed(0))
    return image.to(next(model.parameters(), image))


def _result(model: nn.Module, image: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(model), torch.random.fork_rng([image.device] if image.is_cuda else []):
        network = as_image_model(model)
        torch.default_generator.manual_seed(0)
        return network(image.clone())
