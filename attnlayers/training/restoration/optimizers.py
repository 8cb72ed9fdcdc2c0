"""A run's optimisers: Adam, Muon, or the caller's own."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...models.image_model import ImageModel
from ..muon import Muon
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


def _own(make: OptimizerFactory, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    optimizer = make([parameter for parameter in parameters if parameter.requires_grad])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must return a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if not {x for group in optimizer.param_groups for x in group["params"]} <= set(parameters):
        raise ValueError("the optimiser must take the parameters that it is given, because a copy of the model trains")
    return optimizer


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
