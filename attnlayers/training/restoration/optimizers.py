"""A run's optimisers: Adam, Muon, or the caller's own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...models.image_model import ImageModel
from ...torch_private import for_each
from ..schemas import Optimizer
from ..state import NamedParameters, load_optimizers, load_whole_state, optimizer_state, whole_state
from .arguments import OptimizerFactory
from .model.trainee import Trainee

_COMPARED_SETTINGS = ("lr", "betas", "momentum", "weight_decay")  # others come and go with the releases of PyTorch


class Optimizers:
    """``all`` of the optimisers for a model and for the parameters of its losses."""

    def __init__(
        self,
        trainee: Trainee,
        of_losses: NamedParameters,
        settings: Optimizer,
        dtype: torch.dtype,
        own: OptimizerFactory | None = None,
    ) -> None:
        self.parameters = dict(trainee.model.named_parameters()) | {f"loss:{key}": x for key, x in of_losses.items()}
        parameters, self.is_own = list(self.parameters.values()), own is not None
        self.all = _of_recipe(trainee.network, parameters, settings, dtype) if own is None else [_own(own, parameters)]
        optimised = {x for each in self.all for group in each.param_groups for x in group["params"]}
        self.left_out = [x for x in parameters if x not in optimised and x.requires_grad]
        self.peak_rate = max(float(group.get("lr") or 0) for each in self.all for group in each.param_groups)
        self.fingerprint = ""  # what the recipe does not say
        if self.is_own:
            groups = [{key: x[key] for key in _COMPARED_SETTINGS if key in x} for x in self.all[0].param_groups]
            self.fingerprint = f"{type(self.all[0]).__name__}({', '.join(map(str, groups))})"

    def state(self) -> dict[str, Tensor]:
        return whole_state(self.all[0]) if self.is_own else optimizer_state(self.parameters, self.all)

    def load(self, state: Mapping[str, Tensor]) -> None:
        if self.is_own:
            load_whole_state(self.all[0], state)
        else:
            load_optimizers(self.parameters, self.all, state)


def take_step(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Step with ``rate`` times each group's first learning rate."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:  # some optimisers find their own
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * rate
    optimizer.step()


def _own(make: OptimizerFactory, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    optimizer = make([parameter for parameter in parameters if parameter.requires_grad])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must return a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if not {x for group in optimizer.param_groups for x in group["params"]} <= set(parameters):
        raise ValueError("the optimiser must take the parameters that it is given, because a copy of the model trains")
    return optimizer


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised, then scaled to the size of an Adam update.

    Unlike ``torch.optim.Muon`` it takes convolutions too, and it works on all matrices of one shape at
    once, which matters for a network of many small ones.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        momentum: float = 0.95,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group["lr"], group["weight_decay"], group["momentum"])

    def _update(self, parameters: list[Any], lr: float, weight_decay: float, momentum: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        grads = [parameter.grad for parameter in parameters]
        buffers = [self.state[parameter]["momentum"] for parameter in parameters]
        for_each("lerp_", buffers, grads, 1 - momentum)
        ahead = torch.stack(grads).lerp_(torch.stack(buffers), momentum)
        updates = orthogonalise(ahead.flatten(2), self.dtype)
        size = 0.2 * max(updates.shape[1:]) ** 0.5
        for_each("mul_", parameters, 1 - lr * weight_decay)
        for_each("add_", parameters, list(updates.reshape(ahead.shape)), alpha=-lr * size)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of a stack of matrices near 1, by five Newton-Schulz steps in ``dtype``."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype)


def _of_recipe(
    model: ImageModel, parameters: list[nn.Parameter], settings: Optimizer, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Adam for everything; or Muon for the blocks' matrices and Adam, at half the rate, for the rest.

    Weight decay is decoupled, and covers the blocks' matrices only.
    """
    weights = (
        module.weight
        for block in model.repeated_blocks()
        for module in block.modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
    )
    matrices = [weight for weight in dict.fromkeys(weights) if isinstance(weight, nn.Parameter)]
    chosen = set(matrices)
    rest = {"params": [p for p in parameters if p not in chosen], "weight_decay": 0.0}
    if settings.kind == "adam":
        groups = [rest, {"params": matrices, "weight_decay": settings.weight_decay}]
        return [torch.optim.AdamW(groups, settings.lr, settings.betas, fused=True)]
    if not matrices:
        raise ValueError('the model has no hidden matrices for Muon; set optimizer.kind = "adam"')
    return [
        torch.optim.AdamW([rest], settings.lr / 2, settings.betas, fused=True),
        Muon(matrices, settings.lr, settings.weight_decay, dtype),
    ]
