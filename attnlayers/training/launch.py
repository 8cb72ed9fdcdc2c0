"""From a recipe to its kind of run, and on to the trained model."""

import atexit
import os
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn

from ..devices import preferred_device, resolve_device
from ..pretrained.loading import from_pretrained
from ..randomness import keeping_generators
from .gan.run import GanRun
from .progress import OnLog, Reporter
from .restoration.arguments import Folders, Own
from .restoration.run import RestorationRun
from .schemas import GanRecipe, RestorationRecipe


def launch(
    recipe: RestorationRecipe | GanRecipe,
    folders: Folders,
    own: Own,
    out: Path,
    device_name: str | torch.device,
    quiet: bool,
    on_log: OnLog | None,
    force_resume: bool,
) -> nn.Module:
    atexit.unregister(_leave_group)  # after a failure, it could wait for processes that are still working
    accelerator, device = _start_processes(device_name)
    with (
        Reporter(accelerator.is_main_process, quiet, on_log) as reporter,
        keeping_generators([device] if device.type == "cuda" else []),
        torch.enable_grad(),
    ):
        if isinstance(recipe, RestorationRecipe):
            trained = RestorationRun(recipe, out, accelerator, device, reporter, force_resume).train(folders, own)
        elif folders.data is None or folders != Folders(folders.data) or any(part is not None for part in own):
            raise ValueError("the single-image GAN takes one image alone: no --val, other inputs or parts of your own")
        else:
            GanRun(recipe, out, accelerator, device, reporter).train(folders.data)
            trained = from_pretrained(out / "model")
    atexit.register(_leave_group)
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
        kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=6))],  # the others wait while one checks images
    )
    return accelerator, resolve_device(accelerator.device if is_launched and name == "cuda" else device_name)


def _leave_group() -> None:
    """The process group outlives a run, because the caller's script may start another, or use the group itself."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
