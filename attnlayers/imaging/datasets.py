"""Which files of a data set are originals, which are their inputs, and which are neither."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from ..wording import counted
from .files import FORMAT_NAMES, find_files, find_images, is_image
from .pairing import INPUT_WORDS, ORIGINAL_WORDS, Matches, MatchSearch, Series

# The published layouts: the originals' folder, and the inputs' folder at a scale. They settle which to use where
# a set offers several, and the first that fits is used. Any other set is paired by its images.
_LAYOUTS = [
    ("HR", "LR_bicubic/X{scale}"),  # EDSR
    ("GTmod12", "LRbicx{scale}"),  # BasicSR's benchmarks
    ("GTmod{scale}", "LRbicx{scale}"),
    *((originals, inputs) for originals in ORIGINAL_WORDS for inputs in INPUT_WORDS),
    *(
        (f"{name}_HR{cut}", f"{name}_LR_bicubic/X{{scale}}{cut}")  # DIV2K's, and BasicSR's sub-images of it
        for name in ("DF2K", "DF2K_train", "DIV2K_train", "Flickr2K", "DIV2K_valid")
        for cut in ("", "_sub")
    ),
]
_ADVICE = "name the folder of originals, and that of their inputs with --inputs"
_STRAY_SHARE = 0.2  # fewer matches than this among a folder's images are copies, and do not make it a set of pairs
_NAMED_AT_MOST = 4


class Pair(NamedTuple):
    original: Path
    supplied: Path | None  # the input, if the set has inputs at this scale


@dataclass
class ImageSet:
    """``problems`` has a line for each file that lacks its partner or has two."""

    folder: Path
    supplied: dict[Path, Path | None] = field(default_factory=dict)  # by original
    left_out: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> dict[str, Pair]:
        """The pairs, keyed by each original's path within the folder that holds all originals."""
        root = _common_folder(self.supplied)
        return {path.relative_to(root).as_posix(): Pair(path, each) for path, each in self.supplied.items()}

    def checked(self) -> "ImageSet":
        """Return the set, or raise a ValueError for its first problem."""
        if self.problems:
            raise ValueError(self.problems[0])
        return self

    def describe(self, made_by: str) -> list[str]:
        """What was found, where the inputs come from, and what was left out."""
        inputs = [path for path in self.supplied.values() if path]
        sources = [f"{counted(len(inputs), 'input')} from {self._places(inputs)}"] if inputs else []
        if len(inputs) < len(self.supplied):
            sources.append(f"{counted(len(self.supplied) - len(inputs), 'input')} made by {made_by}")
        originals = f"{counted(len(self.supplied), 'original')} in {self._places(self.supplied)}"
        lines = [f"{self.folder}: {'; '.join([originals, *sources])}"]
        if images := [path for path in self.left_out if is_image(path)]:
            lines.append(f"Left out {counted(len(images), 'image')} outside these pairs: {self._names(images)}")
        if others := [path for path in self.left_out if not is_image(path)]:
            files = counted(len(others), "file")
            lines.append(f"Left out {files} in none of the formats {FORMAT_NAMES}: {self._names(others)}")
        return lines

    def _places(self, files: Iterable[Path]) -> str:
        return self._names(list(dict.fromkeys(path.parent for path in files)))

    def _names(self, paths: list[Path]) -> str:
        if len(paths) > _NAMED_AT_MOST and len(folders := {path.parent for path in paths}) <= _NAMED_AT_MOST:
            return "those in " + self._names(sorted(folders))
        shown = [path.relative_to(self.folder) if self.folder in path.parents else path for path in paths]
        return ", ".join(map(str, shown[:_NAMED_AT_MOST])) + (", ..." if shown[_NAMED_AT_MOST:] else "")


def find_set(folder: Path, scale: int, inputs: Path | None = None) -> ImageSet:
    """The originals under ``folder``, each with its input at this scale if there is one, there or under ``inputs``."""
    files, found = find_files(folder), ImageSet(folder)
    images = [path for path in files if is_image(path)] or find_images(folder)
    if inputs is not None:
        _add_declared(found, images, inputs, scale)
    else:
        _add_folder(found, folder, images, scale)
    used = {*found.supplied, *found.supplied.values()}
    found.left_out = [path for path in files if path not in used]
    return found


def find_pairs(folder: Path, scale: int) -> dict[str, Pair]:
    """A set's images by name. Raises a ValueError for its first problem."""
    return find_set(folder, scale).checked().pairs


def _add_declared(found: ImageSet, images: list[Path], inputs: Path, scale: int) -> None:
    if found.folder.resolve().is_relative_to(inputs.resolve()):
        raise ValueError(f"{inputs}: the inputs' folder must not hold the originals too")
    if inputs.resolve().is_relative_to(found.folder.resolve()):  # spelt as the folder's own files are
        inputs = found.folder / inputs.resolve().relative_to(found.folder.resolve())
    root = (_layout(found.folder, scale) or [found.folder])[0]
    smaller, originals = find_images(inputs), [path for path in _under(root, images) if inputs not in path.parents]
    pairs = _pair_by_name(root, originals, inputs, smaller, scale)
    matches = [Matches(scale, pairs)] if pairs else MatchSearch(smaller, originals, found.folder, declared=True).find()
    if not _add_matches(found, matches, [*originals, *smaller], scale):
        found.problems.append(f"{inputs}: holds no image that is one of {found.folder} reduced by {scale}")


