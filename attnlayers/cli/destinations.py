"""Which input of the upscale command goes to which output, and which results are already finished."""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from unicodedata import normalize

from ..imaging.bands import find_array
from ..imaging.files import FORMAT_NAMES, FORMATS, find_files, is_image
from ..imaging.writing import format_of
from ..storage import sha256

LEDGER = ".attnlayers-finished"


@dataclass
class Plan:
    folder: Path | None  # None where one image goes to one file
    outputs: dict[Path, Path] = field(default_factory=dict)  # by input
    ignored: list[Path] = field(default_factory=list)  # not images, or the results of other runs
    unreadable: list[OSError] = field(default_factory=list)  # subfolders that could not be listed


def comparison_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.compare.png")


def plan_outputs(sources: list[Path], target: Path, file_format: str | None, channels: int) -> Plan:
    """One image goes to the file ``target``, unless that is a folder. Anything else goes into that folder."""
    if len(sources) == 1 and not sources[0].is_dir() and not target.is_dir():
        if _format_name(target) != _format_name(Path(f"x.{file_format}") if file_format else target):
            raise ValueError(f"{target}: its name contradicts --format {file_format}")
        return Plan(None, {sources[0]: target})
    if not target.is_dir() and (target.exists() or is_image(target)):
        raise ValueError(f"{target}: the output must be a folder, since the input is a folder or several files")
    plan = Plan(target)
    mirrored: dict[Path, Path] = {}
    for source in sources:
        if source.is_dir():
            mirror = target if len(sources) == 1 else target / source.resolve().name
            mirrored |= {path: mirror / path.relative_to(source) for path in _images_under(source, target, plan)}
        else:
            mirrored[source] = target / source.name
    suffixes = {path: f".{file_format}" if file_format else _usual_suffix(path, channels) for path in mirrored}
    plan.outputs = _distinct_names(mirrored, suffixes)
    return plan


def _format_name(output: Path) -> str:
    return "NPY" if output.suffix.lower() in FORMATS["NPY"] else format_of(output).name


def _usual_suffix(source: Path, channels: int) -> str:
    """A picture becomes a PNG, and an array keeps its format."""
    with suppress(ValueError, OSError):  # the run reports a damaged file with its other errors
        return ".png" if find_array(source, channels) is None else source.suffix.lower()
    return ".png"


def _images_under(source: Path, target: Path, plan: Plan) -> list[Path]:
    if target.resolve() == source.resolve():
        raise ValueError(f"{target}: the output folder must not be the input folder")
    inputs: list[Path] = []
    for path in find_files(source, plan.unreadable):
        folders = path.parents[: len(path.relative_to(source).parts) - 1]
        if any(folder.resolve() == target.resolve() for folder in folders):
            continue
        from_other_run = any((folder / LEDGER).exists() for folder in folders)
        (inputs if is_image(path) and not from_other_run else plan.ignored).append(path)
    if not inputs:
        raise ValueError(f"{source}: no images to upscale in this folder; the formats are {FORMAT_NAMES}")
    return inputs


def _distinct_names(mirrored: dict[Path, Path], suffixes: dict[Path, str]) -> dict[Path, Path]:
    """``a.jpg`` becomes ``a.png``, unless that name is contested: then ``a.jpg.png``."""
    claims = Counter(_key(mirror.with_suffix(suffixes[path])) for path, mirror in mirrored.items())
    outputs = {}
    taken: set[str] = set()
    for path, mirror in mirrored.items():
        suffix = suffixes[path]
        stem = mirror.stem if claims[_key(mirror.with_suffix(suffix))] == 1 else mirror.name
        for attempt in count(1):
            output = mirror.with_name(stem + (f"-{attempt}" if attempt > 1 else "") + suffix)
            if not taken & (names := {_key(output), _key(comparison_path(output))}):
                break
        taken |= names
        outputs[path] = output
    return outputs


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
