"""The losses of a recipe's table, and a user's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....checks import check_number
from ....imaging.pixels import with_channels
from ....pretrained.sources import hub_errors

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""From a batch of outputs and one of targets, both (B, C, H, W), to the mean loss, or to each sample's."""
LossTable = dict[str | LossFunction, float]
"""The weight of each loss, which is one of ours by its name, or the caller's own."""

_CHARBONNIER_EPSILON = 1e-3


def loss_table(loss: Any) -> LossTable | None:
    """The argument ``loss`` of `train` as a table, without the losses whose weight is 0."""
    if loss is None:
        return None
    entries = list(loss.items()) if isinstance(loss, Mapping) else [(loss, 1.0)]
    for each, weight in entries:
        if isinstance(each, type):
            raise TypeError(f"the loss {each.__name__} is a class; pass {each.__name__}()")
        if not isinstance(each, str) and not callable(each):
            raise TypeError(f"a loss is a name, a function or a module, not a {type(each).__name__}")
        check_number("a loss's weight", weight)
    if not any(weight for _, weight in entries):
        raise ValueError("the loss needs a weight above 0")
    return {each: float(weight) for each, weight in entries if weight}


def root_mean_square(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean of each patch's RMS error. Its gradients are as large as L1's, so a run can switch between them."""
    return ((outputs - targets).square().mean((1, 2, 3)) + 1e-8).sqrt().mean()


def charbonnier(outputs: Tensor, targets: Tensor) -> Tensor:
    return ((outputs - targets).square() + _CHARBONNIER_EPSILON**2).sqrt().mean()


def fourier(outputs: Tensor, targets: Tensor) -> Tensor:
    """The L1 distance of the spectra. The transform is orthonormal, so the patch size does not change its weight."""
    return torch.view_as_real(torch.fft.rfft2(outputs - targets, norm="ortho")).abs().mean()


def amplitude(outputs: Tensor, targets: Tensor) -> Tensor:
    """The RMS error of the spectra without their phases. Blur raises it, and so does a regular grid."""
    return root_mean_square(*(torch.fft.rfft2(x, norm="ortho").abs() for x in (outputs, targets)))


def chroma(outputs: Tensor, targets: Tensor) -> Tensor:
    """The RMS error of the colours without their luma. Beside a large error in luma, a tint costs the others little."""
    return root_mean_square(outputs - with_channels(outputs, 1), targets - with_channels(targets, 1))


PIXEL_LOSSES: Mapping[str, LossFunction] = {
    "l1": F.l1_loss,
    "l2": root_mean_square,
    "charbonnier": charbonnier,
    "fourier": fourier,
    "amplitude": amplitude,
    "chroma": chroma,
}


class Perceptual(nn.Module):
    """The L1 distance between the features of a pretrained timm model, averaged over its stages.

    Each stage is divided by the mean magnitude of the target's features, so that one weight suits any model.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        with hub_errors(f"cannot load the timm model {name!r}"), torch.random.fork_rng([]):
            features = timm.create_model(name, pretrained=True, features_only=True)
        self.features = features.eval().requires_grad_(False)
        statistics = timm.data.resolve_model_data_config(features)
        self.register_buffer("mean", torch.tensor(statistics["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(statistics["std"])[:, None, None])

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        actual, wanted = (self.features((with_channels(x, 3) - self.mean) / self.deviation) for x in (outputs, targets))
        distances = [
            (x - y).abs().flatten(1).mean(1) / y.abs().flatten(1).mean(1).clamp_min(1e-6)
            for x, y in zip(actual, wanted, strict=True)
        ]
        return torch.stack(distances).float().mean()
