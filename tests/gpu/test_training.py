"""The trainer's paths for other people's data, on a GPU. ``ATTNLAYERS_TEST_GPU=cpu`` rehearses them on the CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.devices import CPU
from attnlayers.training.recipe import load_recipe
from attnlayers.training.restoration.arguments import Folders
from attnlayers.training.restoration.sources.dataset import DatasetBatches
from attnlayers.training.restoration.sources.folder import batches
from attnlayers.training.restoration.sources.folder.images import Images
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.restoration.sources.folder.store import Store
from attnlayers.training.schemas import Data

from ..devices.test_training import learner_of
from ..helpers import noise, small
from ..training.restoration.runs import fit, interrupt_at, scores_of
from ..training.restoration.test_own_parts import Laplace
from .test_cuda import DEVICE, IS_REHEARSAL, pytestmark, waiting_is_an_error  # noqa: F401


def fused_adam(parameters):
    return torch.optim.AdamW(parameters, 0.01, fused=True)


def test_a_step_from_a_dataset_with_own_parts_never_waits_for_the_device():
    device, recipe, table = torch.device(DEVICE), load_recipe("finetune"), {"l1": 1, Laplace(): 0.5}
    learner = learner_of(small("mlaan-x2"), device, table, fused_adam, compile=False)
    items = [(torch.rand(3, 8, 8), torch.rand(3, 16, 16)) for _ in range(5)]
    loader = DatasetBatches(items, [], recipe, device).load(recipe, 0, 2)
    learner.step(*next(loader), table, 0, 1)
    with waiting_is_an_error():
        loss = learner.step(*next(loader), table, 1, 1)
    assert loss.isfinite()


@pytest.mark.parametrize("resident_share", [0, batches.RESIDENT_SHARE])
def test_batches_of_floats_and_mixed_depths_are_the_cpus_and_need_no_waiting(tmp_path, monkeypatch, resident_share):
    monkeypatch.setattr(batches, "RESIDENT_SHARE", resident_share)
    np.save(tmp_path / "float.npy", noise(30, 30, 6) * 20.0 - 100)
    np.save(tmp_path / "integer.npy", noise(30, 30, 6, np.uint16) // 16)
    images = Images(Folders(tmp_path), [2], Store(tmp_path / ".cache", 6, 4095))
    images.check(8, skip_small=False)
    ours, cpus = (batches.Batches(Sampler(images, 0), 6, device) for device in (torch.device(DEVICE), CPU))
    ours.one(settings := Data(patch=8, batch=16, draws=2, align=2), 0)
    with waiting_is_an_error():
        actual = ours.one(settings, 1)
    assert_close([each.cpu() for each in actual], list(cpus.one(settings, 1)), rtol=0, atol=1.01 / 4095)


@pytest.mark.parametrize("setting", [False] if IS_REHEARSAL else ["auto", "cuda-graphs"])
def test_a_channels_last_demosaicker_trains_with_the_fast_defaults_and_resumes(tmp_path, monkeypatch, capsys, setting):
    items = [(image[:1].clone(), image) for image in torch.rand(12, 3, 16, 16)]
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), al.ResidualBlock(8), nn.Conv2d(8, 3, 1))
    model.to(memory_format=torch.channels_last)

    def train(name):
        own = {"loss": {"l1": 1, Laplace(): 0.1}, "optimizer": fused_adam, "metrics": {"mae": F.l1_loss}}
        return fit(model, items, tmp_path / name, {"compile": setting, "workers": 1}, device=DEVICE, **own)

    net = train("whole")
    assert ("compiled" in capsys.readouterr().err) == (not IS_REHEARSAL)
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    train("broken")
    scores = scores_of(tmp_path / "whole")
    assert scores_of(tmp_path / "broken") == pytest.approx(scores, abs=0.05)
    assert scores[-1] > scores[0] + 1
    on_cpu = al.evaluate(net, items, metrics={"mae": F.l1_loss})
    on_device = al.evaluate(net.to(DEVICE), items, metrics={"mae": F.l1_loss})
    assert (on_device.psnr, on_device.metrics["mae"]) == pytest.approx((on_cpu.psnr, on_cpu.metrics["mae"]), abs=1e-3)


def test_arrays_are_upscaled_and_denoising_is_scored_as_on_the_cpu(tmp_path):
    np.save(tmp_path / "a.npy", bands := noise(40, 70, 6).astype(np.int16) * 9 - 300)
    model, results = small("mlaan-x2", in_chans=6), []
    for device in ("cpu", DEVICE):
        enlarged = al.upscale(model.to(device), bands, tile=32, range=2000).astype(int)
        results.append((enlarged, al.evaluate(model, tmp_path, noise=25, range=2000).psnr))
    assert np.abs(results[0][0] - results[1][0]).max() <= 1
    assert results[0][1] == pytest.approx(results[1][1], abs=1e-3)
