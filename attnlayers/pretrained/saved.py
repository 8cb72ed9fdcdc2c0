"""The saved-model format: a folder with ``config.json`` and ``model.safetensors``."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import check_choice
from ..fused.stock import stock_class
from ..layers.slots import SLOTS, filled_slots, foreign_names, registered_name
from ..models.base import ModelWithSettings
from ..models.image_model import add_ancestors, ancestors_of, degradation_of, set_degradation
from ..models.registry import Architecture, architecture_named, architecture_of, settings_of, with_lists
from ..storage import atomic
from ..torch_private import uncompiled
from .comparison import different_behaviour, different_part
from .tensors import check_tensors, read_safetensors, write_safetensors

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_CONFIG_KEYS = ["format_version", "architecture", "settings"]
_SPANDREL = "spandrel:"  # starts the architecture's name of such a network, which its tensors alone define

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> None:
    """Save a model where `from_pretrained` can load it, replacing an attnlayers model that is already there.

    Args:
        model: One of this package's models, one from `register_model`, or a network of spandrel's from
            `from_pretrained`. It may be compiled.
        folder: The folder to write. It is created if it does not exist.
        dtype: Store the weights in this precision; ``torch.float16`` halves the file.

    Returns:
        None. The folder now holds ``config.json`` and ``model.safetensors``.

    Raises:
        ValueError: If the model's class or a layer in its slots is not registered, or it has been changed so that its
            settings would not build it again. The message names the part that differs.
        FileExistsError: If the folder has another program's ``config.json`` or ``model.safetensors``.
    """
    model = uncompiled(model)
    config = saved_config(model)
    weights = {key: x.to("cpu", dtype if x.is_floating_point() else None) for key, x in model.state_dict().items()}
    check_loadable(model)
    check_tensors("the model to save", weights, model.state_dict())  # a narrower dtype can overflow
    folder = Path(folder).expanduser()
    replace = _holds_our_model(folder)
    header = {"format": "pt"}
    if degradation := degradation_of(model):
        header["degradation"] = json.dumps(degradation)
    if ancestors := ancestors_of(model):
        header["ancestors"] = " ".join(ancestors)
    # The config gets its name first, so that a folder is never left with weights that look like a stranger's.
    with atomic(folder / WEIGHTS, replace) as weights_path, atomic(folder / CONFIG, replace) as config_path:
        config_path.write_text(to_json(config) + "\n", encoding="utf-8")
        write_safetensors(weights_path, weights, header)


def difference(model: nn.Module) -> str | None:
    """Describe how a registered model differs from the one that loading it would give, if it does."""
    state = {key: x.to("cpu", copy=True) for key, x in model.state_dict().items()}
    rebuilt = empty_model("the model to save", saved_config(model), weights=state)
    if part := different_part(model, rebuilt):
        return part
    return different_behaviour(model, fill(rebuilt, "the model to save", state))


def check_loadable(model: nn.Module) -> None:
    if change := difference(model):
        raise ValueError(
            f"cannot save this {stock_class(model).__name__}, because it would load as another model: {change}. "
            "Make the change in the constructor of a class under @al.register_model, or save the model's state_dict()"
        )


def _holds_our_model(folder: Path) -> bool:
    """False if the folder has neither file. Raises a FileExistsError if they are another program's."""
    present = [folder / name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]
    with suppress(OSError, ValueError):
        config = json.loads((folder / CONFIG).read_bytes())
        if isinstance(config, dict) and config.keys() >= set(_CONFIG_KEYS):
            return True
    if present:
        raise FileExistsError(f"{present[0]}: is not part of an attnlayers model, and was kept; choose another folder")
    return False


def to_json(settings: Mapping[str, Any]) -> str:
    def plain_number(value: object) -> object:
        if not isinstance(value, np.generic):  # a NumPy scalar, as a sweep over settings gives
            raise TypeError(f"{value!r} is not JSON")
        return value.item()

    return json.dumps(settings, indent=2, default=plain_number)


