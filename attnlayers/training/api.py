"""`train`. This file imports without the ``train`` extra, so that the package's names can always be listed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..extras import require
from .restoration.losses.functions import LossFunction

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
    device: str | torch.device = "auto",
    quiet: bool = False,
) -> nn.Module:
    """Train a model by a recipe. The same call resumes an interrupted run.

    Args:
        recipe: A TOML file, or a shipped recipe such as ``"mlaan/x2"``.
        data: A folder of high-resolution originals, or a set of pairs. For the single-image GAN, one image.
        out: The folder for the checkpoint, the curves and the resulting model.
        model: Any image-to-image module, in place of the recipe's ``model``, ``settings`` and ``init``. A copy is
            trained, so it stays as it is.
        loss: A function from outputs and targets, both (B, C, H, W), to one number, in place of the recipe's losses.
        overrides: Changes of the recipe's keys, such as ``{"steps": 500, "data.batch": 8}``.
        inputs: The folder of the originals' low-resolution inputs, if they are not found by themselves. With
            ``"none"``, every image of ``data`` is an original.
        val: Images to validate on. Left out, a few of ``data`` are held out.
        val_inputs: The folder of their inputs.
        unpaired: Further inputs that have no original, for the recipe's teacher to label.
        device: Such as ``"cpu"`` or ``"cuda:1"``. ``"auto"`` takes a GPU if there is one.
        quiet: Print nothing.

    Returns:
        The model with the weights of ``out/model``, which are the best unless the recipe keeps the last. It is in
        eval mode and on the CPU.

    Raises:
        ValueError: If the recipe or an image is not valid, ``out`` holds another run, or training diverges.
    """
    require("train", "training")
    from .launch import launch
    from .recipe import load_recipe
    from .restoration.sources.folder.images import Folders

    others = (None if path is None else Path(path).expanduser() for path in (inputs, val, val_inputs, unpaired))
    folders = Folders(Path(data).expanduser(), *others)
    for key in overrides or ():
        if model is not None and key.partition(".")[0] in ("model", "settings", "init"):
            raise ValueError(f"the override {key} has no effect, because a model is given")
        if loss is not None and key.removeprefix("finish.").partition(".")[0] == "loss":
            raise ValueError(f"the override {key} has no effect, because a loss is given")
    loaded = load_recipe(os.fspath(recipe), overrides)
    return launch(loaded, folders, Path(out).expanduser(), model, loss, device, quiet)
