"""Models that do not behave like ours."""

import pytest
import spandrel
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from spandrel.architectures.DRUNet import DRUNet
from spandrel.architectures.RCAN import RCAN
from spandrel.architectures.SPAN import SPAN
from torch import nn
from torch.testing import assert_close

import attnlayers as al

from .runs import assert_resumes_exactly, assert_same_run, fit, scores_of, tiny, train


class Centring(nn.Sequential):
    copies = False

    def forward(self, image):
        return super().forward((image.clone() if self.copies else image).sub_(0.5)) + 0.5


class Lora(nn.Conv2d):
    """It merges its update into its frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(3, 12, 3, padding=1)
        self.weight.requires_grad_(False)
        self.update, self.merged = nn.Parameter(torch.zeros_like(self.weight)), False

    def train(self, mode=True):
        super().train(mode)
        if self.merged == mode:
            self.weight.data += -self.update.data if mode else self.update.data
            self.merged = not mode

    def forward(self, x):
        return F.conv2d(x, self.weight if self.merged else self.weight + self.update, self.bias, padding=1)


class Folding(nn.Sequential):
    """It keeps the weights of its first call in eval mode for good."""

    folded = None

    def forward(self, image):
        if self.training:
            return super().forward(image)
        if self.folded is None:
            self.folded = [parameter.detach().clone() for parameter in self.parameters()]
        return self[1](F.conv2d(image, *self.folded, padding=1))


@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_model_that_changes_its_input_gives_the_same_result(images, tmp_path, monkeypatch, is_dataset):
    data = [(torch.rand(3, 8, 8), torch.rand(3, 16, 16)) for _ in range(3)] if is_dataset else images
    results = []
    for copies in (False, True):
        monkeypatch.setattr(Centring, "copies", copies)
        net = fit(tiny(kind=Centring), data, tmp_path / str(copies))
        results.append((scores_of(tmp_path / str(copies)), al.evaluate(net, data, ensemble=True).psnr))
    assert results[0] == results[1]
    assert_same_run(tmp_path / "False", tmp_path / "True")


def test_looking_inside_a_model_leaves_the_image():
    image = torch.rand(3, 8, 8)
    before = image.clone()
    al.block_cka(Centring(*(nn.Conv2d(3, 3, 1) for _ in range(4))), image)
    assert image.equal(before)


@pytest.mark.parametrize("use", [al.evaluate, lambda net, _: al.upscale(net, torch.rand(3, 8, 8))])
def test_scoring_and_upscaling_leave_lora_layers_unmerged(images, use):
    net = nn.Sequential(Lora(), nn.PixelShuffle(2))
    nn.init.normal_(net[0].update, std=0.01)
    weight = net[0].weight.clone()
    use(net, images)
    assert (net.training, net[0].merged, net[0].weight.equal(weight)) == (True, False, True)


def test_lora_layers_learn_and_are_merged_once(images, tmp_path):
    start = nn.Sequential(Lora(), nn.PixelShuffle(2)).eval()
    net, saved = fit(start, images, tmp_path / "run"), load_file(tmp_path / "run/model/model.safetensors")
    assert (saved["0.weight"].equal(start[0].weight), bool(saved["0.update"].any())) == (True, True)
    assert_close(net[0].weight, start[0].weight + saved["0.update"])
    assert al.evaluate(net, images).psnr == pytest.approx(scores_of(tmp_path / "run")[-1], abs=0.01)


def test_a_model_that_folds_its_weights_once_is_validated_with_the_current_ones(images, tmp_path):
    folding, plain = (fit(tiny(kind=kind), images, tmp_path / kind.__name__) for kind in (Folding, nn.Sequential))
    assert scores_of(tmp_path / "Folding") == scores_of(tmp_path / "Sequential")
    assert al.evaluate(folding, images).psnr == al.evaluate(plain, images).psnr > al.evaluate(tiny(), images).psnr


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_frozen_part_keeps_its_statistics_and_the_others_learn_theirs(images, tmp_path, is_loaded, capsys):
    model = nn.Sequential(nn.BatchNorm2d(3).eval().requires_grad_(False), nn.BatchNorm2d(3), *tiny())
    net = fit(model.eval() if is_loaded else model, images, tmp_path / "run", {"keep": "last"})
    assert [bool(norm.running_mean.any()) for norm in net[:2]] == [False, True]
    assert "Leaving 1 part of the model in eval mode" in capsys.readouterr().err


def test_a_models_own_train_method_decides_too(images, tmp_path):
    class FixedNorms(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()

    assert not fit(FixedNorms(nn.BatchNorm2d(3), *tiny()), images, tmp_path / "run")[0].running_mean.any()


@pytest.mark.parametrize("own", [{}, {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True)}])
def test_a_channels_last_model_resumes_exactly(images, tmp_path, monkeypatch, own):
    model = tiny().to(memory_format=torch.channels_last)
    assert_resumes_exactly(lambda out: fit(model, images, out, **own), tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_trains_and_is_scored(images, tmp_path):
    model = tiny()
    nn.utils.weight_norm(model[0])
    assert al.evaluate(fit(model, images, tmp_path / "run"), images).psnr > al.evaluate(model, images).psnr + 1


def test_spandrels_rcan_trains_resumes_and_loads_by_its_folder(images, tmp_path, monkeypatch):
    """It changes its input in place."""
    torch.save(RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=16).state_dict(), file := tmp_path / "start.pth")
    overrides = {"init": file, "data.patch": 8, "optimizer.lr": 1e-3}
    assert_resumes_exactly(lambda out: fit(None, images, out, overrides), tmp_path, monkeypatch)
    net, scores = al.from_pretrained(tmp_path / "whole/model"), scores_of(tmp_path / "whole")
    assert al.evaluate(net, images).psnr == pytest.approx(scores[-1], abs=0.01)
    assert scores[-1] > scores[0] + 1
    theirs, image = spandrel.ModelLoader().load_from_state_dict(net.network.state_dict()), torch.rand(1, 3, 9, 9)
    assert_close(net(image.clone()), theirs(image))
    again = train(images, tmp_path / "again", f"init={tmp_path / 'whole/model'}", "steps=1", recipe="finetune")
    assert f"step 0: {scores[-1]:.3f} dB" in again.err


def test_a_network_that_needs_spandrels_own_call_trains_through_it(images, tmp_path):
    torch.save(DRUNet(in_nc=4, out_nc=3, nc=[4, 4, 4, 4], nb=4).state_dict(), file := tmp_path / "start.pth")
    fit(None, images, tmp_path / "run", {"init": file, "steps": 2, "data.patch": 8, "data.degradation": "noise"})
    start, trained = scores_of(tmp_path / "run")
    assert trained > start


def test_spandrels_span_learns_in_every_branch(images, tmp_path):
    """It has other branches in eval mode, which spandrel's own call would switch to."""
    start = SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=2, norm=False).state_dict()
    torch.save(start, file := tmp_path / "start.pth")
    net = fit(None, images, tmp_path / "run", {"init": file, "steps": 2, "data.patch": 8, "keep": "last"})
    trained = net.network.state_dict()
    assert [
        key for key in start if key.endswith("weight") and "eval" not in key and start[key].equal(trained[key])
    ] == []
    assert al.evaluate(al.from_pretrained(tmp_path / "run/model"), images).psnr == al.evaluate(net, images).psnr


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (tiny().requires_grad_(False), "nothing to train"),
        (nn.LazyConv2d(3, 1), "call it once before training"),
        (nn.Conv2d(1, 3, 1), "validate on Datasets"),
    ],
)
def test_a_model_that_cannot_train_gets_one_line_and_leaves_no_folder(model, message, images, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(model, images, tmp_path / "run")
    assert not (tmp_path / "run").exists()
