"""A network as one file, in its family's official key layout: reading, and writing for other programs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..fused.stock import stock_class
from ..layers.slots import filled_slots
from ..models.key_layout import OWN_KEYS, KeyLayout, State
from ..models.registry import Architecture, architectures
from ..storage import atomic
from .saved import check_loadable, config_of, empty_model, fill, make_config, overridden, to_json
from .tensors import check_tensors, write_safetensors

CONFIG_KEY = "attnlayers_config"
"""A tensor that holds the bytes of a saved model's config, since some readers pass on nothing but the tensors."""


def layout_of(kind: type) -> KeyLayout:
    """A subclass does not inherit its family's layout, since it may be another network."""
    return vars(kind).get("official_layout", OWN_KEYS)


def official_architectures() -> list[Architecture]:
    return [each for each in architectures() if layout_of(each.kind) is not OWN_KEYS]


def load_described(source: object, state: State, overrides: Mapping[str, Any]) -> nn.Module:
    """Load a model from tensors that include its config."""
    try:
        config = json.loads(state[CONFIG_KEY].to(torch.uint8).numpy().tobytes())
    except ValueError as error:
        raise ValueError(f"{source}: its {CONFIG_KEY} is damaged ({error})") from None
    return _load(source, empty_model(source, config, overrides), state)


def load_official(
    source: object, architecture: Architecture, state: State, recorded: Mapping[str, Any], overrides: Mapping[str, Any]
) -> nn.Module:
    """Load a model whose settings come from the tensors' shapes, and from what its trainer has ``recorded``."""
    layout, kind = layout_of(architecture.kind), f"{source}: as a checkpoint of {architecture.name}"
    try:
        settings = layout.infer(state)
        settings |= layout.from_recorded(recorded, settings)
    except KeyError as error:
        raise ValueError(f"{kind}, it lacks {error}{layout.hint}") from None
    except (IndexError, TypeError, ZeroDivisionError):
        raise ValueError(f"{kind}, it has tensors of impossible shapes") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    config = make_config(architecture.name, overridden(source, settings, overrides))
    return _load(source, empty_model(source, config), state)


def _load(source: object, model: nn.Module, state: State) -> nn.Module:
    layout = layout_of(type(model))
    found = {key: value for key, value in state.items() if key != CONFIG_KEY and not layout.is_extra(key)}
    try:
        check_tensors(source, found, layout.weights(model))
    except ValueError as error:
        raise ValueError(f"{error}{layout.hint if 'unknown' in str(error) else ''}") from None
    ours, names = model.state_dict(), layout.names(model).items()
    return fill(model, source, {k: layout.rearrange(model, k, found[name]).reshape(ours[k].shape) for k, name in names})


def export_official(model: nn.Module, path: Path, replace: bool = True) -> None:
    """Write a model as ``.pth`` or ``.safetensors``, unless other programs would open it as another network."""
    if path.suffix not in (".pth", ".safetensors"):
        raise ValueError(f"{path}: the name must end in .pth or .safetensors")
    config, layout = config_of(model), layout_of(stock_class(model))
    check_loadable(model)
    replaced = list(filled_slots(config["settings"]))
    _check_readable(layout, config["settings"], replaced)  # before the layout meets keys that it does not know
    state = {key: value.cpu().contiguous() for key, value in (layout.weights(model) | layout.extras(model)).items()}
    lost = replaced or layout.lost_settings(config["settings"], state)
    _check_readable(layout, config["settings"], lost)
    if lost or layout is OWN_KEYS:
        state[CONFIG_KEY] = _as_tensor(to_json(config))
    with atomic(path, replace) as partial:
        if path.suffix == ".pth":
            with partial.open("wb") as file:
                torch.save({"params_ema": state}, file)
        else:
            write_safetensors(partial, state, {"format": "pt"})


def _check_readable(layout: KeyLayout, settings: Mapping[str, Any], lost: list[str]) -> None:
    if lost and layout.has_other_readers:
        values = ", ".join(f"{key}={settings[key]!r}" for key in lost)
        raise ValueError(f"the official layout cannot carry {values}: other programs would compute something else")


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
