"""Settling a recipe's ``precision`` and ``compile`` for the device that it runs on."""

from collections.abc import Callable

import torch
from torch import nn

from ....acceleration import HALF_PRECISIONS, Say, compile_blocks
from ....devices import has_fast_bf16
from ....fused.fuse import trains_natively
from ...schemas import RestorationRecipe


def training_dtype(recipe: RestorationRecipe, device: torch.device, say: Say) -> torch.dtype:
    if recipe.precision != "auto":
        return HALF_PRECISIONS.get(recipe.precision, torch.float32)
    if device.type == "cuda" and not has_fast_bf16(device):
        say("This GPU has no fast bf16, so training runs in float32; --set precision=fp16 may be faster")
    return torch.bfloat16 if has_fast_bf16(device) else torch.float32


def compile_for_training(
    blocks: list[nn.Module], recipe: RestorationRecipe, device: torch.device, trial: Callable[[], object], say: Say
) -> bool:
    """Call `compile_blocks` as the recipe says. Only with ``"auto"`` may compiling fail without an error."""
    is_wanted = device.type == "cuda" if recipe.compile == "auto" else recipe.compile
    blocks = [block for block in blocks if is_wanted and not trains_natively(block)]
    advice = None if recipe.compile == "auto" else "add --set compile=false"
    mode = "reduce-overhead" if recipe.compile == "cuda-graphs" else None
    return compile_blocks(blocks, trial, say, advice=advice, mode=mode)
