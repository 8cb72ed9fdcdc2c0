"""The folder layouts in which super-resolution sets are distributed."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from .files import find_images

# The originals' folder, and the inputs' folder at a scale. Of several that fit, the first is used.
_LAYOUTS = [
    ("HR", "LR_bicubic/X{scale}"),  # EDSR
    ("HR", "LR"),
    ("GTmod12", "LRbicx{scale}"),  # BasicSR's benchmarks
    ("GTmod{scale}", "LRbicx{scale}"),
    ("gt", "lq"),
    *(
        (f"{name}_HR{cut}", f"{name}_LR_bicubic/X{{scale}}{cut}")  # DIV2K's, and BasicSR's sub-images of it
        for name in ("DF2K", "DF2K_train", "DIV2K_train", "Flickr2K", "DIV2K_valid")
        for cut in ("", "_sub")
    ),
]


class Pair(NamedTuple):
    original: Path
    supplied: Path | None  # the input, if the set has inputs at this scale


def _raise(problem: str) -> NoReturn:
    raise ValueError(problem)


def find_pairs(folder: Path, scale: int, complain: Callable[[str], object] = _raise) -> dict[str, Pair]:
    """A set's images by name. A folder in none of the layouts is one of originals, or of sets in layouts.

    ``complain`` is told of each file that lacks its partner.
    """
    layout = _layout(folder, scale)
    if layout is None:
        return _find_mixed(folder, scale, complain)
    root, reduced = layout
    originals = find_images(root)
    if reduced is None:
        return {_name(path, root): Pair(path, None) for path in originals}
    inputs = {_name(path.with_suffix(""), reduced): path for path in find_images(reduced)}
    pairs = {}
    for path in originals:
        stem = _name(path.with_suffix(""), root)
        if partner := inputs.pop(f"{stem}x{scale}", None) or inputs.pop(stem, None):
            pairs[_name(path, root)] = Pair(path, partner)
        else:
            complain(f"{path}: has no input of the same name in {reduced}")
    for path in inputs.values():
        complain(f"{path}: has no original of the same name in {root}")
    return pairs


def _find_mixed(folder: Path, scale: int, complain: Callable[[str], object]) -> dict[str, Pair]:
    """Sets one level down keep their layouts, so that their inputs are never taken for originals."""
    images = find_images(folder)
    sets = {each for each in folder.iterdir() if not each.name.startswith(".") and _layout(each, scale)}
    pairs = {_name(path, folder): Pair(path, None) for path in images if sets.isdisjoint(path.parents)}
    for each in sorted(sets):
        pairs |= {f"{each.name}/{name}": pair for name, pair in find_pairs(each, scale, complain).items()}
    return pairs


def _layout(folder: Path, scale: int) -> tuple[Path, Path | None] | None:
    """The folders of originals and of inputs, in whatever case the first level is spelt."""
    if not folder.is_dir():
        return None
    present = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}

    def find(template: str) -> Path | None:
        first, _, rest = template.format(scale=scale).partition("/")
        path = present[first.lower()] / rest if first.lower() in present else None
        return path if path is not None and path.is_dir() else None

    fitting = [(root, find(inputs)) for originals, inputs in _LAYOUTS if (root := find(originals))]
    return next((each for each in fitting if each[0] == fitting[0][0] and each[1]), fitting[0] if fitting else None)


def _name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()
