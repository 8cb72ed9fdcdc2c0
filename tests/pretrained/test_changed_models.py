"""What is saved is what loads: a model that its settings would not build again is refused."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.official import export_official

from ..helpers import SMALL, noise, randomise, small, write


@al.register_model("stateful")
class Stateful(nn.Module):
    def __init__(self, width: int = 4):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width), nn.Dropout(), nn.Conv2d(width, 3, 1))
        self.register_buffer("offset", torch.ones(1), persistent=False)
        self.activation, self.halve = F.relu, lambda x: x / 2
        self.tile_from, self.steps, self.last_shape = 512, 0, None

    def forward(self, x):
        self.steps += self.training
        self.last_shape = x.shape
        return self.halve(self.activation(self.body(x.sub_(0.5)) + self.offset)) * getattr(self, "gain", 1)


def setting(path, value):
    parent, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(parent), name, value)


def build(name):
    return Stateful() if name == "stateful" else small(name)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "mlaan-x2",
            setting("blocks.1.attention", al.MLAW(16, kernel="additive", window_size=2)),
            "1.attention.window",
        ),
        ("mlaan-x2", setting("blocks.0.attention", al.EAA(16, num_heads=4)), "blocks.0.attention is of class EAA"),
        ("mlaan-x2", setting("blocks.0.attention", None), "blocks.0.attention is absent"),
        ("mlaan-x2", setting("blocks.0.fem", al.FEM(16, mlp_ratio=3)), "tensor blocks.0.fem.expand"),
        ("mlaan-x2", setting("blocks.0.norm1.eps", 1e-6), "blocks.0.norm1.eps"),
        ("mlaan-x2", setting("head.padding_mode", "reflect"), "head.padding_mode"),
        ("mlaan-x2", lambda m: m.tail.register_forward_hook(lambda _, x, y: y + 1), "hook .* on tail"),
        ("hat-x2", lambda m: setattr(m.repeated_blocks()[0], "cab_weight", 0.5), "cab_weight"),
        (
            "hat-x2",
            lambda m: setting("feed_forward.mlp.act", nn.ReLU())(m.repeated_blocks()[0]),
            "act is of class ReLU",
        ),
        ("stateful", setting("activation", F.gelu), "activation"),
        ("stateful", setting("offset", torch.zeros(1)), "offset"),
        ("stateful", setting("tile_from", 256), "tile_from"),
        ("stateful", setting("gain", 2), "changes its result"),
        ("stateful", setting("halve", lambda x: x), "halve"),
    ],
)
def test_a_changed_model_is_refused_with_the_part_and_the_way_out(name, change, message, tmp_path):
    change(model := build(name))
    for save in (al.save_pretrained, lambda model, folder: export_official(model, folder / "net.pth")):
        with pytest.raises(ValueError, match=f"{message}.*register_model"):
            save(model, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [*(f"{family}-x2" for family in SMALL if family != "lagan"), "stateful"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train()(torch.rand(2, 3, 8, 8)),
        lambda model: getattr(model, "set_grad_checkpointing", model.eval)(),
        lambda model: next(model.children()).register_forward_hook(lambda *arguments: None),
        lambda model: setattr(model, "epoch", 3),
        lambda model: model.to(memory_format=torch.channels_last).requires_grad_(False),
        nn.Module.double,
        al.fuse,
    ],
)
def test_a_change_that_leaves_the_results_is_saved(name, change, tmp_path):
    model, image = randomise(build(name), 0.1), torch.rand(1, 3, 9, 7)
    change(model)
    modes = [part.training for part in model.modules()]
    al.save_pretrained(model, tmp_path)
    assert [part.training for part in model.modules()] == modes
    assert_close(al.from_pretrained(tmp_path)(image.clone()), model.float().eval()(image))


def test_a_changed_model_trains_and_its_run_keeps_the_weights_alone(tmp_path, capsys):
    model = small("mlaan-x2")
    model.blocks[0].attention = al.MLAW(16, kernel="additive", window_size=2)
    write(tmp_path / "images/a.png", noise(40, 40))
    overrides = {"steps": 2, "data.patch": 8, "keep": "last"}
    trained = al.train("finetune", tmp_path / "images", tmp_path / "run", model=model, overrides=overrides)
    assert "blocks.0.attention.window_size" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run/model").iterdir()] == ["model.safetensors"]
    assert_close(load_file(tmp_path / "run/model/model.safetensors"), dict(trained.state_dict()))
