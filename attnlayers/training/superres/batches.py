"""One process's share of every batch of a run. Workers read the pixels ahead, and the device does the rest."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...devices import CPU, float32_precision, free_memory, has_own_memory, send
from ..schemas import Data, SuperresRecipe
from .image_table import ResidentImages, Squares
from .patches import PatchMaker
from .sampling import Group, Sampler

MAX_WORKERS = 8
RESIDENT_SHARE = 0.1  # of the device's free memory, which a set may take in order to live there

Pair = tuple[Tensor, Tensor]


class HostBatch(NamedTuple):
    """What the host hands to the device."""

    scale: int
    groups: list[Group]
    finished: list[Pair]  # the samples that need the WebP codec, which runs on the host alone


@dataclass
class Reader:
    """The host's part of the work. It is small, since each worker gets a copy."""

    sampler: Sampler
    channels: int
    rank: int
    processes: int
    resident: frozenset[Path]  # the tables whose images are on the device

    def read(self, settings: Data, step: int) -> HostBatch:
        scale, groups = self.sampler.draw(settings, step, range(self.rank, settings.batch, self.processes))
        batch = HostBatch(scale, [], [])
        for group in groups:
            if group.inputs is None and group.faults.webp_quality.any():
                batch.finished.append(PatchMaker(self.channels, CPU).pairs(group, settings, scale))
            else:
                inputs = None if group.inputs is None else self._with_pixels(group.inputs)
                batch.groups.append(group._replace(targets=self._with_pixels(group.targets), inputs=inputs))
        return batch

    def _with_pixels(self, squares: Squares) -> Squares:
        return squares if squares.table.path in self.resident else squares._replace(pixels=squares.table.cut(squares))


@dataclass
class _Steps(Dataset):
    reader: Reader
    recipe: SuperresRecipe
    steps: int

    def __getitem__(self, step: int) -> HostBatch:
        return self.reader.read(self.recipe.phase(step, self.steps).data, step)


class Batches:
    """Inputs and targets on ``device``. A set that is small beside the device's memory is copied there once."""

    def __init__(
        self, sampler: Sampler, channels: int, device: torch.device, rank: int = 0, processes: int = 1
    ) -> None:
        tables, self.device = sampler.tables(), device
        fits = has_own_memory(device) and sum(table.nbytes for table in tables) < RESIDENT_SHARE * free_memory(device)
        resident = {table.path: ResidentImages(table, device) for table in tables} if fits else {}
        self.reader = Reader(sampler, channels, rank, processes, frozenset(resident))
        self.maker = PatchMaker(channels, device, resident)

    def one(self, settings: Data, step: int) -> Pair:
        return self._finish(self.reader.read(settings, step), settings)

    def load(self, recipe: SuperresRecipe, start: int, steps: int) -> Iterator[Pair]:
        """Yield the batch of each step, from ``start`` to the end of a run of this many ``steps``."""
        workers = self._default_workers() if recipe.workers is None else recipe.workers
        loader = DataLoader(
            _Steps(self.reader, recipe, steps),
            batch_size=None,
            sampler=range(start, steps),
            collate_fn=_unchanged,
            num_workers=workers,
            multiprocessing_context="spawn" if workers else None,  # libvips's threads do not survive a fork
            pin_memory=self.device.type == "cuda",
        )
        for step, batch in enumerate(loader, start):
            yield self._finish(batch, recipe.phase(step, steps).data)

    def _default_workers(self) -> int:
        if self.device.type == "cpu":  # training itself wants every core
            return 0
        return min(MAX_WORKERS, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def _finish(self, batch: HostBatch, settings: Data) -> Pair:
        with float32_precision(tf32=False):
            pairs = [self.maker.pairs(group, settings, batch.scale) for group in batch.groups]
        pairs += [(send(inputs, self.device), send(targets, self.device)) for inputs, targets in batch.finished]
        return torch.cat([inputs for inputs, _ in pairs]), torch.cat([targets for _, targets in pairs])


def _unchanged(batch: Any) -> Any:
    return batch
