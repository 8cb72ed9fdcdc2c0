"""Running the train command at a tiny size."""

from safetensors.torch import load_file
from torch.testing import assert_close

from attnlayers.training.checkpoint import CHECKPOINT
from attnlayers.training.restoration.learner import Learner

from ...helpers import FIXTURES, run

TINY = FIXTURES / "checkpoint-v1" / "recipe.toml"


def command(images, out, *overrides, recipe=TINY):
    return ["train", recipe, "--data", images, "--out", out, *(f"--set={each}" for each in overrides)]


def train(*arguments, **options):
    return run(*command(*arguments, **options))


def interrupt_at(monkeypatch, stop):
    step = Learner.step

    def interrupted(self, inputs, targets, loss, index, rate):
        if index == stop:
            monkeypatch.setattr(Learner, "step", step)
            raise KeyboardInterrupt
        return step(self, inputs, targets, loss, index, rate)

    monkeypatch.setattr(Learner, "step", interrupted)


def assert_same_run(first, second, tolerance=0):
    for name in (CHECKPOINT, "model/model.safetensors"):
        assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=tolerance)
