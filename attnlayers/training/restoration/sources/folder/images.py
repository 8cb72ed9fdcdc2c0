"""A run's training and validation images, all checked before the first step."""

import hashlib
from pathlib import Path

from .....imaging.datasets import ImageSet, find_set
from .....imaging.files import find_images
from ...arguments import Folders
from ..source import held_out
from .store import Store

Supplied = dict[Path, dict[int, Path]]
"""For each original, the inputs that its set supplies, by scale."""


class Images:
    """The originals to train and to validate on, each with the inputs that its set supplies.

    Without a validation folder, a tenth of the images are held out, at most eight. A set of fewer than ten is
    validated on itself. ``problems`` names every file that is unpaired, unreadable, too small or wrongly scaled.
    One of the two sides is empty if a Dataset takes its place.
    """

    def __init__(self, folders: Folders, scales: list[int], store: Store, holds_out: bool = True) -> None:
        self.store, self.scales = store, scales
        self.problems: list[str] = []
        self.sets: list[ImageSet] = []
        found = self._find(folders.data, folders.inputs, "--inputs") if folders.data else {}
        if folders.validation is None:
            originals = list(found) if holds_out else []
            self.held_out = {originals[n]: found[originals[n]] for n in held_out(len(originals))}
        else:
            self.held_out = self._find(folders.validation, folders.validation_inputs, "--val-inputs")
        excluded = {path.resolve() for path in self.held_out}
        self.training = {path: inputs for path, inputs in found.items() if path.resolve() not in excluded}
        self.held_out = self.held_out or (self.training if holds_out else {})
        self.trains, self.validates = folders.data is not None, holds_out
        unpaired = find_images(folders.unpaired) if folders.unpaired else []
        self.unpaired = [path for path in unpaired if path.resolve() not in excluded]

    def _find(self, folder: Path, inputs: Path | None, option: str) -> Supplied:
        found: Supplied = {}
        for scale in self.scales:
            self.sets.append(each := find_set(folder, scale, inputs, option))
            self.problems += each.problems
            for original, supplied in each.supplied.items():
                found.setdefault(original, {}).update({scale: supplied} if supplied else {})
        return found

    def check(self, patch: int, skip_small: bool) -> int:
        """Decode and check every file. Returns how many were too small and are skipped."""
        everything = self.training | self.held_out
        self.problems += self.store.add(
            [*everything, *(path for each in everything.values() for path in each.values()), *self.unpaired]
        )
        for original, inputs in everything.items():
            for scale, path in inputs.items():
                large, small = self.store.images.get(original), self.store.images.get(path)
                if large and small and (small.height, small.width) != (large.height // scale, large.width // scale):
                    sizes = f"{small.width}x{small.height}, not {large.width // scale}x{large.height // scale}"
                    self.problems.append(f"{path}: is {sizes}, which is its original reduced by {scale}")
        skipped = self._too_small(self.training, patch, skip_small) | self._too_small(self.held_out, 3, skip_small)
        self.training, self.held_out = (
            {path: inputs for path, inputs in images.items() if path not in skipped}
            for images in (self.training, self.held_out)
        )
        if not self.problems and ((self.trains and not self.training) or (self.validates and not self.held_out)):
            self.problems.append("no images are left to train on, after those for validation and those too small")
        return len(skipped)

    def drop_copies(self) -> int:
        """Stop training on files that are identical to a validation image, unless none would be left. Count them."""
        stored = self.store.images
        validating = {stored[path].digest for path in self.held_out.keys() - self.training.keys()}
        training = {path: inputs for path, inputs in self.training.items() if stored[path].digest not in validating}
        if not training:
            return 0
        validating |= {stored[path].digest for inputs in self.held_out.values() for path in inputs.values()}
        unpaired = [path for path in self.unpaired if stored[path].digest not in validating]
        dropped = len(self.training) - len(training) + len(self.unpaired) - len(unpaired)
        self.training, self.unpaired = training, unpaired
        return dropped

    def _too_small(self, images: Supplied, patch: int, skip: bool) -> set[Path]:
        side, sizes = patch * max(self.scales), self.store.images
        small = [path for path in images if path in sizes and min(sizes[path].height, sizes[path].width) < side]
        if skip:
            return set(small)
        advice = f"each side needs {side} pixels, or set data.skip_small=true"
        self.problems += [f"{path}: {sizes[path].width}x{sizes[path].height} is too small; {advice}" for path in small]
        return set()

    def fingerprint(self) -> str:
        """The same for the same files in the same roles, wherever they lie."""
        digests = [
            [
                self.store.images[path].digest
                for original, inputs in images.items()
                for path in (original, *inputs.values())
            ]
            for images in (self.training, self.held_out)
        ]
        if self.unpaired:
            digests.append([self.store.images[path].digest for path in self.unpaired])
        return hashlib.sha256(repr(digests).encode()).hexdigest()
