"""What the caller of `train` gives a run, besides its recipe. This file imports without the ``train`` extra."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ...analysis.scoring import Metrics
from .losses.functions import LossTable

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]


class Folders(NamedTuple):
    """Where a run's images are."""

    data: Path | None
    inputs: Path | None = None  # of those originals, where they are not found by themselves
    validation: Path | None = None
    validation_inputs: Path | None = None
    unpaired: Path | None = None  # inputs that have no original, for a teacher to label


class Own(NamedTuple):
    """The caller's own parts. Each replaces the recipe's, or a folder."""

    model: nn.Module | None = None
    loss: LossTable | None = None
    optimizer: OptimizerFactory | None = None
    metrics: Metrics | None = None
    dataset: Any = None
    validation_dataset: Any = None
