"""Training and scoring on a user's Dataset."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset

import attnlayers as al
from attnlayers.devices import CPU
from attnlayers.training.recipe import load_recipe
from attnlayers.training.restoration.sources.dataset import DatasetBatches

from ...helpers import read
from .runs import assert_resumes_exactly, fit, tiny


class Drawn(Dataset):
    """The target is the index. The input comes from each of the three global generators."""

    def __init__(self, length=12):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(3, 4, 4) + random.random() + np.random.rand(), torch.full((3, 8, 8), float(index))


class Stream(IterableDataset):
    def __iter__(self):
        return (Drawn()[index] for index in range(5))


def batches(dataset, start=0, share=(0, 1), **overrides):
    recipe = load_recipe("finetune", overrides)
    return list(DatasetBatches(dataset, [], recipe, CPU, *share).load(recipe, start, 6))


def test_items_are_used_as_they_are_and_those_held_out_only_validate(tmp_path):
    items, seen = [(9 * torch.randn(3, 5, 7), 9 * torch.randn(3, 10, 14)) for _ in range(20)], {True: [], False: []}
    model, targets = tiny(), []
    model.register_forward_pre_hook(lambda net, inputs: seen[net.training].extend(inputs[0].clone()))
    fit(model, items, tmp_path / "run", {"steps": 9}, loss=lambda x, y: (targets.extend(y), F.l1_loss(x, y))[1])
    index_of = {image.numpy().tobytes(): index for index, (image, _) in enumerate(items)}
    trained, validated = ([index_of[x.numpy().tobytes()] for x in seen[mode]] for mode in (True, False))
    assert_close(targets, [items[index][1] for index in trained], rtol=0, atol=0)
    assert set(validated) == {0, 10}
    assert sorted(trained[:18]) == sorted(trained[18:]) == sorted(set(range(20)) - {0, 10})
    assert trained[:18] != trained[18:]


@pytest.mark.parametrize("dataset", [Drawn(), Stream()], ids=["indexed", "stream"])
def test_a_batch_depends_on_the_seed_and_the_step_alone(dataset):
    finish = {"finish.fraction": 0.5, "finish.batch": 2}
    whole = batches(dataset, **finish)
    assert [len(inputs) for inputs, _ in whole] == [4, 4, 4, 2, 2, 2]
    assert len(torch.cat([inputs for inputs, _ in whole]).unique(dim=0)) == 18
    for start in (2, 4):
        assert_close(batches(dataset, start, **finish), whole[start:], rtol=0, atol=0)
    halves = zip(*(batches(dataset, share=(rank, 2), **finish) for rank in (0, 1)), strict=True)
    assert_close([torch.cat([a[0], b[0]]) for a, b in halves], [inputs for inputs, _ in whole], rtol=0, atol=0)
    assert not batches(dataset, seed=1)[0][0].equal(whole[0][0])


def test_workers_give_the_same_batches_and_the_same_line():
    assert_close(batches(Drawn(), workers=1), batches(Drawn()), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"^item 0 of the Dataset is a Tensor, and not a pair \(input, target\)$"):
        batches([torch.zeros(3, 4, 4)], workers=1)


@pytest.mark.parametrize("dataset", [Drawn(), Stream()], ids=["indexed", "stream"])
def test_a_run_resumes_exactly_and_leaves_the_callers_generators(dataset, tmp_path, monkeypatch):
    model = tiny()
    before = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert_resumes_exactly(lambda out: fit(model, dataset, out, val=Drawn(2)), tmp_path, monkeypatch)
    al.evaluate(model, dataset)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


def test_the_two_sides_may_differ_in_channels_and_size(tmp_path, drawn):
    items = [(np.random.default_rng(seed).random((5, 12, 12)), torch.rand(2, 6, 6).half()) for seed in range(3)]
    model, overrides = nn.Conv2d(5, 2, 2, 2), {"discriminator.width": 2, "optimizer.lr": 0.03}
    net = fit(model, items, tmp_path / "run", overrides, loss={"l1": 1, "adversarial": 0.01})
    assert al.evaluate(net, items).psnr > al.evaluate(model, items).psnr
    assert read(tmp_path / "run/before-after.png").std() > 5


def test_a_recipes_own_model_trains_and_a_folder_and_a_dataset_validate_each_other(images, tmp_path, capsys):
    overrides = {"steps": 2, "settings.dim": 8, "settings.depth": 1, "data.batch": 2}
    logged = []
    for name, data, val in (("a", Drawn(), images), ("b", images, Drawn(2))):
        arguments = {"val": val, "on_log": lambda step, values: logged.append(values)}
        net = al.train(
            "mlaan/x2",
            data,
            tmp_path / name,
            overrides=overrides | {"keep": "last"} | ({"data.patch": 8} if name == "b" else {}),
            **arguments,
        )
        assert logged[-1]["validation/psnr"] == pytest.approx(al.evaluate(net, val).psnr, abs=0.01)
    assert "Checking 3 images to train on\n" in capsys.readouterr().err


def test_a_dataset_is_scored_as_it_is():
    inputs = 3 * torch.randn(2, 3, 12, 12)
    items = [(inputs[0], inputs[0] + 0.001), (inputs[1], inputs[1] + torch.tensor([0.3, 0, 0])[:, None, None])]
    scores = al.evaluate(nn.Identity(), items, metrics={"mae": F.l1_loss})
    assert [scores.images[index].psnr for index in "01"] == pytest.approx([60, -10 * np.log10(0.03)], abs=0.01)
    assert scores.metrics["mae"] == pytest.approx(0.0505, abs=1e-5)
    assert al.evaluate("bicubic", items).psnr == scores.psnr
    with pytest.raises(ValueError, match="noise has no effect on a Dataset"):
        al.evaluate(nn.Identity(), items, noise=25)


GOOD = (torch.zeros(3, 4, 4), torch.zeros(3, 8, 8))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((GOOD[0].byte(), GOOD[1]), "the input of item 7 of the Dataset holds torch.uint8"),
        (GOOD[0], "item 7 of the Dataset is a Tensor, and not a pair"),
        (GOOD[:1], "item 7 of the Dataset is a tuple of length 1"),
        ({"lq": GOOD[0], "gt": GOOD[1]}, "item 7 of the Dataset is a dict"),
        ((GOOD[0], None), "the target of item 7 of the Dataset is None"),
        ((GOOD[0], GOOD[1] / 0), "the target of item 7 of the Dataset holds NaN"),
        ((GOOD[0][0], GOOD[1]), r"the input of item 7 of the Dataset has the shape \(4, 4\)"),
        ((GOOD[1], GOOD[1]), r"item 7 of the Dataset.*\(.*3, 8, 8\)"),
    ],
)
def test_a_wrong_item_gets_one_line_that_names_it(item, message, tmp_path):
    items = [GOOD] * 7 + [item]
    for call in (lambda: fit(tiny(), items, tmp_path / "run", val=[GOOD]), lambda: al.evaluate(tiny(), items)):
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ([(torch.zeros(4, 4, 3), GOOD[1])], {}, r"fails on item 0 of the Dataset, whose \(C, H, W\) is \(4, 4, 3\)"),
        ([], {}, "Dataset for data is empty"),
        (DataLoader([GOOD]), {}, r"pass its \.dataset"),
        (iter([GOOD]), {}, "not a list_iterator"),
        (Stream(), {}, "needs val"),
        (Stream(), {"val": [GOOD], "overrides": {"workers": 2}}, "without workers"),
        ([GOOD], {"overrides": {"data.patch": 8}}, "data.patch has no effect"),
        ([GOOD], {"overrides": {"noise.level": [1, 2]}}, "noise.level has no effect"),
        ([GOOD], {"overrides": {"teacher": "mlaan-x2"}}, "a teacher labels folders"),
        ([GOOD], {"inputs": "small"}, "no effect on a Dataset"),
        ([(GOOD[0], GOOD[1][:1])], {}, r"item 0 .* shape \(1, 3, 8, 8\), and the target has \(1, 1, 8, 8\)"),
        ([(GOOD[0], GOOD[1][:1])], {"val": [GOOD]}, r"batch .* shape \(4, 3, 8, 8\), and the target has \(4, 1,"),
    ],
)
def test_other_mistakes_are_named(data, arguments, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(tiny(), data, tmp_path / "run", **arguments)
