"""A model with its losses, optimisers and moving average: one training step, and the state between steps."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...fused.twin import fuse, trains_natively
from ...models.adapter import as_network
from ..run import seed_step
from ..schemas import SuperresRecipe
from ..state import load_optimizers, optimizer_state, prefixed, under, update_average
from .adversary import Adversary
from .losses import PIXEL_LOSSES, LossFunction, Perceptual
from .optimizers import make_optimizers


class SuperresLearner:
    """``network`` is ``model`` behind the interface of all networks. ``own_loss`` replaces the recipe's losses."""

    def __init__(
        self, model: nn.Module, recipe: SuperresRecipe, accelerator: Accelerator, own_loss: LossFunction | None = None
    ) -> None:
        self.recipe, self.accelerator = recipe, accelerator
        self.model = model.to(accelerator.device).train()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.network = as_network(model)
        self.dtype = torch.bfloat16 if recipe.precision == "bf16" else torch.float32
        self.optimizers = make_optimizers(self.network, recipe.optimizer, self.dtype)
        self.network.set_grad_checkpointing(recipe.checkpointing)
        if recipe.compile:
            for block in self.network.repeated_blocks():  # the blocks are alike, so one compilation serves all
                if not trains_natively(block):
                    block.compile(dynamic=False)
        self.distributed = accelerator.prepare_model(fuse(self.network))

        self.own_loss = own_loss.to(accelerator.device) if isinstance(own_loss, nn.Module) else own_loss
        self.losses, self.adversary = dict(PIXEL_LOSSES), None
        if recipe.uses("perceptual"):
            self.losses["perceptual"] = Perceptual(recipe.perceptual.model).to(accelerator.device)
        if recipe.uses("adversarial"):
            self.adversary = Adversary(self.network.in_chans, recipe, accelerator)
            self.losses["adversarial"] = self.adversary.generator_loss

    def step(self, inputs: Tensor, targets: Tensor, weights: Mapping[str, float], step: int, rate: float) -> float:
        """Learn from a batch, with these weights of the losses and this multiple of the rate. Returns the loss."""
        seed_step(self.recipe.seed, step, self.accelerator.process_index)
        adversary = self.adversary if "adversarial" in weights else None
        if adversary:
            adversary.begin_step()
        parts = list(zip(inputs.chunk(self.recipe.accumulate), targets.chunk(self.recipe.accumulate), strict=True))
        total = torch.zeros((), device=self.accelerator.device)
        for number, (x, y) in enumerate(parts, 1):
            y, share, is_last = y.to(total.device), len(x) / len(inputs), number == len(parts)
            with self._synchronised(self.distributed, is_last):
                outputs = self._forward(x, y.shape[-1] // x.shape[-1])
                loss = self._loss(outputs, y, weights) * share
                loss.backward()
            total += loss.detach()
            if adversary:
                with self._synchronised(adversary.distributed, is_last):
                    (adversary.discriminator_loss(outputs, y) * share).backward()
        # Gradients are the same in every process by now, so all of them stop together.
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimizer.clip or torch.inf)
        if not norm.isfinite():
            raise ValueError(f"training diverged at step {step + 1}; start again with a lower optimizer.lr")
        for optimizer in [*self.optimizers, *([adversary.optimizer] if adversary else [])]:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate
            optimizer.step()
            optimizer.zero_grad()
        update_average(self.average, self.model, self.recipe.ema, step)
        return total.item()

    def _synchronised(self, module: nn.Module, now: bool) -> AbstractContextManager:
        """The processes share their gradients after the last part of a batch alone."""
        return nullcontext() if now else self.accelerator.no_sync(module)

    def _forward(self, inputs: Tensor, scale: int) -> Tensor:
        device, options = self.accelerator.device, {} if scale == self.network.scale else {"scale": scale}
        with torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.distributed(inputs.to(device, non_blocking=True), **options).float()

    def _loss(self, outputs: Tensor, targets: Tensor, weights: Mapping[str, float]) -> Tensor:
        if self.own_loss is None:
            return torch.stack([weight * self.losses[name](outputs, targets) for name, weight in weights.items()]).sum()
        loss = self.own_loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError("the loss must return one number, as a tensor that depends on the outputs")
        return loss.reshape(())

    def state(self) -> dict[str, Tensor]:
        return (
            prefixed("model", self.model.state_dict())
            | prefixed("average", self.average.state_dict())
            | prefixed("optimizer", optimizer_state(self.model, self.optimizers))
            | prefixed("adversary", self.adversary.state() if self.adversary else {})
        )

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(under(state, "model"))
        self.average.load_state_dict(under(state, "average"))
        load_optimizers(self.model, self.optimizers, under(state, "optimizer"))
        if self.adversary:
            self.adversary.load(under(state, "adversary"))
