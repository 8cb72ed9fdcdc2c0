"""Reading and writing official checkpoint files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...models.network import Network
from ...storage import atomic
from ..saved import empty_model, fill, make_config, overridden
from ..tensors import check_tensors, write_safetensors
from .carn import CARN
from .layout import Layout, Settings, State
from .recorded import recorded_settings
from .transformers import ATD, HAT

LAYOUTS = (HAT, ATD, CARN)


def load_official(
    path: Path, layout: Layout, state: State, recorded: Mapping[str, Any], overrides: Settings
) -> Network:
    kind = f"{path}: as a checkpoint of {layout.architecture}"
    try:
        settings = layout.infer(state)
        settings |= recorded_settings(recorded, settings)
    except KeyError as error:
        raise ValueError(f"{kind}, it lacks {error}{layout.hint}") from None
    except (IndexError, TypeError, ZeroDivisionError):
        raise ValueError(f"{kind}, it has tensors of impossible shapes") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    model = empty_model(path, make_config(layout.architecture, overridden(path, settings, overrides)))
    ignored = {*layout.extras(model), "no_norm"}
    found = {key: value for key, value in state.items() if key not in ignored}
    try:
        check_tensors(path, found, layout.weights(model))
    except ValueError as error:
        raise ValueError(f"{error}{layout.hint if 'unknown' in str(error) else ''}") from None
    ours = model.state_dict()
    names = layout.names(model).items()
    return fill(model, path, {k: layout.rearrange(model, k, found[name]).reshape(ours[k].shape) for k, name in names})


def export_official(model: Network, path: Path, replace: bool = True) -> None:
    """Write a HAT or an ATD as ``.pth`` or ``.safetensors``, if the layout can carry all its settings."""
    layout = {"HAT": HAT, "ATD": ATD}.get(type(model).__name__)
    if layout is None:
        raise ValueError(f"only HAT and ATD can be exported in an official layout, not {type(model).__name__}")
    if path.suffix not in (".pth", ".safetensors"):
        raise ValueError(f"{path}: the name must end in .pth or .safetensors")
    state = {key: value.cpu().contiguous() for key, value in (layout.weights(model) | layout.extras(model)).items()}
    if lost := _uncarried(layout, model.settings, state):
        values = ", ".join(f"{key}={model.settings[key]!r}" for key in dict.fromkeys(lost))
        raise ValueError(f"the official layout cannot carry {values}: other programs would compute something else")
    with atomic(path, replace) as partial:
        if path.suffix == ".pth":
            with partial.open("wb") as file:
                torch.save({"params_ema": state}, file)
        else:
            write_safetensors(partial, state, {"format": "pt"})


def _uncarried(layout: Layout, settings: Settings, state: Mapping[str, Tensor]) -> list[str]:
    if ablations := [key for key, value in settings.items() if key.startswith("use_") and not value]:
        return ablations
    assumed = layout.infer(state)
    lost = [key for key in layout.hidden if settings[key] != assumed[key]]
    if settings["upsampler"] == "classical" and settings["scale"] not in (1, 2, 3, 4, 8, 16):
        lost.append("scale")
    if layout is HAT and settings["upsampler"] != "classical":
        lost.append("upsampler")
    if layout is ATD and settings["upsampler"] == "direct" and settings["dim"] != 48:
        lost += ["upsampler", "dim", "category_size"]  # spandrel assumes 256 for these, and we assume 128
    if settings["window_size"] >= 64:  # readers assume training on 64 pixels, and then switch shifting off
        lost.append("window_size")
    return lost
