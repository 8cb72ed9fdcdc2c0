"""A network with its optimisers and moving average: one training step, and the state between steps."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from ...fused.twin import fuse, trains_natively
from ...models.network import Network
from ..run import seed_step
from ..schemas import Loss, SuperresRecipe
from ..state import load_optimizers, optimizer_state, prefixed, under, update_average
from .optimizers import make_optimizers


class SuperresLearner:
    def __init__(self, model: Network, recipe: SuperresRecipe, accelerator: Accelerator) -> None:
        self.recipe, self.accelerator = recipe, accelerator
        self.model = model.to(accelerator.device).train()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.dtype = torch.bfloat16 if recipe.precision == "bf16" else torch.float32
        self.optimizers = make_optimizers(model, recipe.optimizer, self.dtype)
        model.set_grad_checkpointing(recipe.checkpointing)
        if recipe.compile:
            for block in model.repeated_blocks():  # the blocks are alike, so one compilation serves all
                if not trains_natively(block):
                    block.compile(dynamic=False)
        self.distributed = accelerator.prepare_model(fuse(model))

    def step(self, inputs: Tensor, targets: Tensor, loss_kind: Loss, step: int, rate: float) -> float:
        """Learn from a batch, at this multiple of the learning rate, and return the loss."""
        seed_step(self.recipe.seed, step, self.accelerator.process_index)
        parts = list(zip(inputs.chunk(self.recipe.accumulate), targets.chunk(self.recipe.accumulate), strict=True))
        loss = torch.zeros((), device=self.accelerator.device)
        for number, (x, y) in enumerate(parts, 1):
            with self.accelerator.no_sync(self.distributed) if number < len(parts) else nullcontext():
                share = _loss(loss_kind, self._forward(x, y.shape[-1] // x.shape[-1]), y.to(loss.device))
                share = share * len(x) / len(inputs)
                share.backward()
            loss += share.detach()
        # Gradients are the same in every process by now, so all of them stop together.
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimizer.clip or torch.inf)
        if not norm.isfinite():
            raise ValueError(f"training diverged at step {step + 1}; start again with a lower optimizer.lr")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate
            optimizer.step()
            optimizer.zero_grad()
        update_average(self.average, self.model, self.recipe.ema, step)
        return loss.item()

    def _forward(self, inputs: Tensor, scale: int) -> Tensor:
        device, options = self.accelerator.device, {} if scale == self.model.scale else {"scale": scale}
        with torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.distributed(inputs.to(device, non_blocking=True), **options).float()

    def state(self) -> dict[str, Tensor]:
        return (
            prefixed("model", self.model.state_dict())
            | prefixed("average", self.average.state_dict())
            | prefixed("optimizer", optimizer_state(self.model, self.optimizers))
        )

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(under(state, "model"))
        self.average.load_state_dict(under(state, "average"))
        load_optimizers(self.model, self.optimizers, under(state, "optimizer"))


def _loss(kind: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    if kind == "l1":
        return F.l1_loss(outputs, targets)
    # Each patch's root mean square: its gradients are as large as L1's, so a run can change between the two.
    return ((outputs - targets).square().mean((1, 2, 3)) + 1e-8).sqrt().mean()
