"""`train`. This file imports without the ``train`` extra, so that the package's names can always be listed."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from ..analysis.scoring import Metrics, check_metrics
from ..extras import require
from ..imaging.items import is_dataset
from .restoration.arguments import Folders, OptimizerFactory, Own
from .restoration.losses.functions import LossFunction, loss_table

AnyPath = str | os.PathLike[str]

_PATCH_KEYS = "data.patch data.draws data.prefer data.augment data.permute_colours data.grey data.flat"
_FOLDER_KEYS = "data.degradation data.range data.align data.skip_small real noise jpeg"


def train(
    recipe: AnyPath,
    data: AnyPath | Dataset,
    out: AnyPath,
    *,
    model: nn.Module | None = None,
    loss: str | LossFunction | Mapping[Any, float] | None = None,
    optimizer: OptimizerFactory | None = None,
    metrics: Metrics | None = None,
    on_log: Callable[[int, dict[str, float]], object] | None = None,
    overrides: Mapping[str, Any] | None = None,
    inputs: AnyPath | None = None,
    val: AnyPath | Dataset | None = None,
    val_inputs: AnyPath | None = None,
    unpaired: AnyPath | None = None,
    force_resume: bool = False,
    device: str | torch.device = "auto",
    quiet: bool = False,
) -> nn.Module:
    """Train a model by a recipe. The same call resumes an interrupted run.

    Args:
        recipe: A TOML file, or a shipped recipe such as ``"mlaan/x2"``.
        data: A folder of high-resolution originals, or a set of pairs. Or a Dataset of ``(input, target)`` float
            tensors, each (C, H, W), which are used as they are. For the single-image GAN, one image.
        out: The folder for the checkpoint, the curves and the resulting model.
        model: Any image-to-image module, in place of the recipe's ``model``, ``settings`` and ``init``. A copy is
            trained, so it stays as it is. Parts that you have put in eval mode stay in it.
        loss: In place of the recipe's losses: a loss's name, a function or a module, or a dictionary from these to
            their weights. A function takes outputs and targets, both (B, C, H, W), and returns one number, or one for
            each sample. A module's parameters are optimised in place, unless it is in eval mode.
        optimizer: A function from the list of trainable parameters to an optimiser, in place of the recipe's. The
            recipe's schedule scales its learning rates.
        metrics: Functions of ``(output, target)``, both (1, C, H, W), by their names. Each validation logs their means.
        on_log: Called as ``on_log(step, values)`` with all that TensorBoard gets, in the first process alone.
        overrides: Changes of the recipe's keys, such as ``{"steps": 500, "data.batch": 8}``.
        inputs: The folder of the originals' low-resolution inputs, if they are not found by themselves. With
            ``"none"``, every image of ``data`` is an original.
        val: A folder or a Dataset to validate on. Left out, a few of ``data`` are held out.
        val_inputs: The folder of their inputs.
        unpaired: Further inputs that have no original, for the recipe's teacher to label.
        force_resume: Resume the run in ``out`` even if it began with other weights or other items of a Dataset, as
            it did if your script builds them without a seed.
        device: Such as ``"cpu"`` or ``"cuda:1"``. ``"auto"`` takes a GPU if there is one.
        quiet: Print nothing.

    Returns:
        The model with the weights of ``out/model``, in eval mode and on the CPU. They are the best by validation PSNR
        if every loss is a named pixel loss, and otherwise the last, unless the recipe's ``keep`` says which.

    Raises:
        ValueError: If the recipe, an image or an item is not valid, ``out`` holds another run, or training diverges.
        TypeError: If an argument is not of a kind that is described above.
    """
    require("train", "training")
    from .launch import launch
    from .recipe import load_recipe

    datasets = (given if is_dataset(given, name) else None for name, given in (("data", data), ("val", val)))
    own = Own(model, loss_table(loss), optimizer, metrics, *datasets)
    folders = Folders(*map(_folder, (data, inputs, val, val_inputs, unpaired)))
    _check_kinds(own, folders, on_log)
    _check_overrides(overrides or (), own, folders)
    names = None if own.loss is None else {name: x for name, x in own.loss.items() if isinstance(name, str)}
    loaded = load_recipe(os.fspath(recipe), overrides, names)
    return launch(loaded, folders, own, Path(out).expanduser(), device, quiet, on_log, force_resume)


def _folder(given: object) -> Path | None:
    return Path(given).expanduser() if isinstance(given, str | os.PathLike) else None


def _check_kinds(own: Own, folders: Folders, on_log: object) -> None:
    if own.dataset is None and folders.data is None:
        raise TypeError("data takes a folder or a Dataset, not None")
    if own.model is not None and not isinstance(own.model, nn.Module):
        raise TypeError(f"model takes a torch.nn.Module, not a {type(own.model).__name__}")
    if own.optimizer is not None and not callable(own.optimizer):
        raise TypeError("optimizer takes a function that makes one, as in lambda p: torch.optim.AdamW(p, 2e-4)")
    if on_log is not None and not callable(on_log):
        raise TypeError("on_log takes a function of (step, values)")
    check_metrics(own.metrics)
    if "psnr" in (own.metrics or ()):
        raise ValueError("the run logs a metric called 'psnr' itself; give yours another name")


def _check_overrides(keys: Iterable[str], own: Own, folders: Folders) -> None:
    """Refuse an override of what an argument replaces."""
    rules = [
        (own.model is not None, "a model", "model settings init"),
        (own.loss is not None, "a loss", "loss finish.loss"),
        (own.optimizer, "an optimizer", "optimizer.kind optimizer.lr optimizer.betas optimizer.weight_decay"),
        (own.dataset is not None, "a Dataset", f"{_PATCH_KEYS} data.scales finish.patch"),
        (own.dataset is not None and not folders.validation, "a Dataset", _FOLDER_KEYS),
    ]
    for key in keys:
        for is_given, what, replaced in rules:
            if is_given and any(f"{key}.".startswith(f"{each}.") for each in replaced.split()):
                raise ValueError(f"the override {key} has no effect, because {what} is given")
