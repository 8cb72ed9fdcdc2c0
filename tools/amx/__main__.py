"""``python -m tools.amx train ...`` is ``attnlayers train ...``, with MLAAN's blocks computed by the AMX kernel."""

from functools import partial
from unittest.mock import patch

from accelerate import Accelerator

from attnlayers.cli import main
from attnlayers.models.mlaan import MLAAN
from attnlayers.models.network import Network
from attnlayers.training.schemas import SuperresRecipe
from attnlayers.training.superres import learner, run

from .fused import SETTINGS, SIDES, library, run_blocks


class Learner(learner.SuperresLearner):
    """Its moving average, which validates and is saved, keeps the library's blocks."""

    def __init__(self, model: Network, recipe: SuperresRecipe, accelerator: Accelerator) -> None:
        if not isinstance(model, MLAAN) or any(model.settings[key] != value for key, value in SETTINGS.items()):
            raise ValueError(f"the AMX kernel trains only an MLAAN with {SETTINGS}")
        sides = {phase.data.patch for _, phase in recipe.phases()}
        if recipe.precision != "bf16" or accelerator.device.type != "cpu" or not sides <= SIDES:
            raise ValueError("the AMX kernel trains only in bf16, on the CPU, with patches of 32 or 64 pixels")
        for side in sides:
            library(side)
        super().__init__(model, recipe, accelerator)
        model.blocks.forward = partial(run_blocks, model.blocks)  # type: ignore[method-assign]


if __name__ == "__main__":
    with patch.object(run, "SuperresLearner", Learner):
        main()
