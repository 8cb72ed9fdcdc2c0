"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_LEAST_SCALE = 2.0**-24  # the smallest number of float16


class LossScale:
    """``torch.amp.GradScaler`` for several optimisers that step together. It does nothing for another dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, optimizers: Iterable[torch.optim.Optimizer], take_steps: Callable[[], None]) -> None:
        """Unscale the optimisers' gradients, and call ``take_steps`` unless one has overflowed.

        The scaler sees them as one optimiser, or else clipping would spread one's overflow to another that still steps.
        """
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        together: Any = SimpleNamespace(param_groups=groups, step=take_steps)
        self.scaler.step(together)
        if self.scaler.get_scale() < _LEAST_SCALE:
            raise ValueError("in float16, the gradients are not finite at any loss scale; add --set precision=float32")
        self.scaler.update()

    def state(self) -> dict[str, Tensor]:
        return {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        if state:  # a run may have begun in another precision
            self.scaler.load_state_dict({key: value.item() for key, value in state.items()})
