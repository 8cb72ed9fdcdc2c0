"""The folder layouts in which super-resolution sets are distributed."""

from pathlib import Path

from .files import find_images

# The originals' folder, and the inputs' folder at a scale.
_LAYOUTS = [
    ("HR", "LR_bicubic/X{scale}"),  # EDSR
    ("GTmod12", "LRbicx{scale}"),  # BasicSR
    ("GTmod{scale}", "LRbicx{scale}"),
]


def find_pairs(folder: Path, scale: int) -> dict[str, tuple[Path, Path | None]]:
    """By name, each original and the input that the set supplies for it, if it supplies any at this scale."""
    layouts = [[folder / name.format(scale=scale) for name in layout] for layout in _LAYOUTS]
    root, reduced = next((layout for layout in layouts if layout[0].is_dir()), (folder, None))
    originals = find_images(root)
    if reduced is None or not reduced.is_dir():
        return {path.relative_to(root).as_posix(): (path, None) for path in originals}
    inputs = {_stem(path, reduced): path for path in find_images(reduced)}
    pairs: dict[str, tuple[Path, Path | None]] = {}
    for path in originals:
        stem = _stem(path, root)
        partner = inputs.get(f"{stem}x{scale}") or inputs.get(stem)
        if partner is None:
            raise ValueError(f"{path}: has no input of the same name in {reduced}")
        pairs[path.relative_to(root).as_posix()] = (path, partner)
    return pairs


def _stem(path: Path, root: Path) -> str:
    return path.relative_to(root).with_suffix("").as_posix()
