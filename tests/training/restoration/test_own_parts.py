"""A caller's own losses, optimiser, metrics and logger."""

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT, load_checkpoint

from .runs import assert_resumes_exactly, assert_same_run, fit, tiny


class Laplace(nn.Module):
    """It has a parameter to learn, and a pretrained part in eval mode, as LPIPS has."""

    def __init__(self):
        super().__init__()
        self.log_scale, self.features = nn.Parameter(torch.zeros(())), nn.PReLU().eval()

    def forward(self, output, target):
        return (
            self.features(output - target).abs().mean((1, 2, 3), keepdim=True) / self.log_scale.exp() + self.log_scale
        )


class Counting(torch.optim.Optimizer):
    """Its state has numbers and lists, in its groups too, and its steps depend on all of them."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["recent"], state["decay"] = (
                    [*state.get("recent", []), parameter.grad][-2:],
                    state.get("decay", 1) * 0.9,
                )
                parameter -= group["lr"] * state["decay"] / group["calls"] * sum(state["recent"])


@pytest.mark.parametrize("own", [{}, {"optimizer": Counting}])
def test_a_losss_parameter_is_optimised_and_checkpointed(images, tmp_path, monkeypatch, own):
    losses = []

    def run(out):
        losses.append(Laplace())
        fit(tiny(), images, out, loss=losses[-1], **own)

    assert_resumes_exactly(run, tmp_path, monkeypatch)
    assert losses[0].log_scale.item() == losses[2].log_scale.item() < 0
    assert losses[0].features.weight.item() == 0.25


def test_names_functions_and_modules_mix_and_none_sees_anothers_changes(images, tmp_path):
    def careless(outputs, targets):
        return outputs.sub_(targets).square().mean() + 0 * targets.zero_().sum()

    def summed(outputs, targets):
        return 2.25 * F.l1_loss(outputs, targets) + 0.5 * F.mse_loss(outputs, targets)

    fit(tiny(), images, tmp_path / "table", loss={careless: 0.5, "l1": 2, nn.L1Loss(): 0.25, F.huber_loss: 0})
    fit(tiny(), images, tmp_path / "sum", loss=summed)
    assert_same_run(tmp_path / "table", tmp_path / "sum", 1e-5)
    with pytest.raises(ValueError, match="another loss"):
        fit(tiny(), images, tmp_path / "table", loss={careless: 0.6, "l1": 2, nn.L1Loss(): 0.25})


@pytest.mark.parametrize(
    ("loss", "overrides", "kept"),
    [
        ("l1", {}, "Nothing improved"),
        ({"l1": 1, "fourier": 1}, {}, "Nothing improved"),
        ({"l1": 1, F.mse_loss: 1}, {}, "weights of step 2"),
        ({"l1": 1, "adversarial": 0.1}, {"discriminator.width": 2}, "weights of step 2"),
        (F.mse_loss, {"keep": "best"}, "Nothing improved"),
    ],
)
def test_the_best_weights_are_kept_for_our_pixel_losses_alone(images, tmp_path, capsys, loss, overrides, kept):
    model = al.create_model("mlaan-x2", dim=8, depth=1)
    fit(model, images, tmp_path / "run", {"optimizer.lr": 1, "steps": 2, "data.patch": 8} | overrides, loss=loss)
    assert kept in capsys.readouterr().err


def test_the_schedule_scales_each_group_of_an_optimiser(images, tmp_path):
    rates = []

    def make(parameters):
        weight, bias = parameters
        optimizer = torch.optim.SGD([{"params": [weight]}, {"params": [bias], "lr": 0.4}], lr=0.1)
        optimizer.register_step_pre_hook(lambda each, *_: rates.append([group["lr"] for group in each.param_groups]))
        return optimizer

    schedule = {"schedule.warmup": 0, "schedule.decay": 0, "schedule.milestones": [0.5]}
    fit(tiny(), images, tmp_path / "run", schedule, optimizer=make)
    assert rates == [[0.1, 0.4]] * 3 + [[0.05, 0.2]] * 3
    with pytest.raises(ValueError, match=r"another optimiser, SGD.*0\.4"):
        fit(tiny(), images, tmp_path / "run", schedule, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))


def test_a_parameter_that_the_optimiser_leaves_out_is_as_if_frozen(images, tmp_path):
    frozen, overrides = tiny(), {"optimizer.clip": 0.01}
    frozen[0].bias.requires_grad_(False)
    for name, model in (("frozen", frozen), ("left out", tiny())):
        fit(model, images, tmp_path / name, overrides, optimizer=lambda parameters: torch.optim.SGD(parameters[:1], 1))
    assert_same_run(tmp_path / "frozen", tmp_path / "left out")


def test_timing_a_run_leaves_no_trace_in_its_own_parts(images, tmp_path, monkeypatch):
    monkeypatch.setattr("attnlayers.training.restoration.run._seconds", lambda work, *rest: (work(*rest), 1)[1])
    for out, length in (("timed", {"minutes": 0.1}), ("counted", {"steps": 5})):
        al.train("finetune", images, tmp_path / out, model=tiny(), overrides=length, loss=Laplace(), optimizer=Counting)
    assert_same_run(tmp_path / "timed", tmp_path / "counted")


def test_the_logger_gets_what_tensorboard_gets_and_metrics_are_among_it(images, tmp_path):
    def careless(output, target):
        return (output.zero_() + target.zero_()).sum()

    logged, metrics = {}, {"careless": careless, "mae": F.l1_loss}

    def on_log(step, values):
        logged.update({(name, step): value for name, value in values.items()})

    net = fit(tiny(), images, tmp_path / "run", {"keep": "last"}, metrics=metrics, on_log=on_log)
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    written = {(tag, event.step): event.value for tag in board.Tags()["scalars"] for event in board.Scalars(tag)}
    assert logged == pytest.approx(written)
    assert [step for name, step in logged if name == "validation/mae"] == [0, 2, 4, 6]
    scores = al.evaluate(net, images, metrics=metrics)
    assert scores.metrics == {"careless": 0, "mae": pytest.approx(logged["validation/mae", 6], abs=1e-4)}
    assert_close(load_checkpoint(tmp_path / "run" / CHECKPOINT)[0].scores[-1].psnr, scores.psnr, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "l3"}, "unknown loss 'l3'"),
        ({"loss": {"l1": -1}}, "weight must be a number"),
        ({"loss": nn.L1Loss}, "is a class"),
        ({"loss": {}}, "weight above 0"),
        ({"loss": ["l1"]}, "not a list"),
        ({"optimizer": torch.optim.SGD(tiny().parameters())}, "takes a function"),
        ({"optimizer": lambda parameters: torch.optim.SGD(tiny().parameters())}, "parameters that it is given"),
        ({"optimizer": lambda parameters: None}, "must return a torch.optim.Optimizer"),
        ({"optimizer": Counting, "overrides": {"optimizer.lr": 1}}, "optimizer.lr has no effect"),
        ({"metrics": [F.l1_loss]}, "takes a dictionary"),
        ({"metrics": {"psnr": al.psnr}}, "another name"),
        ({"metrics": {"map": torch.sub}}, "'map' must return one number"),
        ({"on_log": "wandb"}, "takes a function"),
    ],
)
def test_mistakes_are_named(images, tmp_path, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(tiny(), images, tmp_path / "run", **arguments)
