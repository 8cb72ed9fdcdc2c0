"""One process's share of every batch of a run, prepared ahead by worker processes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..schemas import SuperresRecipe
from .data import Patches

MAX_WORKERS = 8


@dataclass
class Batches(Dataset):
    """Indexed by step."""

    patches: Patches
    recipe: SuperresRecipe
    steps: int
    rank: int
    processes: int

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        data = self.recipe.phase(step, self.steps).data
        return self.patches.batch(data, step, range(self.rank, data.batch, self.processes))

    def load(self, start: int, accelerator: Accelerator) -> Iterable[tuple[Tensor, Tensor]]:
        workers = self.recipe.workers
        if workers is None:  # on the CPU, training itself wants every core
            local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = 0 if accelerator.device.type == "cpu" else min(MAX_WORKERS, (os.cpu_count() or 1) // local)
        return DataLoader(
            self,
            batch_size=None,
            sampler=range(start, self.steps),
            num_workers=workers,
            multiprocessing_context="spawn" if workers else None,  # libvips's threads do not survive a fork
            pin_memory=accelerator.device.type == "cuda",
        )
