"""Muon, the optimiser of hidden matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..torch_private import for_each


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised, then scaled to the size of an Adam update.

    Unlike ``torch.optim.Muon`` it takes convolutions too, and it works on all matrices of one shape at
    once, which matters for a network of many small ones.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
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
