"""Models, their moving averages and their optimisers' memories, as the flat tensors of a checkpoint."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

NamedParameters = Mapping[str, nn.Parameter]


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": value for key, value in state.items()}


def under(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{prefix}/"): value for key, value in state.items() if key.startswith(f"{prefix}/")}


def take_step(optimizer: Optimizer, rate: float) -> None:
    """Step with ``rate`` times each group's first learning rate."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:  # some optimisers find their own
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * rate
    optimizer.step()


def optimizer_state(parameters: NamedParameters, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """Each tensor that the optimisers keep, under its parameter's name."""
    return {
        f"{name}/{slot}": value
        for optimizer in optimizers
        for name, parameter in parameters.items()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizers(parameters: NamedParameters, optimizers: Iterable[Optimizer], state: Mapping[str, Tensor]) -> None:
    names = {parameter: name for name, parameter in parameters.items()}
    for optimizer in optimizers:
        optimizer.state.clear()
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            for slot, value in under(state, names[parameter]).items():
                optimizer.state[parameter][slot] = value.to(parameter.device, copy=True)
        _restore_layouts(optimizer)


def whole_state(optimizer: Optimizer) -> dict[str, Tensor]:
    """The ``state_dict`` of anyone's optimiser: its tensors, and an outline in JSON of how they and all else nest."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            tensors[key] = value
            return {"tensor": key}
        if isinstance(value, Mapping):
            return {"dict": [[name, outline(each, f"{key}/{name}")] for name, each in value.items()]}
        if isinstance(value, list | tuple):
            parts = [outline(each, f"{key}/{index}") for index, each in enumerate(value)]
            return {"tuple" if isinstance(value, tuple) else "list": parts}
        if value is None or isinstance(value, str | int | float | np.generic):
            return {"plain": value.item() if isinstance(value, np.generic) else value}
        raise ValueError(f"a checkpoint cannot hold the {type(value).__name__} in the optimiser's state, at {key}")

    text = json.dumps(outline(optimizer.state_dict(), "state_dict"))
    return tensors | {"outline": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def load_whole_state(optimizer: Optimizer, state: Mapping[str, Tensor]) -> None:
    def filled(outline: dict[str, Any]) -> Any:
        ((kind, content),) = outline.items()
        match kind:
            case "tensor":
                return state[content]
            case "dict":
                return {name: filled(each) for name, each in content}
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(filled, content))
        return content

    optimizer.load_state_dict(filled(json.loads(state["outline"].numpy().tobytes())))
    _restore_layouts(optimizer)


def _restore_layouts(optimizer: Optimizer) -> None:
    """A file's tensors are contiguous. Fused optimisers assume their parameter's strides, such as channels-last."""
    for parameter, slots in optimizer.state.items():
        for slot, value in slots.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                slots[slot] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class MovingAverage:
    """Moves ``average`` towards ``model``. It finds their tensors once, because walking a module is slow."""

    def __init__(self, average: nn.Module, model: nn.Module) -> None:
        self.parameters = (list(average.parameters()), list(model.parameters()))
        parts = zip(average.modules(), model.modules(), strict=True)
        self.buffers = [(own, other, name) for own, other in parts for name, _ in own.named_buffers(recurse=False)]

    @torch.no_grad()
    def update(self, decay: float, step: int) -> None:
        """Early steps have a lower decay, so that a short run forgets its start. Buffers are copied."""
        get_ema_multi_avg_fn(min(decay, step / (step + 10)))(*self.parameters, step)
        for own, other, name in self.buffers:  # by name, because a module may replace its buffer
            getattr(own, name).copy_(getattr(other, name))
