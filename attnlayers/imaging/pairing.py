"""Discovering which images of a folder are smaller copies of others, and how their names correspond.

A few images are compared with larger ones by their content. Each match that is found shows how the set names its
files, and that naming then pairs the rest, without decoding them.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from heapq import nlargest
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .pixels import to_float, with_channels
from .reading import read_colours, read_header

ORIGINAL_WORDS = ("hr", "gt", "hq")
INPUT_WORDS = ("lr", "lq")

_SMALLEST_RATIO = 1.4  # anything nearer in size is a crop or a second shot
_PROBES = 100  # a folder of up to this many images is searched in full
_CANDIDATES = 8  # otherwise each probe meets this many images: those whose names are most like its own
_NAMESAKES = 300
_CHECKED_PAIRS = 5
_THUMBNAIL_SIDE = 8
_ALIKE = 0.4  # the thumbnails of matches differ by less than this share of their contrast
_WORD = re.compile(r"x\d+|\d+|(?:(?!x\d)[^\W\d_])+|.", re.DOTALL)


class Series(NamedTuple):
    """The files under a folder whose names start and end alike."""

    folder: Path
    prefix: str = ""
    suffix: str = ""

    def members(self, files: Collection[Path]) -> dict[tuple[str, ...], Path]:
        """Key the files by what tells them apart: their subfolders, and the rest of their names."""
        found, depth = {}, len(self.folder.parts)
        for path in files:
            stem = path.stem.casefold()
            if path.parts[:depth] == self.folder.parts and stem.startswith(self.prefix) and stem.endswith(self.suffix):
                found[(*path.parts[depth:-1], stem.removeprefix(self.prefix).removesuffix(self.suffix))] = path
        return found


class Matches(NamedTuple):
    """Smaller images that are named by one rule, and the original of each."""

    ratio: float
    originals: dict[Path, Path]  # by the smaller image


class MatchSearch:
    """Looks for the ``larger`` image that each of the ``smaller`` ones shows. The two lists may be the same.

    Where the user has ``declared`` the smaller ones to be inputs, names are enough, and they may be as large.
    """

    def __init__(self, smaller: Sequence[Path], larger: Sequence[Path], root: Path, declared: bool = False) -> None:
        self.root, self.declared = root, declared
        self.smaller, self.larger = smaller, larger
        self.size, self.thumbnail = cache(_size), cache(_thumbnail)
        self.with_word: dict[str, list[Path]] = defaultdict(list)
        for path in larger if len(larger) > _PROBES else ():
            for word in self._path_words(path):
                self.with_word[word].append(path)

    def find(self) -> list[Matches]:
        found: list[Matches] = []
        explained: set[Path] = set()
        for small in self._probes():
            if small not in explained and (matches := self._twins_like(small)):
                found.append(Matches(matches.ratio, {k: v for k, v in matches.originals.items() if k not in explained}))
                explained |= matches.originals.keys()
        return found

    def _probes(self) -> list[Path]:
        """The first images of some folders, and a random sample of all."""
        firsts = sorted({path.parent: path for path in reversed(self.smaller)}.values())[:_PROBES]
        sample = random.Random(0).sample(self.smaller, min(len(self.smaller), _PROBES))
        return [path for path in dict.fromkeys([*firsts, *sorted(sample)]) if self.size(path)]

    def _twins_like(self, small: Path) -> Matches | None:
        for large in self._candidates(small):
            is_named = self._is_named_as_input(small, large)
            if is_named or self._looks_alike(small, large):
                ratio = self._ratio(small, large)
                pairs = max((self._pairs(*rule) for rule in _naming_rules(small, large)), key=len, default={})
                fitting = {each: original for each, original in pairs.items() if self._fits(each, original, ratio)}
                others = [pair for pair in fitting.items() if pair[0] != small]
                if not is_named and not self._mostly_alike(others):  # the shared part of the two names was chance
                    fitting = {}
                return Matches(ratio, fitting | {small: large})
        return None

    def _candidates(self, small: Path) -> list[Path]:
        """The larger images of the same proportions, the likeliest original first."""
        name, place = _words(small.stem), self._path_words(small)
        considered = self.larger
        if self.with_word:  # too many to look at: those that share the rarest words of its path, and the first few
            sharing = sorted((self.with_word[word] for word in sorted(place) if word in self.with_word), key=len)
            considered = [*(path for paths in sharing[:3] for path in paths[:_NAMESAKES]), *self.larger[:_CANDIDATES]]
        larger = [path for path in dict.fromkeys(considered) if self._is_larger_alike(small, path)]

        def likeness(path: Path) -> tuple[int, int]:
            return len(name & _words(path.stem) - _labels(name)), len(place & self._path_words(path))

        def likelihood(path: Path) -> tuple:
            is_labelled = not self._path_words(path).isdisjoint(ORIGINAL_WORDS)
            return round(self._ratio(small, path), 1), is_labelled, likeness(path)

        if self.with_word:
            larger = nlargest(_CANDIDATES, larger, key=likeness)
        return sorted(larger, key=lambda path: (likeness(path)[0], likelihood(path)), reverse=True)

    def _is_larger_alike(self, small: Path, large: Path) -> bool:
        """Whether it is larger and has the same proportions, up to a pixel of the small one."""
        if not self.size(large):
            return False
        (height, width), (large_height, large_width) = self.size(small), self.size(large)
        is_larger = large_height >= height * (1 if self.declared else _SMALLEST_RATIO)
        return is_larger and abs(large_height * width - large_width * height) < large_height + large_width

    def _mostly_alike(self, pairs: list[tuple[Path, Path]]) -> bool:
        sample = random.Random(0).sample(pairs, min(len(pairs), _CHECKED_PAIRS))
        return 2 * sum(self._looks_alike(*pair) for pair in sample) >= len(sample)

    def _looks_alike(self, small: Path, large: Path) -> bool:
        first, second = self.thumbnail(small), self.thumbnail(large)
        if first is None or second is None:
            return False
        contrast = (second - second.mean((1, 2), keepdim=True)).square().mean().sqrt()
        return bool((first - second).square().mean().sqrt() < _ALIKE * contrast)

    def _is_named_as_input(self, small: Path, large: Path) -> bool:
        """Whether the two have one name, apart from labels that say which is which."""
        small_words, large_words = self._path_words(small), self._path_words(large)
        is_labelled = (small_words - large_words).intersection(INPUT_WORDS) and large_words.intersection(ORIGINAL_WORDS)
        name = _words(large.stem) - _labels(_words(large.stem))
        return bool((self.declared or is_labelled) and name and name <= _words(small.stem))

    def _pairs(self, smaller: Series, larger: Series) -> dict[Path, Path]:
        originals = larger.members(self.larger)
        return {path: originals[key] for key, path in smaller.members(self.smaller).items() if key in originals}

    def _ratio(self, small: Path, large: Path) -> float:
        """A whole number if the sizes allow it, given that the small image's sides were rounded."""
        ratio = max(self.size(large)) / max(self.size(small))
        return round(ratio) if self._fits(small, large, round(ratio)) else ratio

    def _fits(self, small: Path, large: Path, ratio: float) -> bool:
        """A damaged file counts as fitting, so that it is paired and then reported as damaged."""
        sides = zip(self.size(small), self.size(large), strict=False)
        return small != large and all(abs(long / ratio - short) < 1 for short, long in sides)

    def _path_words(self, path: Path) -> set[str]:
        return _words(
            (path.relative_to(self.root) if path.is_relative_to(self.root) else path).with_suffix("").as_posix()
        )


