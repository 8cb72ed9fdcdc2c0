import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT

from ..helpers import noise, small
from ..training.restoration.runs import assert_resumes_exactly, fit, interrupt_at, tiny
from .test_training import learner_of, step
from .watching import Calls

SCALE = "loss_scale/scale"


@pytest.fixture
def items():
    return [(image[:, ::2, ::2].clone(), image) for image in torch.rand(8, 3, 8, 8)]


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_upscaling_is_within_a_level_and_keeps_pixels_in_float32(name):
    model, image = small(name), noise(12, 12)
    with al.attention_backend("sdpa"), Calls() as calls:
        actual = al.upscale(model, image, precision="fp16")
    assert torch.float16 in {arguments[0].dtype for arguments in calls.of("addmm", "convolution")}
    assert {calls.of("convolution")[end][0].dtype for end in (0, -1)} == {torch.float32}
    assert abs(actual.astype(int) - al.upscale(model, image, precision="float32")).max() <= 1


def test_gradients_too_small_for_float16_survive():
    model, batch, changes = tiny(), (torch.rand(2, 3, 8, 8), torch.rand(2, 3, 16, 16)), []
    for dtype in (torch.float32, torch.float16):
        learner = learner_of(copy.deepcopy(model), optimizer=partial(torch.optim.SGD, lr=1e6), dtype=dtype)
        learner.step(*batch, {"l2": 1e-6}, 0, 1)
        changes.append(parameters_to_vector(learner.model.parameters()) - parameters_to_vector(model.parameters()))
    assert (changes[1] - changes[0]).norm() < 0.01 * changes[0].norm()


def test_an_overflow_in_one_optimiser_skips_the_step_of_all_and_a_lasting_one_is_an_error():
    learner = learner_of(
        small("mlaan-x2", depth=1), dtype=torch.float16, **{"optimizer.kind": "muon", "optimizer.clip": 1}
    )
    before, (first, *_) = parameters_to_vector(learner.model.parameters()), learner.model.parameters()
    hook = first.register_hook(lambda gradient: gradient * torch.nan)
    step(learner, {"l1": 1e-3})
    assert parameters_to_vector(learner.model.parameters()).equal(before)
    assert learner.state()[SCALE] == 2**15
    hook.remove()
    step(learner, {"l1": 1e-3})
    assert 0 < (parameters_to_vector(learner.model.parameters()) - before).norm() < 1
    first.register_hook(lambda gradient: gradient * torch.nan)
    learner.load(learner.state() | {SCALE: torch.tensor(2.0**-25)})
    with pytest.raises(ValueError, match="not finite at any loss scale"):
        step(learner)


def test_a_run_resumes_exactly_with_its_loss_scale(items, tmp_path, monkeypatch):
    overrides = {"precision": "fp16", "loss": {"l1": 40, "adversarial": 1}, "discriminator.width": 2}
    assert_resumes_exactly(lambda out: fit(tiny(), items, out, overrides), tmp_path, monkeypatch)
    state = load_file(tmp_path / "broken" / CHECKPOINT)
    assert state[SCALE] < 2**16
    assert 0 < state["optimizer/0.weight/step"] < 6


@pytest.mark.parametrize(("first", "second"), [("float32", "fp16"), ("fp16", "float32")])
def test_a_run_resumes_in_another_precision(first, second, items, tmp_path, monkeypatch, capsys):
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        fit(tiny(), items, tmp_path, {"precision": first})
    fit(tiny(), items, tmp_path, {"precision": second})
    assert f"6 steps in {second}" in capsys.readouterr().err.partition("Resuming at step 2")[2]
    assert (SCALE in load_file(tmp_path / CHECKPOINT)) == (second == "fp16")