def _add_folder(found: ImageSet, folder: Path, images: list[Path], scale: int) -> None:
    if layout := _layout(folder, scale):
        return _add_layout(found, folder, images, *layout, scale)
    for child in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if layout := _layout(child, scale):  # several sets side by side
            _add_layout(found, child, _under(child, images), *layout, scale)
            images = [path for path in images if child not in path.parents]
    matches = MatchSearch(images, images, folder).find()
    copies = {path for each in matches for path in each.originals}
    related = copies | {path for each in matches for path in each.originals.values()}
    folders = {path.parent for path in related}
    if len(copies) > _STRAY_SHARE * sum(path.parent in folders for path in images):
        if not _add_matches(found, matches, images, scale):
            (small, large), ratio = next(iter(matches[0].originals.items())), matches[0].ratio
            found.problems.append(f"{small}: is {large} reduced by {ratio:.3g}, not by {scale}; {_ADVICE}")
        roots = {_common_folder(pair) for each in matches for pair in each.originals.items()}
        images = [path for path in images if roots.isdisjoint(path.parents)]
    found.supplied |= {path: None for path in images if path not in copies}


def _add_layout(found: ImageSet, folder: Path, images: list[Path], root: Path, inputs: Path | None, scale: int) -> None:
    originals = _under(root, images) or find_images(root)
    smaller = _under(inputs, images) if inputs else []
    if inputs and (pairs := _pair_by_name(root, originals, inputs, smaller, scale)):
        _add_matches(found, [Matches(scale, pairs)], [*originals, *smaller], scale, everywhere=True)
        return
    others = [path for path in images if root not in path.parents]
    if others and _add_matches(found, MatchSearch(others, originals, folder).find(), [*originals, *others], scale):
        return
    if smaller and inputs and any(path.parent == inputs for path in smaller):
        found.problems += [f"{path}: has no input in {inputs}; {_ADVICE}" for path in originals]
    else:
        _add_folder(found, root, originals, scale)


def _add_matches(
    found: ImageSet, matches: list[Matches], images: list[Path], scale: int, everywhere: bool = False
) -> bool:
    """Add the pairs at this scale, if any. Each image beside them, or else ``everywhere``, must have a partner."""
    pairs = {small: large for each in matches if each.ratio == scale for small, large in each.originals.items()}
    for large, count in Counter(pairs.values()).items():
        if count > 1:
            rivals = " and ".join(str(small) for small, each in pairs.items() if each == large)
            found.problems.append(f"{large}: has several inputs, {rivals}; {_ADVICE}")
            break
    related = {path for each in matches for pair in each.originals.items() for path in pair}
    original_folders, input_folders = ({path.parent for path in paths} for paths in (pairs.values(), pairs))
    inputs_root = _common_folder(pairs) if pairs else None
    for path in images:
        if pairs and path not in related and (everywhere or path.parent in original_folders | input_folders):
            is_input = path.parent not in original_folders and inputs_root in path.parents
            found.problems.append(f"{path}: has no {'original' if is_input else 'input'} of the same name")
    found.supplied |= {large: small for small, large in sorted(pairs.items(), key=lambda pair: pair[1])}
    return bool(pairs)


def _pair_by_name(root: Path, originals: list[Path], inputs: Path, smaller: list[Path], scale: int) -> dict[Path, Path]:
    """The original of each input that has the same name, with or without the scale after it."""
    plain, suffixed = Series(inputs).members(smaller), Series(inputs, suffix=f"x{scale}").members(smaller)
    named = plain | suffixed
    return {named[key]: path for key, path in Series(root).members(originals).items() if key in named}


def _layout(folder: Path, scale: int) -> tuple[Path, Path | None] | None:
    """The folders of originals and of inputs, in whatever case they are spelt."""

    def find(template: str) -> Path | None:
        here: Path | None = folder
        for name in template.format(scale=scale).lower().split("/"):
            here = here and next((path for path in subfolders(here) if path.name.lower() == name), None)
        return here

    @cache
    def subfolders(parent: Path) -> list[Path]:
        return sorted(path for path in parent.iterdir() if path.is_dir()) if parent.is_dir() else []

    fitting = [(root, find(inputs)) for originals, inputs in _LAYOUTS if (root := find(originals))]
    return next((each for each in fitting if each[0] == fitting[0][0] and each[1]), fitting[0] if fitting else None)


def _under(folder: Path, files: list[Path]) -> list[Path]:
    return [path for path in files if folder in path.parents]


def _common_folder(files: Collection[Path]) -> Path:
    """Paths that have none in common, such as a relative and an absolute one, give an empty path."""
    try:
        return Path(commonpath({path.parent for path in files}))
    except ValueError:
        return Path()
