"""From a recipe to its kind of run, and on to the trained model."""

from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import nn

from ..pretrained.loading import from_pretrained
from .gan.run import GanRun
from .progress import Reporter
from .schemas import GanRecipe, SuperresRecipe
from .superres.images import Folders
from .superres.losses import LossFunction
from .superres.run import SuperresRun


def launch(
    recipe: SuperresRecipe | GanRecipe,
    folders: Folders,
    out: Path,
    model: nn.Module | None,
    loss: LossFunction | None,
    quiet: bool,
) -> nn.Module:
    accelerator = Accelerator(
        mixed_precision="no",  # the recipe decides precision and accumulation, not the launcher
        gradient_accumulation_steps=1,
        cpu=not torch.accelerator.is_available(),
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # the others wait while one checks the images
            DistributedDataParallelKwargs(find_unused_parameters=True),  # such as CARN's upsamplers for other scales
        ],
    )
    with Reporter(accelerator.is_main_process, quiet) as reporter, torch.random.fork_rng([]), torch.enable_grad():
        if isinstance(recipe, SuperresRecipe):
            trained = SuperresRun(recipe, out, accelerator, reporter).train(folders, model, loss)
        elif folders != Folders(folders.data) or model is not None or loss is not None:
            raise ValueError("the single-image GAN takes one image alone: no --val, other inputs, model or loss")
        else:
            GanRun(recipe, out, accelerator, reporter).train(folders.data)
            trained = from_pretrained(out / "model")
    accelerator.end_training()
    return trained
