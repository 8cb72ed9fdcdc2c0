"""`from_pretrained`: from a name or a path to a network with its weights."""

import os
from pathlib import Path
from typing import Any

from ..checks import suggest
from ..models.network import Network
from ..models.variants import VARIANTS
from .catalogue import CATALOGUE
from .official.checkpoints import load_official
from .saved import CONFIG, WEIGHTS, load_folder


def from_pretrained(source: str | os.PathLike[str], /, *, scale: int | None = None, **overrides: Any) -> Network:
    """A network with trained weights, in eval mode, as float32, on the CPU. Loading never runs stored code.

    Args:
        source: A saved model's folder; an official ``.pth`` or ``.safetensors`` file of HAT, ATD or CARN; or
            a name from ``list_models(pretrained=True)``.
        scale: Which scale of a multi-scale checkpoint to use. Left out, it is the largest.
        overrides: Settings that an official file's shapes cannot tell, such as ``category_size``.

    Example:
        >>> from_pretrained("mlaan-x4").scale
        4
    """
    path = Path(source).expanduser()
    if scale is not None:
        overrides["scale"] = scale
    if isinstance(source, str) and source in CATALOGUE and not (path / CONFIG).is_file():
        entry = CATALOGUE[source]
        if overrides.setdefault("scale", entry.scale) != entry.scale:
            raise ValueError(f"{source} enlarges by {entry.scale}, not by {scale}")
        path = entry.source.fetch(entry.sha256)
    if path.is_dir():
        return load_folder(path, overrides)
    if not path.exists():
        raise _not_found(os.fspath(source))
    if path.name in (CONFIG, WEIGHTS) and path.with_name(CONFIG).is_file():
        return load_folder(path.parent, overrides)
    return load_official(path, overrides)


def _not_found(name: str) -> Exception:
    if name in VARIANTS:
        return ValueError(
            f"no weights are published for {name!r}; pass a checkpoint file, or one of {', '.join(CATALOGUE)}"
        )
    if Path(name).suffix or len(Path(name).parts) > 1:
        return FileNotFoundError(f"{name}: no such file or folder")
    return ValueError(f"unknown model {name!r}; {suggest(name, CATALOGUE)}")