def load_folder(folder: Path, overrides: Mapping[str, Any]) -> nn.Module:
    path = folder / CONFIG
    if not path.is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / CONFIG).is_file() else ""
        raise FileNotFoundError(f"{folder}: not a saved model, since it has no {CONFIG}{hint}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from None
    # A fault of the config is named first. Without the file, `read_safetensors` raises below.
    stored = read_safetensors(folder / WEIGHTS) if (folder / WEIGHTS).exists() else None
    model = empty_model(path, config, overrides, stored[0] if stored else None)
    weights, header = stored or read_safetensors(folder / WEIGHTS)
    if "degradation" in header:
        set_degradation(model, json.loads(header["degradation"]))
    add_ancestors(model, header.get("ancestors", "").split())
    return fill(model, folder / WEIGHTS, weights)


def is_registered(model: nn.Module) -> bool:
    """Whether its class is registered, and each layer in its slots too."""
    return settings_of(model) is not None and None not in _slot_names(model).values()


def _slot_names(model: nn.Module) -> dict[str, str | None]:
    """The name of the layer in each filled slot of one of our networks, or None for one that has no name."""
    architecture = architecture_of(stock_class(model))
    if architecture is None or not isinstance(model, ModelWithSettings):
        return {}
    return {
        slot: layer if isinstance(layer, str) else registered_name(layer)
        for slot, layer in filled_slots(settings_of(model) or {}).items()
        if layer is not architecture.defaults().get(slot)
    }


def can_be_saved(model: nn.Module) -> bool:
    from .spandrel import SpandrelModel  # which imports this file

    return is_registered(model) or isinstance(model, SpandrelModel)


def saved_config(model: Any) -> dict[str, Any]:
    """The config of a registered model, or of a network of spandrel's."""
    is_spandrels = can_be_saved(model) and not is_registered(model)
    return make_config(_SPANDREL + model.settings["name"], {}) if is_spandrels else config_of(model)


def config_of(model: nn.Module) -> dict[str, Any]:
    kind, settings = stock_class(model), settings_of(model)
    if settings is None or (architecture := architecture_of(kind)) is None:
        raise ValueError(
            f"cannot save a {kind.__name__}; decorate its class with @al.register_model, or use its state_dict()"
        )
    names = _slot_names(model)
    for slot in (slot for slot, name in names.items() if name is None):
        raise ValueError(
            f"cannot save {slot}={getattr(settings[slot], '__name__', settings[slot])}, which has no name to be loaded "
            'by; register it with al.register_layer("name")(layer) and save again, or use the model\'s state_dict()'
        )
    saved, defaults, added = {}, architecture.defaults(), _added_settings(kind) or {}
    for key, value in (settings | names).items():
        if key in SLOTS and value is None and key in added and added[key] is None:
            continue  # so that a stock network's config equals the one in a run from before it had slots
        try:
            is_faithful = json.loads(to_json({key: value})) == {key: value}
        except TypeError:
            is_faithful = False
        if is_faithful:
            saved[key] = value
        elif key not in defaults or with_lists(defaults[key]) != value:  # a default needs no saving
            raise ValueError(f"cannot save the setting {key}={value!r}; use numbers, strings, booleans and lists")
    return make_config(architecture.name, saved)


def make_config(architecture: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "architecture": architecture, "settings": copy.deepcopy(dict(settings))}


def overridden(source: object, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of stored weights, with the caller's changes. A scale that is no setting is left to the caller."""
    if "scale" not in settings:
        return {**settings, **{key: value for key, value in overrides.items() if key != "scale"}}
    scales = settings.get("scales") or [settings["scale"]]
    if "scale" in overrides and overrides["scale"] not in scales:
        raise ValueError(f"{source}: enlarges by {' or '.join(map(str, scales))}, not by {overrides['scale']}")
    return {**settings, **overrides}


def empty_model(
    source: object, config: Any, overrides: Mapping[str, Any] | None = None, weights: Mapping[str, Tensor] | None = None
) -> nn.Module:
    """The model that a config describes, for `fill`. Only a network of spandrel's needs the ``weights`` to be built."""
    try:
        if not isinstance(config, dict) or not isinstance(config.get("settings"), dict):
            raise ValueError("not the config of an attnlayers model")
        if (version := config.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"has format version {version!r}, not {FORMAT_VERSION}; upgrade attnlayers")
        _check_keys("key", config, _CONFIG_KEYS)
        if weights and str(config["architecture"]).startswith(_SPANDREL):
            from .spandrel import rebuild_with_spandrel

            return rebuild_with_spandrel(weights, overrides or {})
        architecture, settings = architecture_named(config["architecture"]), config["settings"]
        if (added := _added_settings(architecture.kind)) is not None:
            settings = added | settings
            _check_keys("setting", settings, list(architecture.defaults()))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    settings = overridden(source, settings, overrides or {})
    try:
        return _build_empty(architecture, settings)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None


def _added_settings(kind: type) -> dict[str, Any] | None:
    """Return the class's ``added_settings``. Those of a registered base class are not inherited."""
    own = [kind, *takewhile(lambda base: architecture_of(base) is None, kind.__mro__[1:])]
    return next((vars(each)["added_settings"] for each in own if "added_settings" in vars(each)), None)


def _build_empty(architecture: Architecture, settings: Mapping[str, Any]) -> nn.Module:
    """Build the model on the meta device, if it takes a device and all of its tensors will come from the file."""
    # Someone's layer may compute with its tensors as it is built, or keep them where we do not see them.
    if "device" in architecture.parameters and not foreign_names(settings):
        model = architecture.build({**settings, "device": "meta"})
        attributes = (value for part in model.modules() for value in vars(part).values())
        has_unsaved_buffers = not dict(model.named_buffers()).keys() <= model.state_dict().keys()
        has_empty_attributes = any(isinstance(value, Tensor) and value.is_meta for value in attributes)
        is_shared = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        if not (is_shared or has_unsaved_buffers or has_empty_attributes):
            return model
    with torch.random.fork_rng([]):
        return architecture.build(settings)


def fill(model: AnyModule, source: object, weights: Mapping[str, Tensor]) -> AnyModule:
    """Give an empty model its weights, strictly, as float32 and in eval mode."""
    expected = model.state_dict()
    check_tensors(source, weights, expected)
    state = {key: x.float().contiguous() if x.is_floating_point() else x for key, x in weights.items()}
    model.load_state_dict(state, assign=any(x.is_meta for x in expected.values()))
    model.eval()  # an overridden `train`, such as loralib's, can return None
    return model


def _check_keys(what: str, found: Mapping[str, Any], expected: list[str]) -> None:
    for key in found:
        check_choice(what, key, expected)
    if missing := [key for key in expected if key not in found]:
        raise ValueError(f"the {what} {missing[0]!r} is missing")
