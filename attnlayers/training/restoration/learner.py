"""A model with its losses, optimisers and moving average: one training step, and the state between steps."""

import copy
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...fused.fuse import fused_view
from ...models.adapter import as_image_model
from ..run import seed_step, training_precision
from ..schemas import RestorationRecipe
from ..state import load_optimizers, optimizer_state, prefixed, under, update_average
from .losses.adversary import Adversary
from .losses.functions import PIXEL_LOSSES, LossFunction, Perceptual
from .model.acceleration import Say, compile_blocks, compiler_settings
from .optimizers import make_optimizers


class Learner:
    """``network`` is ``model`` behind the interface of all networks. ``own_loss`` replaces the recipe's losses."""

    def __init__(
        self,
        model: nn.Module,
        recipe: RestorationRecipe,
        accelerator: Accelerator,
        device: torch.device,
        dtype: torch.dtype,
        own_loss: LossFunction | None = None,
    ) -> None:
        self.recipe, self.accelerator, self.device, self.dtype = recipe, accelerator, device, dtype
        self.model = model.to(device).train()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.network = as_image_model(model)
        self.optimizers = make_optimizers(self.network, recipe.optimizer, dtype)
        self.network.set_grad_checkpointing(recipe.checkpointing)
        self.is_compiled = False

        self.own_loss = own_loss.to(device) if isinstance(own_loss, nn.Module) else own_loss
        self.losses, self.adversary = dict(PIXEL_LOSSES), None
        if recipe.uses("perceptual"):
            self.losses["perceptual"] = Perceptual(recipe.perceptual.model).to(device)
        if recipe.uses("adversarial"):
            self.adversary = Adversary(self.network.in_chans, recipe, accelerator, device)
            self.losses["adversarial"] = self.adversary.generator_loss

    def prepare(self, say: Say) -> None:
        """Compile, fuse and distribute the network. Call this once, before the first step."""
        self.is_compiled = compile_blocks(self.network.repeated_blocks(), self.recipe, self.device, self._trial, say)
        self.distributed = self.accelerator.prepare_model(fused_view(self.network), device_placement=False)

    def _trial(self) -> None:
        """Run a forward and a backward pass at the size of a real one, and leave no trace in the model."""
        data = self.recipe.phases()[0][1].data
        batch = math.ceil(data.batch / self.accelerator.num_processes / self.recipe.accumulate)
        inputs = torch.rand(batch, self.network.in_chans, data.patch, data.patch, device=self.device)
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self._begin_graphs()
        try:
            with training_precision(self.device), compiler_settings():
                self._forward(self.network, inputs, self.network.scale).mean().backward()
        finally:
            self.model.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)

    def _begin_graphs(self) -> None:
        if self.recipe.compile == "cuda-graphs":
            torch.compiler.cudagraph_mark_step_begin()

    def step(self, inputs: Tensor, targets: Tensor, weights: Mapping[str, float], step: int, rate: float) -> Tensor:
        """Learn from one batch, and return its loss. Nothing here waits for the device.

        ``weights`` are those of the losses, and ``rate`` is a factor on the recipe's learning rate.
        """
        seed_step(self.recipe.seed, step, self.accelerator.process_index)
        self._begin_graphs()
        adversary = self.adversary if "adversarial" in weights else None
        with training_precision(self.device), compiler_settings():
            loss = self._accumulate_gradients(inputs, targets, weights, adversary)
            if self.recipe.optimizer.clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimizer.clip)
            for optimizer in [*self.optimizers, adversary.optimizer] if adversary else self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = optimizer.defaults["lr"] * rate
                optimizer.step()
                optimizer.zero_grad()
        update_average(self.average, self.model, self.recipe.ema, step)
        return loss

    def _accumulate_gradients(
        self, inputs: Tensor, targets: Tensor, weights: Mapping[str, float], adversary: Adversary | None
    ) -> Tensor:
        if adversary:
            adversary.begin_step()
        parts = list(zip(inputs.chunk(self.recipe.accumulate), targets.chunk(self.recipe.accumulate), strict=True))
        total = torch.zeros((), device=self.device)
        for number, (x, y) in enumerate(parts, 1):
            share, is_last = len(x) / len(inputs), number == len(parts)
            with self._synchronised(self.distributed, is_last):
                outputs = self._forward(self.distributed, x, y.shape[-1] // x.shape[-1])
                loss = self._loss(outputs, y, weights) * share
                loss.backward()
            total += loss.detach()
            if adversary:
                with self._synchronised(adversary.distributed, is_last):
                    (adversary.discriminator_loss(outputs, y) * share).backward()
        return total

    def _synchronised(self, module: nn.Module, now: bool) -> AbstractContextManager:
        """The processes share their gradients only after the last part of a batch."""
        return nullcontext() if now else self.accelerator.no_sync(module)

    def _forward(self, network: nn.Module, inputs: Tensor, scale: int) -> Tensor:
        options = {} if scale == self.network.scale else {"scale": scale}
        with torch.autocast(self.device.type, torch.bfloat16) if self.dtype == torch.bfloat16 else nullcontext():
            return network(inputs, **options).float()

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
