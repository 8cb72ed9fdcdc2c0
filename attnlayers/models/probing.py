"""Running a model to learn about it, and leaving it as it was."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.seam import observed_calls
from ..torch_private import OperatorMode

_ALLOCATOR_WASTE = 3  # with the buffers inside PyTorch's operations, which a probe does not see
_observing = threading.Lock()  # the forced backend and the list of calls belong to the whole process


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode and back, through the model's own ``train``. Each part gets back the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def blank(module: nn.Module, channels: int, height: int, width: int) -> Tensor:
    """A grey image, on the module's device and in its dtype."""
    return next(module.parameters(), torch.zeros(())).new_full((1, channels, height, width), 0.5)


def floats_per_pixel(model: nn.Module, image: Tensor) -> int:
    """A bound on the memory of inference, from the most that the tensors of one pass hold at the same time."""
    with torch.no_grad(), evaluating(model), _LiveTensors(model) as live:
        model(image)
    return math.ceil(_ALLOCATOR_WASTE * live.peak / image.shape[2:].numel())


def window_period(model: nn.Module, image: Tensor) -> int:
    """After how many pixels all the windows that the model passes to our operations repeat, on both axes."""
    # With this backend, fused blocks take their plain path, which calls the operations.
    with _observing, torch.no_grad(), evaluating(model), ops.attention_backend("sdpa"), observed_calls() as calls:
        model(image)
    periods = []
    for windows in (argument for call in calls for argument in call.arguments):
        if isinstance(windows, ops.Tiles):
            periods += [side * windows.dilation for side in (windows.height, windows.width) if side]
        elif isinstance(windows, ops.Overlapping):
            periods.append(windows.size)
    return math.lcm(*periods)


class _LiveTensors(OperatorMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.peak = 0
        self.sizes = weakref.WeakKeyDictionary({x.untyped_storage(): 0 for x in model.state_dict().values()})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, Tensor):
                self.sizes.setdefault(x.untyped_storage(), x.untyped_storage().nbytes() // x.element_size())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result

    __torch_function__ = __torch_dispatch__
