"""The saved-model format: a folder with ``config.json`` and ``model.safetensors``."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checks import check_choice
from ..fused.stock import stock_class
from ..models.base import Model
from ..models.variants import ARCHITECTURES, model_class
from ..storage import atomic
from .tensors import check_tensors, read_safetensors, write_safetensors

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_CONFIG_KEYS = ["format_version", "architecture", "settings"]


def save_pretrained(model: Model, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> None:
    """Save a model where `from_pretrained` can load it, replacing an attnlayers model that is already there.

    Args:
        model: One of this package's models, compiled or not.
        folder: Created if need be.
        dtype: Store the weights in this precision; ``torch.float16`` halves the file.

    Raises:
        FileExistsError: If the folder has another program's ``config.json`` or ``model.safetensors``.
    """
    model = getattr(model, "_orig_mod", model)
    config = config_of(model)
    weights = {key: value.to("cpu", dtype) for key, value in model.state_dict().items()}
    # What cannot be loaded again must not replace what can.
    check_tensors("the model to save", weights, empty_model("the model to save", config).state_dict())
    folder = Path(folder).expanduser()
    replace = _holds_our_model(folder)
    header = {"format": "pt"}
    if degradation := getattr(model, "degradation", None):
        header["degradation"] = json.dumps(degradation)
    # The config gets its name first, so that a folder is never left with weights that look like a stranger's.
    with atomic(folder / WEIGHTS, replace) as weights_path, atomic(folder / CONFIG, replace) as config_path:
        config_path.write_text(to_json(config) + "\n", encoding="utf-8")
        write_safetensors(weights_path, weights, header)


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
    return json.dumps(settings, indent=2, default=lambda number: number.item())  # NumPy's, as a sweep makes them


def load_folder(folder: Path, overrides: Mapping[str, Any]) -> Any:
    path = folder / CONFIG
    if not path.is_file():
        hint = f"; did you mean {folder / 'model'}?" * (folder / "model" / CONFIG).is_file()
        raise FileNotFoundError(f"{folder}: not a saved model, since it has no {CONFIG}{hint}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from None
    model = empty_model(path, config)
    if overrides:
        model = empty_model(folder, config | {"settings": overridden(folder, model.settings, overrides)})
    weights, header = read_safetensors(folder / WEIGHTS)
    if "degradation" in header:
        model.degradation = json.loads(header["degradation"])
    return fill(model, folder / WEIGHTS, weights)


def config_of(model: Model) -> dict[str, Any]:
    architecture = stock_class(model).__name__
    if architecture not in ARCHITECTURES:
        raise ValueError(f"cannot save a {architecture}, only {', '.join(ARCHITECTURES)}; use its state_dict()")
    return make_config(architecture, model.settings)


def make_config(architecture: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "architecture": architecture, "settings": copy.deepcopy(dict(settings))}


def overridden(source: object, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of stored weights, with the caller's changes."""
    scales = settings.get("scales", [settings.get("scale")])
    if "scale" in settings and overrides.get("scale", scales[0]) not in scales:
        raise ValueError(f"{source}: enlarges by {' or '.join(map(str, scales))}, not by {overrides['scale']}")
    return {**settings, **overrides}


def empty_model(source: object, config: Any) -> Any:
    """The model that a config describes, without weights. No setting is left to a default."""
    try:
        if not isinstance(config, dict) or not isinstance(config.get("settings"), dict):
            raise ValueError("not the config of an attnlayers model")
        if (version := config.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"has format version {version!r}, not {FORMAT_VERSION}; upgrade attnlayers")
        _check_keys("key", config, _CONFIG_KEYS)
        kind = model_class(config["architecture"])
        settings = kind.added_settings | config["settings"]
        _check_keys("setting", settings, kind.setting_names())
        return kind(**settings, device="meta")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def fill(model: Model, source: object, weights: Mapping[str, Tensor]) -> Any:
    """Give an empty model its weights, strictly, as float32 and in eval mode."""
    check_tensors(source, weights, model.state_dict())
    model.load_state_dict({key: value.float().contiguous() for key, value in weights.items()}, assign=True)
    return model.eval()


def _check_keys(what: str, found: Mapping[str, Any], expected: list[str]) -> None:
    for key in found:
        check_choice(what, key, expected)
    if missing := [key for key in expected if key not in found]:
        raise ValueError(f"the {what} {missing[0]!r} is missing")
