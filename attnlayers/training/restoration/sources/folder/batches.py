"""One process's share of every batch of a run. Threads read the pixels ahead, and the device does the rest."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .....devices import CPU, float32_precision, free_memory, has_own_memory, pinned, send
from ....schemas import Data, RestorationRecipe
from ..source import Pair
from .image_table import ResidentImages, Squares
from .patches import PatchMaker
from .sampling import Group, Sampler

MAX_WORKERS = 8
RESIDENT_SHARE = 0.1  # of the device's free memory, which a set may take in order to live there


class HostBatch(NamedTuple):
    """What the host hands to the device."""

    scale: int
    groups: list[Group]
    finished: list[Pair]  # the samples that need the WebP codec, which runs on the host alone


@dataclass
class Reader:
    """The host's part of the work."""

    sampler: Sampler
    channels: int
    rank: int
    processes: int
    resident: frozenset[str]  # the tables whose images are on the device
    device: torch.device

    def read(self, settings: Data, step: int) -> HostBatch:
        scale, groups = self.sampler.draw(settings, step, range(self.rank, settings.batch, self.processes))
        batch = HostBatch(scale, [], [])
        for group in groups:
            if group.inputs is None and group.faults.webp_quality.any():
                images, targets = PatchMaker(self.channels, CPU).pairs(group, settings, scale)
                batch.finished.append((pinned(images, self.device), pinned(targets, self.device)))
            else:
                inputs = None if group.inputs is None else self._with_pixels(group.inputs)
                batch.groups.append(group._replace(targets=self._with_pixels(group.targets), inputs=inputs))
        return batch

    def _with_pixels(self, squares: Squares) -> Squares:
        if squares.table.key in self.resident:
            return squares
        return squares._replace(pixels=pinned(squares.table.cut(squares), self.device))


class Batches:
    """Inputs and targets on ``device``. A set that is small beside the device's memory is copied there once."""

    def __init__(
        self, sampler: Sampler, channels: int, device: torch.device, rank: int = 0, processes: int = 1
    ) -> None:
        tables, self.device = sampler.tables(), device
        fits = has_own_memory(device) and sum(table.nbytes for table in tables) < RESIDENT_SHARE * free_memory(device)
        resident = {table.key: ResidentImages(table, device) for table in tables} if fits else {}
        self.reader = Reader(sampler, channels, rank, processes, frozenset(resident), device)
        self.maker = PatchMaker(channels, device, resident)

    def one(self, settings: Data, step: int) -> Pair:
        return self._finish(self.reader.read(settings, step), settings)

    def load(self, recipe: RestorationRecipe, start: int, steps: int) -> Iterator[Pair]:
        """Yield the batch of each step, from ``start`` to the end of a run of this many ``steps``."""

        def read(step: int) -> HostBatch:
            return self.reader.read(recipe.phase(step, steps).data, step)

        workers = self._default_workers() if recipe.workers is None else recipe.workers
        for step, batch in enumerate(_read_ahead(read, range(start, steps), workers), start):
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


def _read_ahead(read: Callable[[int], HostBatch], steps: range, workers: int) -> Iterator[HostBatch]:
    """Yield each step's batch, while this many threads read the next ones.

    Copying and decoding release the GIL, so threads are enough. Unlike processes, they share the index of the images,
    and they do not run the user's script again.
    """
    if not workers:
        yield from map(read, steps)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[HostBatch]] = deque()
        for step in steps:
            pending.append(pool.submit(read, step))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
