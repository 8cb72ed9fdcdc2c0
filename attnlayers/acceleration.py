"""What training and the commands share to run a network faster: half precision, a backend, and compiled blocks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from .devices import is_out_of_memory
from .models.image_model import ImageModel
from .ops import attention_backend

HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# In parameters times pixels: 1,500 tiles of HAT. On an H100, compiled blocks save a minute on that many.
WORK_THAT_REPAYS_COMPILING = 2e15
_GRAPHS_FOR_ONE_CLASS = 64  # its kinds of block, for each shape of batch; beyond its default of 8, PyTorch runs eagerly

Say = Callable[[str], object]
Sides = tuple[int, int]  # height and width


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Autocast to a half-precision ``dtype``. For any other, switch autocast off."""
    is_half = dtype in HALF_PRECISIONS.values()
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half)


def chosen_backend(name: Any) -> AbstractContextManager:
    """As `attention_backend`, but ``"auto"`` changes nothing."""
    return nullcontext() if name == "auto" else attention_backend(name)


def compiler_settings() -> AbstractContextManager:
    return torch.compiler.config.patch(recompile_limit=_GRAPHS_FOR_ONE_CLASS)  # type: ignore[attr-defined]


def compile_blocks(
    blocks: list[nn.Module], trial: Callable[[], object], say: Say, *, advice: str | None, **settings: Any
) -> bool:
    """Compile the blocks in place, and return whether any is compiled. Blocks that are alike share one graph.

    ``trial`` runs the network, which is when PyTorch compiles. If that fails, the blocks are left as they were. With
    ``advice`` on how to do without compiling, that is a ValueError. The ``settings`` are ``torch.compile``'s.
    """
    if not blocks:
        return False
    say("Compiling the blocks, which can take minutes the first time")
    attributes = [dict(vars(block)) for block in blocks]
    for block in blocks:
        block.compile(dynamic=False, **settings)
    try:
        with compiler_settings():
            trial()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        for block, before in zip(blocks, attributes, strict=True):
            block.__dict__ = before
        trial()  # if this fails too, the fault is the model's and not the compiler's
        cause = str(getattr(error, "inner_exception", error)).strip().splitlines()[0]
        if advice:
            raise ValueError(f"cannot compile the blocks ({cause}); {advice}") from error
        say(f"Going on without compilation, which failed: {cause}")
        return False
    return True


@contextmanager
def compiled_for_job(
    model: ImageModel, inputs: Counter[Sides], wanted: bool | None, trial: Callable[[Sides], object], say: Say
) -> Iterator[Sides | None]:
    """Compile a model's blocks in place, for the size that has most of a job's pixels, and yield that size or None.

    Inside the block, inputs of any other shape run eagerly.

    Args:
        model: It must be the caller's own, since its blocks stay compiled.
        inputs: How often the model will be called at each size.
        wanted: Whether to compile. None means on a GPU, if the job is long enough to repay it.
        trial: Calls the model as the job will, on any input of the given size.
        say: Receives the messages for the user.
    """
    pixels = {sides: count * sides[0] * sides[1] for sides, count in inputs.items()}
    sides = max(pixels, key=pixels.__getitem__, default=None)
    if sides is not None and (_repays(model, pixels[sides]) if wanted is None else wanted):
        with torch.compiler.set_stance("default"):  # the job may be inside this block for another model already
            advice = "leave out --compile" if wanted else None
            options = {"conv_1x1_as_mm": True}  # the MLPs of HAT and SwinIR become matrix products
            is_compiled = compile_blocks(
                model.repeated_blocks(), lambda: trial(sides), say, advice=advice, options=options
            )
        if is_compiled:
            with torch.compiler.set_stance("eager_on_recompile"):
                yield sides
            return
    yield None


def _repays(model: ImageModel, pixels: int) -> bool:
    return pixels * sum(x.numel() for x in model.parameters() if x.is_cuda) >= WORK_THAT_REPAYS_COMPILING
