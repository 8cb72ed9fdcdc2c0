"""`train`: from a recipe to its kind of run, and on to the trained model."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import nn

from ..pretrained.loading import from_pretrained
from .gan.run import GanRun
from .progress import Reporter
from .recipe import load_recipe
from .schemas import SuperresRecipe
from .superres.images import Folders
from .superres.losses import LossFunction
from .superres.run import SuperresRun

AnyPath = str | os.PathLike[str]


def train(
    recipe: AnyPath,
    data: AnyPath,
    out: AnyPath,
    *,
    model: nn.Module | None = None,
    loss: LossFunction | None = None,
    overrides: Mapping[str, Any] | None = None,
    inputs: AnyPath | None = None,
    val: AnyPath | None = None,
    val_inputs: AnyPath | None = None,
    unpaired: AnyPath | None = None,
    quiet: bool = False,
) -> nn.Module:
    """Train a model by a recipe. The same call resumes an interrupted run.

    Args:
        recipe: A TOML file, or a shipped recipe such as ``"mlaan/x2"``.
        data: A folder of originals, or a set of pairs. For the single-image GAN, one image.
        out: The run's folder.
        model: Any image-to-image module, in place of the recipe's ``model``, ``settings`` and ``init``. A copy is
            trained, so it stays as it is.
        loss: A function from outputs and targets, both (B, C, H, W), to one number, in place of the recipe's losses.
        overrides: Changes of the recipe's keys, such as ``{"steps": 500, "data.batch": 8}``.
        inputs: The folder of the originals' low-resolution inputs, if they are not found by themselves.
        val: Images to validate on. Left out, a few of ``data`` are held out.
        val_inputs: The folder of their inputs.
        unpaired: Further inputs that have no original, for the recipe's teacher to label.
        quiet: Print nothing.

    Returns:
        The model with the weights of ``out/model``, which are the best unless the recipe keeps the last. It is in
        eval mode and on the CPU.

    Raises:
        ValueError: If the recipe or an image is not valid, ``out`` holds another run, or training diverges.
    """
    settings = load_recipe(os.fspath(recipe), overrides or {})
    others = (None if path is None else Path(path).expanduser() for path in (inputs, val, val_inputs, unpaired))
    folders, folder = Folders(Path(data).expanduser(), *others), Path(out).expanduser()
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
        if isinstance(settings, SuperresRecipe):
            trained = SuperresRun(settings, folder, accelerator, reporter).train(folders, model, loss)
        elif folders != Folders(folders.data) or model is not None or loss is not None:
            raise ValueError("the single-image GAN takes one image alone: no --val, other inputs, model or loss")
        else:
            GanRun(settings, folder, accelerator, reporter).train(folders.data)
            trained = from_pretrained(folder / "model")
    accelerator.end_training()
    return trained