def _naming_rules(small: Path, large: Path) -> Iterator[tuple[Series, Series]]:
    """The series that the two may belong to: one rule for each run of words that their names share."""
    small_folder, large_folder = small.parent, large.parent
    while small_folder != large_folder and small_folder.name == large_folder.name and small_folder.name:
        small_folder, large_folder = small_folder.parent, large_folder.parent
    first, second = (_WORD.findall(path.stem.casefold()) for path in (small, large))
    for i, j, length in SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()[:-1]:
        yield (
            Series(small_folder, "".join(first[:i]), "".join(first[i + length :])),
            Series(large_folder, "".join(second[:j]), "".join(second[j + length :])),
        )


def _words(text: str) -> set[str]:
    return {word for word in _WORD.findall(text.casefold()) if word.isalnum()}


def _labels(words: set[str]) -> set[str]:
    """The words that tell a file's role or scale, and not which picture it shows."""
    return {word for word in words if word in ORIGINAL_WORDS + INPUT_WORDS or re.fullmatch(r"x\d+", word)}


def _size(path: Path) -> tuple[int, ...]:
    """The height and the width, or nothing for a damaged file, which whoever reads it for its pixels will report."""
    try:
        header = read_header(path)
    except (ValueError, OSError):
        return ()
    return header.height, header.width


def _thumbnail(path: Path) -> Tensor | None:
    try:
        image = read_colours(path)
    except (ValueError, OSError):
        return None
    step = max(1, min(image.shape[:2]) // 512)
    return F.adaptive_avg_pool2d(with_channels(to_float(image[::step, ::step]), 3), _THUMBNAIL_SIDE)
