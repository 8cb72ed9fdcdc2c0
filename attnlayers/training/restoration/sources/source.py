"""What the training loop needs from its data."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from ...schemas import Data, RestorationRecipe

MAX_HELD_OUT = 8

Pair = tuple[Tensor, Tensor]


class Source(Protocol):
    """Batches of inputs and targets, on the training device. Each process gets its share of every batch.

    A batch depends on the recipe's seed and on its step alone, so a resumed run goes on where it stopped.
    """

    def one(self, settings: Data, step: int) -> Pair:
        """Some batch of these settings, for a trial."""

    def load(self, recipe: RestorationRecipe, start: int, steps: int) -> Iterator[Pair]:
        """Yield the batch of each step, from ``start`` to the end of a run of this many ``steps``."""


def held_out(total: int) -> list[int]:
    """Which images validate if the user names none: a tenth, at most eight, and evenly spread."""
    count = min(total // 10, MAX_HELD_OUT)
    return [n * total // count for n in range(count)]
