"""`from_pretrained`: from a name or a path to a model with its weights."""

import os
import re
from pathlib import Path
from typing import Any

from ..checks import suggest
from ..extras import require
from ..models.variants import VARIANTS
from .catalogue import CATALOGUE
from .checkpoint_files import read_checkpoint
from .official.checkpoints import LAYOUTS, load_official
from .saved import CONFIG, WEIGHTS, load_folder
from .sources import HubModel
from .spandrel import load_with_spandrel

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


def from_pretrained(
    source: str | os.PathLike[str], /, *, scale: int | None = None, revision: str | None = None, **overrides: Any
) -> Any:
    """A model with trained weights, in eval mode, as float32, on the CPU. Loading never runs stored code.

    Args:
        source: A saved model's folder; a name from ``list_models(pretrained=True)``; a Hub id, ``owner/name``; or
            a checkpoint file of HAT, ATD or CARN or, with the ``spandrel`` extra, of any network that spandrel knows.
        scale: Which scale of a multi-scale checkpoint to use. Left out, it is the largest.
        revision: A Hub repository's branch, tag or commit.
        overrides: Settings that an official file's shapes cannot tell, such as ``category_size``.

    Examples:
        >>> from_pretrained("mlaan-x4").scale
        4
    """
    path = Path(source).expanduser()
    if scale is not None:
        overrides["scale"] = scale
    if isinstance(source, str) and source in CATALOGUE and not (path / CONFIG).is_file():
        return _load_entry(source, overrides)
    if isinstance(source, str) and _is_hub_id(source):
        path = HubModel(source, revision).fetch()
    if not path.exists():
        raise _not_found(os.fspath(source))
    return _load(path, overrides)


def _load_entry(name: str, overrides: dict[str, Any]) -> Any:
    entry = CATALOGUE[name]
    if overrides.setdefault("scale", entry.scale) != entry.scale:
        raise ValueError(f"{name} enlarges by {entry.scale}, not by {overrides['scale']}")
    model = _load(entry.source.fetch(entry.sha256), overrides)
    if entry.degradation != "bicubic" and model.degradation is None:  # an official file does not say so itself
        model.degradation = {"name": "real", "settings": {}}
    return model


def _load(path: Path, overrides: dict[str, Any]) -> Any:
    if path.is_dir():
        return load_folder(path, overrides)
    if path.name in (CONFIG, WEIGHTS) and path.with_name(CONFIG).is_file():
        return load_folder(path.parent, overrides)
    checkpoint = read_checkpoint(path)
    for layout in LAYOUTS:
        if prefixes := checkpoint.prefixes_of(layout.marker):
            return load_official(path, layout, checkpoint.network(path, prefixes), checkpoint.recorded, overrides)
    require("spandrel", f"{path} is no checkpoint of HAT, ATD or CARN, and reading other networks")
    return load_with_spandrel(path, checkpoint, overrides)


def _is_hub_id(name: str) -> bool:
    """A mistyped path into a folder that exists is an error, not a reason to fetch a stranger's model."""
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and Path(name).suffix not in _CHECKPOINT_SUFFIXES
    return bool(looks_like_one) and not Path(name).parent.exists()


def _not_found(name: str) -> Exception:
    if name in VARIANTS:
        return ValueError(
            f"no weights are published for {name!r}; pass a checkpoint file, or one of {', '.join(CATALOGUE)}"
        )
    if Path(name).suffix or len(Path(name).parts) > 1:
        return FileNotFoundError(f"{name}: no such file or folder")
    return ValueError(f"unknown model {name!r}; {suggest(name, CATALOGUE)}")
