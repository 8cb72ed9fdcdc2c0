"""Running a model to learn about it, and leaving it as it was."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import OperatorMode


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


def peak_floats(model: nn.Module, image: Tensor) -> int:
    """The most elements that the tensors of one forward pass hold at the same time, the weights apart."""
    with torch.no_grad(), _LiveTensors(model) as live:
        model(image)
    return live.peak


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
