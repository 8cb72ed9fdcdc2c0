"""Which files of a set are originals and which are their inputs, by their names and sizes alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product, takewhile
from pathlib import Path

from .bands import header_for

Named = dict[Path, str]  # each file's path within some folder, in lower case

# Each published layout has three patterns for the start of a path: its originals, its inputs at the scale {s}, and
# what else belongs to it, such as other scales. The first that fits is used.
_OTHER_SCALES, _NOTHING = r"(lr|lq)(_\w+)?/x\d+/", "(?!)"
_DIV2K = product(("df2k", "df2k_train", "div2k_train", "flickr2k", "div2k_valid"), ("", "_sub"))
_LAYOUTS = [
    ("hr/(?=[^/]+/x{s}/)", "lr/(lr)?bi/(?=[^/]+/x{s}/)", r"(hr|lr/\w+)/[^/]+/x\d+/"),  # ATD's TestDataSR
    ("hr/", "lr_bicubic/x{s}/", _OTHER_SCALES),  # EDSR
    *((f"gtmod{n}/", "lrbicx{s}/", r"(gtmod\d+|lrbicx\d+|original)/") for n in ("12", "{s}")),  # BasicSR
    ("(hr|gt|hq)/", r"(lr|lq)/(x{s}/|(?!x\d+/))", _OTHER_SCALES),
    *((f"{part}h/", f"{part}l/", _NOTHING) for part in ("train", "test")),  # KAIR
    *((f"{n}_hr{cut}/", f"{n}_lr_bicubic/x{{s}}{cut}/", r"(df|div|flickr)2k\w*_[hl]r\w*/") for n, cut in _DIV2K),
]
_SUFFIX_LAYOUTS = [  # SelfExSR's. Unlike those above, their originals alone are no layout
    (r"(?=.*_srf_{s}_hr\.)", r"(?=.*_srf_{s}_lr\.)", r".*_srf_\d+_"),
    (r"(?=.*_hr\.\w+$)", r"(?=.*_lr\.\w+$)", _NOTHING),
]
_WORD = re.compile(r"x\d+|\d+|(?:(?!x\d)[^\W\d_])+|.", re.DOTALL)
_LABEL = re.compile(r"(?<![a-z])(hr|lr|gt|hq|lq)(?![a-wyz])|x\d+[a-z]?$|[\W_]")


def find_layouts(files: Named, scale: int) -> Iterator[tuple[Named, Named, Named]]:
    """Yield the originals, the inputs and the other files of each layout, here or one folder down."""
    taken, subfolders = set[Path](), defaultdict[str, Named](dict)
    for path, name in files.items():
        subfolders[name.partition("/")[0]][path] = name.partition("/")[2]

    def matching(pattern: str, among: Named) -> Named:
        start = re.compile(pattern.replace("{s}", str(scale)))
        starts = ((path, name, found) for path, name in among.items() if (found := start.match(name)))
        return {path: name[found.end() :] for path, name, found in starts if path not in taken}

    groups = [files, *(group for group in subfolders.values() if any(group.values()))]
    for layouts, needs_inputs in ((_LAYOUTS + _SUFFIX_LAYOUTS, True), (_LAYOUTS, False)):
        for group, layout in product(groups, layouts):
            if matching(layout[0], group) and (not needs_inputs or matching(layout[1], group)):
                originals, inputs, others = (matching(pattern, group) for pattern in layout)
                if not inputs:  # another degradation at this scale may be what the user means, so it is not set aside
                    others = {path: name for path, name in others.items() if f"x{scale}" not in group[path]}
                taken.update(originals, inputs, others)
                yield originals, inputs, others


def pair_by_name(originals: Named, inputs: Named, scale: int) -> list[tuple[list[Path], list[Path]]]:
    """Group the originals and inputs that have one name, apart from the scale or from one change in all names."""
    sides = [{path: name.rpartition(".")[0] for path, name in side.items()} for side in (originals, inputs)]
    unscaled = [{path: re.sub(f"_?x{scale}$", "", name) for path, name in side.items()} for side in sides]
    readings = (sides, unscaled, [_distinctive(side) for side in sides])
    groups = defaultdict[str, tuple[list[Path], list[Path]]](lambda: ([], []))
    for index, side in enumerate(max(readings, key=lambda keys: len({*keys[0].values()} & {*keys[1].values()}))):
        for path, key in side.items():
            groups[key][index].append(path)
    return list(groups.values())


def _distinctive(names: Named) -> Named:
    """Remove the words that all names start with, and those that they all end with."""
    if len(names) == 1:
        return {path: _WORD.findall(path.stem.casefold())[0] for path in names}
    words = {path: _WORD.findall(name) for path, name in names.items()}
    columns = (zip(*(each[::way] for each in words.values()), strict=False) for way in (1, -1))
    start, end = (len(list(takewhile(lambda column: len(set(column)) == 1, each))) for each in columns)
    return {path: "".join(each[start : len(each) - end]) for path, each in words.items()}


def smaller_namesakes(images: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each image that has a namesake a whole number of times as large, with that namesake."""
    groups = defaultdict(list)
    for path in images:
        groups[_LABEL.sub("", path.stem.casefold())].append(path)
    for group in (group for group in groups.values() if len(group) > 1):
        by_size = defaultdict(list)
        for path in group:
            with suppress(ValueError, OSError):  # whoever reads a damaged file for its pixels will report it
                by_size[header_for(path, None)[:2]].append(path)
        for (height, width), paths in by_size.items():
            for (tall, wide), larger in by_size.items():
                ratio = round(tall / height)
                if ratio > 1 and max(abs(tall / ratio - height), abs(wide / ratio - width)) < 1:
                    yield from ((path, larger[0]) for path in paths)
                    break
