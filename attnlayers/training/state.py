"""Models, their moving averages and their optimisers' memories, as the flat tensors of a checkpoint."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": value for key, value in state.items()}


def under(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{prefix}/"): value for key, value in state.items() if key.startswith(f"{prefix}/")}


def optimizer_state(model: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """Each tensor that the optimisers keep, under its parameter's name."""
    return {
        f"{name}/{slot}": value
        for optimizer in optimizers
        for name, parameter in model.named_parameters()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizers(model: nn.Module, optimizers: Iterable[Optimizer], state: Mapping[str, Tensor]) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        optimizer.state.clear()
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            for slot, value in under(state, names[parameter]).items():
                optimizer.state[parameter][slot] = value.to(parameter.device, copy=True)


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move ``average`` towards ``model``. Early steps have a lower decay, so that a short run forgets its start."""
    update = get_ema_multi_avg_fn(min(decay, step / (step + 10)))
    update(list(average.parameters()), list(model.parameters()), step)
    for own, other in zip(average.buffers(), model.buffers(), strict=True):
        own.copy_(other)
