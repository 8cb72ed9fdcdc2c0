"""Settling a recipe's ``precision`` and ``compile`` for the device that it runs on."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import nn

from ....devices import has_tensor_cores, is_out_of_memory
from ....fused.fuse import trains_natively
from ...schemas import RestorationRecipe

_GRAPHS_FOR_ONE_CLASS = 64  # its kinds of block, for each shape of batch; beyond its default of 8, PyTorch runs eagerly

Say = Callable[[str], object]


def training_dtype(recipe: RestorationRecipe, device: torch.device, say: Say) -> torch.dtype:
    if recipe.precision == "auto" and device.type == "cuda" and not has_tensor_cores(device):
        say("This GPU is older than Ampere and has no fast bf16, so training runs in float32")
    is_bf16 = has_tensor_cores(device) if recipe.precision == "auto" else recipe.precision == "bf16"
    return torch.bfloat16 if is_bf16 else torch.float32


def compile_blocks(
    blocks: list[nn.Module], recipe: RestorationRecipe, device: torch.device, trial: Callable[[], object], say: Say
) -> bool:
    """Compile the blocks if the recipe says so, and return whether any is compiled.

    Blocks that are alike share one graph. ``trial`` runs a forward and a backward pass, which is when PyTorch
    compiles. If that fails, ``"auto"`` leaves the blocks as they were, and any other setting raises a ValueError.
    """
    is_wanted = device.type == "cuda" if recipe.compile == "auto" else recipe.compile
    blocks = [block for block in blocks if is_wanted and not trains_natively(block)]
    if not blocks:
        return False
    say("Compiling the blocks, which can take minutes the first time")
    attributes = [dict(vars(block)) for block in blocks]
    for block in blocks:
        block.compile(dynamic=False, mode="reduce-overhead" if recipe.compile == "cuda-graphs" else None)
    try:
        trial()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        for block, before in zip(blocks, attributes, strict=True):
            block.__dict__ = before
        trial()  # if this fails too, the fault is the model's and not the compiler's
        cause = str(getattr(error, "inner_exception", error)).strip().splitlines()[0]
        if recipe.compile != "auto":
            raise ValueError(f"cannot compile the blocks ({cause}); add --set compile=false") from error
        say(f"Training without compilation, which failed: {cause}")
        return False
    return True


def compiler_settings() -> AbstractContextManager:
    return torch.compiler.config.patch(recompile_limit=_GRAPHS_FOR_ONE_CLASS)  # type: ignore[attr-defined]
