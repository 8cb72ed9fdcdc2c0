"""Upscaling a folder: which file goes where, and which results are already finished."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unicodedata import normalize

from ..storage import sha256
from .files import find_files, is_image
from .photo import comparison_path

LEDGER = ".attnlayers-finished"


@dataclass(frozen=True)
class Plan:
    outputs: dict[Path, Path]  # by input
    ignored: list[Path]  # not images, or the results of other runs
    unreadable: list[OSError]  # subfolders that could not be listed


def plan_folder(source: Path, target: Path, suffix: str) -> Plan:
    """Mirror a tree. ``a.jpg`` becomes ``a.png``, unless that name is contested: then ``a.jpg.png``."""
    if target.exists() and not target.is_dir():
        raise ValueError(f"{target}: the input is a folder, so the output must be one too")
    if target.resolve() == source.resolve():
        raise ValueError(f"{target}: the output folder must not be the input folder")
    inputs: list[Path] = []
    ignored: list[Path] = []
    unreadable: list[OSError] = []
    for path in find_files(source, unreadable):
        folders = path.parents[: len(path.relative_to(source).parts) - 1]
        if any(folder.resolve() == target.resolve() for folder in folders):
            continue
        from_other_run = any((folder / LEDGER).exists() for folder in folders)
        (inputs if is_image(path) and not from_other_run else ignored).append(path)
    if not inputs:
        raise ValueError(f"{source}: no PNG, JPEG, WebP or TIFF images to upscale in this folder")

    mirrored = {path: target / path.relative_to(source) for path in inputs}
    claims = Counter(_key(path.with_suffix(suffix)) for path in mirrored.values())
    outputs = {}
    taken: set[str] = set()
    for path, mirror in mirrored.items():
        stem = mirror.stem if claims[_key(mirror.with_suffix(suffix))] == 1 else mirror.name
        for attempt in count(1):
            output = mirror.with_name(stem + (f"-{attempt}" if attempt > 1 else "") + suffix)
            if not taken & (names := {_key(output), _key(comparison_path(output))}):
                break
        taken |= names
        outputs[path] = output
    return Plan(outputs, ignored, unreadable)


def _key(path: Path) -> str:
    """Names that macOS or Windows would take for one file have one key."""
    return normalize("NFC", str(path)).casefold()


class Ledger:
    """Which outputs were made from which input with which settings: a line of hashes for each.

    A line is added before its output gets its name, so an output is finished exactly if it has a line.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEDGER
        self.lines = set(self.path.read_bytes().split()) if self.path.exists() else set()

    def is_finished(self, settings: str, source: Path, output: Path) -> bool:
        return output.is_file() and _line(settings, source, output) in self.lines

    def add(self, settings: str, source: Path, output: Path) -> None:
        with self.path.open("ab") as file:
            file.write(b"\n" + _line(settings, source, output))


def _line(settings: str, source: Path, output: Path) -> bytes:
    return hashlib.sha256(f"{settings} {sha256(source)} {sha256(output)}".encode()).hexdigest().encode()
