"""A model with its losses and optimisers: one training step, and the state between steps."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...acceleration import Say, autocast, chosen_backend, compiler_settings
from ...analysis.scoring import check_output
from ...fused.fuse import fused_view
from ..run import distributed, seed_step, training_precision
from ..schemas import RestorationRecipe
from ..state import MovingAverage, prefixed, take_step, under
from .loss_scale import LossScale
from .losses.adversary import Adversary
from .losses.functions import LossTable
from .losses.weighted import Losses
from .model.acceleration import compile_for_training
from .model.trainee import Trainee
from .optimizers import Optimizers


class Learner:
    def __init__(
        self,
        trainee: Trainee,
        losses: Losses,
        optimizers: Optimizers,
        recipe: RestorationRecipe,
        accelerator: Accelerator,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.average, self.network = trainee.model, trainee.average, trainee.network
        self.losses, self.optimizers = losses, optimizers
        self.moving_average = MovingAverage(self.average, self.model)
        self.recipe, self.accelerator, self.device, self.dtype = recipe, accelerator, trainee.device, dtype
        self.loss_scale = LossScale(self.device, dtype)
        self.network.set_grad_checkpointing(recipe.checkpointing)
        self.is_compiled = False

    def prepare(self, inputs: Tensor, targets: Tensor, say: Say) -> None:
        """Compile, fuse and distribute the network. Call this once before the first step, with any real batch."""

        def trial() -> bool:
            return self._trial(inputs.chunk(self.recipe.accumulate)[0], targets.chunk(self.recipe.accumulate)[0])

        self.is_compiled = compile_for_training(self.network.repeated_blocks(), self.recipe, self.device, trial, say)
        has_unused = self.recipe.find_unused_parameters
        if self.accelerator.num_processes > 1 and not has_unused:
            has_unused = bool(self.accelerator.reduce(torch.tensor(int(trial()), device=self.device), "sum"))
        self.distributed = distributed(fused_view(self.network), self.accelerator, has_unused)

    def _trial(self, inputs: Tensor, targets: Tensor) -> bool:
        """Run a forward and a backward pass that leave no trace. Return whether a parameter got no gradient."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with self._stepping():
                self._forward(self.network, inputs.clone(), targets).mean().backward()
            return any(parameter.requires_grad and parameter.grad is None for parameter in self.model.parameters())
        finally:
            self.model.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """The settings under which a step runs."""
        if self.recipe.compile == "cuda-graphs":
            torch.compiler.cudagraph_mark_step_begin()
        compiling = compiler_settings() if self.is_compiled else nullcontext()
        with training_precision(self.device), chosen_backend(self.recipe.backend), compiling:
            yield

    def step(self, inputs: Tensor, targets: Tensor, weights: LossTable, step: int, rate: float) -> Tensor:
        """Learn from one batch, which may be changed in place, and return its loss. Only fp16 waits for the device.

        ``weights`` are those of the losses, and ``rate`` is a factor on the learning rates.
        """
        seed_step(self.recipe.seed, step, self.accelerator.process_index)
        adversary = self.losses.adversary if "adversarial" in weights else None
        optimizers = [*self.optimizers.all, adversary.optimizer] if adversary else self.optimizers.all

        def take_steps() -> None:
            if self.recipe.optimizer.clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimizer.clip)
            for optimizer in optimizers:
                take_step(optimizer, rate)

        with self._stepping():
            loss = self._accumulate_gradients(inputs, targets, weights, adversary)
            for parameter in self.optimizers.left_out:  # their gradients would pile up, and count in the clipping
                parameter.grad = None
            self.losses.share_gradients()
            self.loss_scale.step(optimizers, take_steps)
        for optimizer in optimizers:
            optimizer.zero_grad()
        self.moving_average.update(self.recipe.ema, step)
        return loss

    def _accumulate_gradients(
        self, inputs: Tensor, targets: Tensor, weights: LossTable, adversary: Adversary | None
    ) -> Tensor:
        if adversary:
            adversary.begin_step()
        parts = list(zip(inputs.chunk(self.recipe.accumulate), targets.chunk(self.recipe.accumulate), strict=True))
        total = torch.zeros((), device=self.device)
        for number, (x, y) in enumerate(parts, 1):
            share, is_last = len(x) / len(inputs), number == len(parts)
            with self._synchronised(self.distributed, is_last):
                outputs = self._forward(self.distributed, x, y)
                loss = self.losses.total(outputs, y, weights) * share
                self.loss_scale.backward(loss)
            total += loss.detach()
            if adversary:
                with self._synchronised(adversary.distributed, is_last):
                    self.loss_scale.backward(adversary.discriminator_loss(outputs, y) * share)
        return total

    def _synchronised(self, module: nn.Module, now: bool) -> AbstractContextManager:
        """The processes share their gradients only after the last part of a batch."""
        return nullcontext() if now else self.accelerator.no_sync(module)

    def _forward(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        scale = targets.shape[-1] // inputs.shape[-1]
        options = {"scale": scale} if scale != self.network.scale and scale in self.network.scales else {}
        with autocast(self.device, self.dtype):
            outputs = network(inputs, **options)
        check_output(outputs, targets.shape, "a training batch")
        return outputs.float()

    def state(self) -> dict[str, Tensor]:
        weights = prefixed("model", self.model.state_dict()) | prefixed("average", self.average.state_dict())
        memory = prefixed("optimizer", self.optimizers.state()) | prefixed("loss_scale", self.loss_scale.state())
        return weights | memory | self.losses.state()

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(under(state, "model"))
        self.average.load_state_dict(under(state, "average"))
        self.optimizers.load(under(state, "optimizer"))
        self.loss_scale.load(under(state, "loss_scale"))
        self.losses.load(state)
