"""A model's score on the validation images of a run."""

import math
from collections.abc import Callable, Iterable
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from ...analysis.scoring import Metrics, Reference, Tally, output_for
from ...devices import CPU, float32_precision
from ...imaging.bicubic import resize
from ..checkpoint import PERFECT_PSNR


class Sample(NamedTuple):
    input: Tensor  # (C, H, W)
    reference: Reference
    channels: int  # those that the output must have. Grey and RGB files are scored against either

    def output_of(self, network: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """The network gets a copy of the input, because some change theirs in place."""
        shape = (self.channels, *self.reference.image.shape[1:])
        return output_for(network, self.input.to(device, copy=True), shape, self.reference.name)

    def bicubic(self) -> Tensor | None:
        """The input at the target's size, or None if the model must also change the channels."""
        height, width = self.reference.image.shape[1:]
        return resize(self.input, (height, width)) if len(self.input) == self.channels else None


class Validation(NamedTuple):
    samples: Callable[[], Iterable[Sample]]
    fingerprint: str = ""  # of the inputs and the protocol, where these have differed between releases

    @torch.no_grad()
    def score(
        self, network: Callable[[Tensor], Tensor], device: torch.device = CPU, metrics: Metrics | None = None
    ) -> tuple[float, dict[str, float]]:
        """The mean PSNR, which is NaN if an output is not finite, and the means of the ``metrics``."""
        scores, tally = [], Tally(metrics, device)
        with float32_precision(tf32=False):
            for sample in self.samples():
                output = sample.output_of(network, device)
                if not output.isfinite().all():
                    return math.nan, {}
                scores.append(min(sample.reference.psnr(output), PERFECT_PSNR))
                tally.add(output, sample.reference)
        return mean(scores), tally.means()

    def bicubic_score(self) -> float | None:
        scores = []
        for sample in self.samples():
            if (output := sample.bicubic()) is None:
                return None
            scores.append(min(sample.reference.psnr(output), PERFECT_PSNR))
        return mean(scores)
