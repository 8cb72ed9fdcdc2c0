"""Batches from a user's Dataset. PyTorch's DataLoader loads them, and accelerate shares them among the processes."""

import hashlib
import math
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from ....analysis.scoring import Reference
from ....devices import send
from ....imaging.items import Item, checked, finite, in_order, seed_item
from ...schemas import Data, RestorationRecipe
from ..validation import Sample, Validation
from .source import Pair

TITLE, VALIDATION_TITLE = "the Dataset", "the validation Dataset"
_TRAINING_SEEDS = 2**31  # part of an item's key, so that its random draws are not a validation item's or a step's
_ITEMS_IN_DIGEST = 4


class DatasetBatches:
    """The items follow each other in one endless order, and each is seeded by its position in that order."""

    def __init__(
        self,
        dataset: Any,
        held_out: list[int],
        recipe: RestorationRecipe,
        device: torch.device,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.device, self.rank, self.processes = device, rank, processes
        is_stream = isinstance(dataset, IterableDataset)
        if is_stream and recipe.workers:
            raise ValueError("an IterableDataset is read in order, and so without workers; set workers=0")
        self.items = _Stream(dataset, recipe.seed) if is_stream else _Shuffled(dataset, held_out, recipe.seed)

    def one(self, settings: Data, step: int) -> Pair:
        return next(self._batches(range(settings.batch), settings.batch, workers=0))

    def load(self, recipe: RestorationRecipe, start: int, steps: int) -> Iterator[Pair]:
        position = 0
        for span, phase in recipe.spans(steps):
            size = phase.data.batch
            positions = range(position, position := position + len(span) * size)
            if remaining := positions[max(start - span.start, 0) * size :]:
                yield from self._batches(remaining, size, recipe.workers or 0)

    def _batches(self, positions: range, size: int, workers: int) -> Iterator[Pair]:
        shares = BatchSamplerShard(BatchSampler(positions, size, True), self.processes, self.rank, split_batches=True)
        for batch in DataLoader(self.items, batch_sampler=shares, num_workers=workers, collate_fn=_collate):
            if isinstance(batch, ValueError):
                raise batch
            yield send(batch[0], self.device), send(batch[1], self.device)


class _Shuffled(Dataset):
    """The item at each position, with its name. Every epoch has its own order."""

    def __init__(self, dataset: Any, held_out: list[int], seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        self.indices = np.delete(np.arange(len(dataset)), held_out)
        self.epoch, self.order = -1, self.indices

    def __getitem__(self, position: int) -> tuple[Any, str]:
        epoch, place = divmod(position, len(self.indices))
        if epoch != self.epoch:
            self.epoch, self.order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.indices)
        index = int(self.order[place])
        seed_item(self.seed, position, _TRAINING_SEEDS)
        return self.dataset[index], f"item {index} of {TITLE}"


class _Stream(Dataset):
    """The same for an IterableDataset, which is repeated as it comes. To reach a position, it is read up to there."""

    def __init__(self, dataset: IterableDataset, seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        self.position, self.items = 0, self._endless()

    def _endless(self) -> Iterator[Item]:
        for epoch in count():
            yield from in_order(self.dataset, TITLE, seed=hash((self.seed, epoch, _TRAINING_SEEDS)))

    def __getitem__(self, position: int) -> tuple[Any, str]:
        if position < self.position:
            self.position, self.items = 0, self._endless()
        item = next(islice(self.items, position - self.position, None))
        self.position = position + 1
        return (item.input, item.target), item.name


def _collate(named_items: list[tuple[Any, str]]) -> Pair | ValueError:
    """A mistake is returned, because one that a worker raises gets a traceback as its message."""
    try:
        return _stacked([checked(*each) for each in named_items])
    except ValueError as error:
        return error


def _stacked(items: list[Item]) -> Pair:
    first = items[0]
    for item in items:
        if (item.input.shape, item.target.shape) != (first.input.shape, first.target.shape):
            shapes = [f"{tuple(each.input.shape)} and {tuple(each.target.shape)}" for each in (item, first)]
            raise ValueError(
                f"{item.name} has the shapes {shapes[0]}, and {first.name}, in the same batch, {shapes[1]}; "
                "crop them to one size, or set data.batch=1"
            )
    inputs, targets = torch.stack([item.input for item in items]), torch.stack([item.target for item in items])
    if not math.isfinite(inputs.sum().item() + targets.sum().item()):  # much faster than looking at each item
        for item in items:
            finite(item)
    return inputs, targets


def validation_on(dataset: Any, title: str, indices: list[int] | None = None) -> Validation:
    """The items are read again for each validation, so they need not fit in memory."""

    def samples() -> Iterator[Sample]:
        for item in in_order(dataset, title, indices):
            yield Sample(item.input, Reference(item.name, item.target), len(item.target))

    return Validation(samples)


def digest(dataset: Any, title: str) -> str | None:
    """A hash of the first few items, or None if reading them again gives others, which no resumed run could match."""

    def of(items: Iterator[Item]) -> str:
        images = (image for item in islice(items, _ITEMS_IN_DIGEST) for image in (item.input, item.target))
        return hashlib.sha256(b"".join(image.numpy().tobytes() for image in images)).hexdigest()

    read = partial(in_order, dataset, title)
    return first if (first := of(read())) == of(read()) else None
