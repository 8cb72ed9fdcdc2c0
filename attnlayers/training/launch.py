"""From a recipe to its kind of run, and on to the trained model."""

import os
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import nn

from ..devices import preferred_device, resolve_device
from ..pretrained.loading import from_pretrained
from .gan.run import GanRun
from .progress import Reporter
from .restoration.losses.functions import LossFunction
from .restoration.run import RestorationRun
from .restoration.sources.folder.images import Folders
from .schemas import GanRecipe, RestorationRecipe


def launch(
    recipe: RestorationRecipe | GanRecipe,
    folders: Folders,
    out: Path,
    model: nn.Module | None,
    loss: LossFunction | None,
    device_name: str | torch.device,
    quiet: bool,
) -> nn.Module:
    accelerator, device = _start_processes(device_name)
    keeping_generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with Reporter(accelerator.is_main_process, quiet) as reporter, keeping_generators, torch.enable_grad():
        if isinstance(recipe, RestorationRecipe):
            trained = RestorationRun(recipe, out, accelerator, device, reporter).train(folders, model, loss)
        elif folders != Folders(folders.data) or model is not None or loss is not None:
            raise ValueError("the single-image GAN takes one image alone: no --val, other inputs, model or loss")
        else:
            GanRun(recipe, out, accelerator, device, reporter).train(folders.data)
            trained = from_pretrained(out / "model")
    accelerator.end_training()
    return trained


def _start_processes(device_name: str | torch.device) -> tuple[Accelerator, torch.device]:
    """Join the other processes, if a launcher has started some, and return this one's device."""
    name, is_launched = str(preferred_device(device_name)), int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_launched and name not in ("cpu", "cuda"):
        raise ValueError(f"a launcher gives each process its own device, so choose cpu or cuda, not {name!r}")
    if is_launched and name == "cuda" and not torch.cuda.is_available():
        raise ValueError("cannot use the device 'cuda': PyTorch finds no GPU")
    accelerator = Accelerator(
        mixed_precision="no",  # the recipe decides precision, accumulation and compilation, not the launcher
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        cpu=is_launched and name == "cpu",
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # the others wait while one checks the images
            DistributedDataParallelKwargs(find_unused_parameters=True),  # such as CARN's upsamplers for other scales
        ],
    )
    return accelerator, accelerator.device if is_launched and name == "cuda" else resolve_device(name)
