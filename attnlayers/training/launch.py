"""From a recipe to its kind of run."""

from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from .gan.run import GanRun
from .progress import Reporter
from .schemas import GanRecipe, SuperresRecipe
from .superres.images import Folders
from .superres.run import SuperresRun


def train(recipe: SuperresRecipe | GanRecipe, folders: Folders, out: Path) -> None:
    """Train in the folder ``out``, or resume there. The result is ``out/model``."""
    accelerator = Accelerator(
        mixed_precision="no",  # the recipe decides precision and accumulation, not the launcher
        gradient_accumulation_steps=1,
        cpu=not torch.accelerator.is_available(),
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # the others wait while one checks the images
            DistributedDataParallelKwargs(find_unused_parameters=True),  # CARN's upsamplers for other scales
        ],
    )
    with Reporter(accelerator.is_main_process) as reporter:
        if isinstance(recipe, SuperresRecipe):
            SuperresRun(recipe, out, accelerator, reporter).train(folders)
        elif folders != Folders(folders.data):
            raise ValueError(
                "the single-image GAN learns from one image alone; leave out --val, --inputs and --unpaired"
            )
        else:
            GanRun(recipe, out, accelerator, reporter).train(folders.data)
    accelerator.end_training()
