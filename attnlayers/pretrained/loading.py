"""`from_pretrained`: from a name or a path to a model with its weights."""

import os
import re
from pathlib import Path
from typing import Any, overload

from torch import nn

from ..checks import suggest
from ..extras import require
from ..models.adapter import as_image_model
from ..models.image_model import add_ancestors, degradation_of, set_degradation
from ..models.registry import variant_names
from ..storage import sha256
from .catalogue import CATALOGUE
from .checkpoint_files import read_checkpoint
from .official import CONFIG_KEY, layout_of, load_described, load_official, official_architectures
from .saved import CONFIG, WEIGHTS, AnyModule, load_folder
from .sources import HUB_ID, HubModel
from .spandrel import load_with_spandrel

Source = str | os.PathLike[str]

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


@overload
def from_pretrained(
    source: Source, /, *, scale: int | None = None, revision: str | None = None, **overrides: Any
) -> nn.Module: ...
@overload
def from_pretrained(
    source: Source, kind: type[AnyModule], /, *, scale: int | None = None, revision: str | None = None, **overrides: Any
) -> AnyModule: ...
def from_pretrained(
    source: Source,
    kind: type[nn.Module] = nn.Module,
    /,
    *,
    scale: int | None = None,
    revision: str | None = None,
    **overrides: Any,
) -> nn.Module:
    """Load a model with trained weights. Loading never runs stored code.

    Args:
        source: A saved model's folder; a name from ``list_models(pretrained=True)``; a Hub id, ``owner/name``; or
            a checkpoint file of one of our families or, with the ``spandrel`` extra, of any that spandrel knows.
        kind: The class that the model must have, such as `MLAAN`. A type checker then knows the result's type.
        scale: Which scale of a multi-scale checkpoint to use. Left out, it is the largest.
        revision: A Hub repository's branch, tag or commit. Only a Hub id takes one.
        overrides: Settings that an official file's shapes cannot tell, such as ``category_size``.

    Returns:
        The model, in eval mode, as float32, on the CPU.

    Raises:
        ValueError: If the name is unknown, or the file is damaged or holds another network than it seems to.
        OSError: If the file is missing, or cannot be downloaded.

    Examples:
        >>> from_pretrained("mlaan-x4").scale
        4
    """
    model = _find_and_load(source, revision, overrides if scale is None else {**overrides, "scale": scale})
    if not isinstance(model, kind):
        raise ValueError(f"{source} is a {type(model).__name__}, not a {kind.__name__}")
    if scale is not None and (actual := as_image_model(model, source).scale) != scale:
        raise ValueError(f"{source}: enlarges by {actual}, not by {scale}")
    return model


def _find_and_load(source: Source, revision: str | None, overrides: dict[str, Any]) -> nn.Module:
    if isinstance(source, str) and _is_hub_id(source):
        model = _load(HubModel(source, revision).fetch(), overrides)
        add_ancestors(model, [source])
        return model
    if revision is not None:
        raise ValueError(f"{source} is a catalogue name or a local path, and only a Hub id takes a revision")
    path = Path(source).expanduser()
    if isinstance(source, str) and source in CATALOGUE and not (path / CONFIG).is_file():
        return _load_entry(source, overrides)
    if not path.exists():
        raise _not_found(os.fspath(source))
    return _load(path, overrides)


def _load_entry(name: str, overrides: dict[str, Any]) -> nn.Module:
    entry = CATALOGUE[name]
    if overrides.setdefault("scale", entry.scale) != entry.scale:
        raise ValueError(f"{name} enlarges by {entry.scale}, not by {overrides['scale']}")
    model = _load(entry.source.fetch(entry.sha256), overrides)
    if entry.degradation != "bicubic" and degradation_of(model) is None:  # an official file does not say so itself
        set_degradation(model, {"name": "real", "settings": {}})
    return model


def _load(path: Path, overrides: dict[str, Any]) -> nn.Module:
    if path.name in (CONFIG, WEIGHTS) and path.with_name(CONFIG).is_file():
        path = path.parent
    model = load_folder(path, overrides) if path.is_dir() else _load_checkpoint(path, overrides)
    digest = sha256(path / WEIGHTS if path.is_dir() else path)  # this finds a catalogue's file, and any copy of it
    add_ancestors(model, [name for name, x in CATALOGUE.items() if x.sha256 == digest and x.scale == model.scale])
    return model


def _load_checkpoint(path: Path, overrides: dict[str, Any]) -> nn.Module:
    checkpoint = read_checkpoint(path)
    if prefixes := checkpoint.prefixes_of(CONFIG_KEY):
        return load_described(path, checkpoint.network(path, prefixes), overrides)
    for architecture in official_architectures():
        layout = layout_of(architecture.kind)
        if (prefixes := checkpoint.prefixes_of(layout.marker)) and not any(map(checkpoint.prefixes_of, layout.unless)):
            return load_official(path, architecture, checkpoint.network(path, prefixes), checkpoint.recorded, overrides)
    require("spandrel", f"{path} is of none of our families, and reading other networks")
    return load_with_spandrel(path, checkpoint, overrides)


def _is_hub_id(name: str) -> bool:
    """Whether to ask the Hub. A path into a folder that exists is a typing mistake, and not a Hub id."""
    looks_like_one = re.fullmatch(HUB_ID, name) and Path(name).suffix not in _CHECKPOINT_SUFFIXES
    return bool(looks_like_one) and not Path(name).parent.exists()


def _not_found(name: str) -> Exception:
    if name in variant_names():
        return ValueError(
            f"no weights are published for {name!r}; pass a checkpoint file, or one of {', '.join(CATALOGUE)}"
        )
    if Path(name).suffix or len(Path(name).parts) > 1:
        return FileNotFoundError(f"{name}: no such file or folder")
    return ValueError(f"unknown model {name!r}; {suggest(name, CATALOGUE)}")
