"""A run's losses: those that have names, a user's own, and the parameters that they learn."""

from collections.abc import Mapping

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from ...schemas import Phase, RestorationRecipe
from ...state import prefixed, under
from .adversary import Adversary
from .functions import PIXEL_LOSSES, LossFunction, LossTable, Perceptual


class Losses:
    """A ``table`` from the caller replaces the recipe's losses. The recipe then holds the table's names, if it has any.

    A loss module learns in place: those of its parameters that require a gradient and are in training mode.
    """

    def __init__(
        self,
        recipe: RestorationRecipe,
        table: LossTable | None,
        channels: int,
        accelerator: Accelerator,
        device: torch.device,
    ) -> None:
        self.accelerator = accelerator
        self.named, self.adversary = dict(PIXEL_LOSSES), None
        if recipe.uses("perceptual"):
            self.named["perceptual"] = Perceptual(recipe.perceptual.model).to(device)
        if recipe.uses("adversarial"):
            self.adversary = Adversary(channels, recipe, accelerator, device)
            self.named["adversarial"] = self.adversary.generator_loss
        self.own = {loss: weight for loss, weight in (table or {}).items() if not isinstance(loss, str)}
        self.has_names = table is None or len(self.own) < len(table)
        self.modules = nn.ModuleList(loss for loss in self.own if isinstance(loss, nn.Module)).to(device)
        self.parameters = {
            name: x for name, x in self.modules.named_parameters() if x.requires_grad and self._is_training(name)
        }
        broadcast([parameter.data for parameter in self.parameters.values()])

    def weights(self, phase: Phase) -> LossTable:
        return {**(phase.loss if self.has_names else {}), **self.own}  # type: ignore[dict-item]

    def total(self, outputs: Tensor, targets: Tensor, weights: LossTable) -> Tensor:
        """The weighted sum. Beside other losses, a user's gets copies, in case it changes them in place."""
        terms = []
        for loss, weight in weights.items():
            if isinstance(loss, str):
                terms.append(weight * self.named[loss](outputs, targets))
            else:
                images = (outputs, targets) if len(weights) == 1 else (outputs.clone(), targets.clone())
                terms.append(weight * _mean(loss, loss(*images), len(outputs)))
        return terms[0] if len(terms) == 1 else torch.stack(terms).sum()

    def share_gradients(self) -> None:
        """Average the gradients of the losses' parameters over the processes."""
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                parameter.grad = self.accelerator.reduce(parameter.grad, "mean")

    def fingerprint(self) -> str:
        """What the recipe does not say about the losses."""
        return " + ".join(name_of(loss) if x == 1 else f"{x:g} {name_of(loss)}" for loss, x in self.own.items())

    def state(self) -> dict[str, Tensor]:
        buffers = {name for name, _ in self.modules.named_buffers() if self._is_training(name)}
        changing = {key: x for key, x in self.modules.state_dict().items() if key in self.parameters or key in buffers}
        return prefixed("loss", changing) | prefixed("adversary", self.adversary.state() if self.adversary else {})

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.modules.load_state_dict(under(state, "loss"), strict=False)
        if self.adversary:
            self.adversary.load(under(state, "adversary"))

    def _is_training(self, tensor_name: str) -> bool:
        return self.modules.get_submodule(tensor_name.rpartition(".")[0]).training


def name_of(loss: str | LossFunction) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _mean(loss: LossFunction, value: object, samples: int) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() not in (1, samples) or not value.requires_grad:
        raise ValueError(
            f"the loss {name_of(loss)} must return one number, or one for each sample, "
            "as a tensor that depends on the outputs"
        )
    return value.float().mean()
