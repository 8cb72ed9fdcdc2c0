"""A data set: its originals, their inputs, and the files that are neither."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..wording import counted
from .files import FORMAT_NAMES, find_files, find_images, is_image
from .pairing import Named, find_layouts, pair_by_name, smaller_namesakes

NO_INPUTS = Path("none")  # as the folder of inputs, this says that every image is an original
_NAMED_AT_MOST = 4


class ImageSet(NamedTuple):
    folder: Path
    supplied: dict[Path, Path | None]  # the input of each original, if the set has one
    left_out: list[Path]
    problems: list[str]  # a line for each file that lacks its partner or has two

    def names(self) -> dict[Path, str]:
        """What each original is called in a table of scores."""
        root = os.path.commonpath({path.parent for path in self.supplied})
        return {path: path.relative_to(root).as_posix() for path in self.supplied}

    def describe(self, made_by: str) -> list[str]:
        """What was found, where the inputs come from, and what was left out."""
        inputs = [path for path in self.supplied.values() if path]
        parts = [f"{counted(len(self.supplied), 'original')} in {self._names({x.parent for x in self.supplied})}"]
        if inputs:
            parts.append(f"{counted(len(inputs), 'input')} from {self._names({x.parent for x in inputs})}")
        if made := len(self.supplied) - len(inputs):
            parts.append(f"{counted(made, 'input')} made by {made_by}")
        lines = [f"{self.folder}: {'; '.join(parts)}"]
        for noun, reason in (("image", "outside these pairs"), ("file", f"in none of the formats {FORMAT_NAMES}")):
            if paths := [path for path in self.left_out if is_image(path) == (noun == "image")]:
                lines.append(f"Left out {counted(len(paths), noun)} {reason}: {self._names(paths)}")
        return lines

    def _names(self, paths: Collection[Path]) -> str:
        if len(paths) > _NAMED_AT_MOST and len(folders := {path.parent for path in paths}) <= _NAMED_AT_MOST:
            return "those in " + self._names(folders)
        shown = [path.relative_to(self.folder) if self.folder in path.parents else path for path in sorted(paths)]
        return ", ".join(map(str, shown[:_NAMED_AT_MOST])) + (", ..." if shown[_NAMED_AT_MOST:] else "")


def find_set(
    folder: Path, scale: int, inputs: Path | None = None, option: str = "--inputs", partner: str = "input"
) -> ImageSet:
    """The originals under ``folder``, each with its input at this scale if there is one, there or under ``inputs``.

    A refusal advises the ``option`` by which the user names that folder, and calls its images by ``partner``.
    """
    files, supplied, problems = find_files(folder), dict[Path, Path | None](), []
    images = _named(folder, [path for path in files if is_image(path)] or find_images(folder))
    for originals, smaller in [(images, {})] if inputs == NO_INPUTS else _sides(folder, images, scale, inputs, option):
        supplied |= dict.fromkeys(originals)
        for large, small in pair_by_name(originals, smaller, scale) if smaller else []:
            if len(large) == len(small) == 1:
                supplied[large[0]] = small[0]
            elif large and small:
                problems.append(f"{', '.join(map(str, large + small))}: have one name, and are more than a pair")
            else:
                problems.append(f"{(large or small)[0]}: has no {partner if large else 'original'} of the same name")
    used = {*supplied, *supplied.values()}
    return ImageSet(folder, dict(sorted(supplied.items())), [path for path in files if path not in used], problems)


def _sides(folder: Path, images: Named, scale: int, inputs: Path | None, option: str) -> list[tuple[Named, Named]]:
    """The originals and the inputs: those that the user has named, or those of layouts, or else a collection."""
    layouts = list(find_layouts(images, scale))
    if inputs is not None:
        if folder.resolve().is_relative_to(inputs.resolve()):
            raise ValueError(f"{inputs}: the inputs' folder must not hold the originals too")
        if inputs.resolve().is_relative_to(folder.resolve()):  # spelt as the folder's own files are
            inputs = folder / inputs.resolve().relative_to(folder.resolve())
        originals, smaller = layouts[0][0] if len(layouts) == 1 else images, _named(inputs, find_images(inputs))
        return [({path: name for path, name in originals.items() if path not in smaller}, smaller)]
    advice = f"name the originals' folder and add {option} FOLDER, or add {option} none if all images are originals"
    if layouts and (others := set(images).difference(*(part for layout in layouts for part in layout))):
        raise ValueError(f"{folder}: holds a layout, as in {min(layouts[0][0])}, and also {min(others)}; {advice}")
    if not layouts and 3 * len(copies := list(smaller_namesakes(images))) >= len(images):
        raise ValueError(f"{folder}: looks like pairs, such as {copies[0][0]} and {copies[0][1]}; {advice}")
    return [layout[:2] for layout in layouts] or [(images, {})]


def _named(folder: Path, files: list[Path]) -> Named:
    return {path: "/".join(path.parts[len(folder.parts) :]).casefold() for path in files}
