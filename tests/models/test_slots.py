"""A network with replaced parts trains, saves, loads, fuses, is tiled and exports."""

import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.fused.fuse import fused_view
from attnlayers.layers import slots
from attnlayers.pretrained.card import model_card
from attnlayers.pretrained.official import export_official

from ..helpers import FIXTURES, gradients, noise, operators_of, randomise, run, small, write
from ..native.libraries import needs_kernels
from .parts import NAMES, PARTS, SLOTS_OF, START, Bend, Mixer

every_slot = pytest.mark.parametrize(("name", "slot"), [(name, slot) for name in SLOTS_OF for slot in SLOTS_OF[name]])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def result(model):
    generator = torch.Generator().manual_seed(0)
    is_gan = isinstance(model, al.LAGAN)
    return model(model.noise(generator=generator) if is_gan else torch.rand(2, 3, 9, 6, generator=generator))


@every_slot
def test_a_replacement_keeps_its_start_and_learns(name, slot):
    model = small(name, **{slot: NAMES[slot]}, **({"init": "paper"} if "carn" in name else {}))
    parts = [part for part in model.modules() if isinstance(part, PARTS[slot])]
    assert parts
    assert all((p == START).all() for part in parts for p in part.parameters())
    result(model).square().sum().backward()
    unused = ("upsamplers.x3", "upsamplers.x4")
    assert [key for key, p in model.named_parameters() if p.grad is None and not key.startswith(unused)] == []


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "swinir-x2", "atd-light-x2"])
def test_no_layer_norm_is_left(name):
    assert not [part for part in small(name, norm_layer="batchnorm").modules() if isinstance(part, nn.LayerNorm)]


def test_lagan_adds_the_residual_once_and_its_discriminator_has_the_parts_too():
    model, x = small("lagan", attn_layer=Mixer, act_layer=Bend), torch.randn(1, 8, 5, 7)
    assert_close(model.stages[0][2](x), x + Mixer(8)(x))
    assert {Mixer, Bend} <= {type(part) for part in model.discriminator().modules()}
    assert type(small("lagan", attn_layer="self").stages[0][2]) is al.SelfAttention
    for settings in ({"attn_layer": Mixer, "attention": "none"}, {"norm_layer": Mixer, "instance_norm": False}):
        with pytest.raises(ValueError, match="leave out one"):
            small("lagan", **settings)


@every_slot
def test_a_registered_class_is_saved_by_its_name_and_fused_results_are_the_same(name, slot, tmp_path):
    model = randomise(small(name, **{slot: PARTS[slot]}), 0.1)
    al.save_pretrained(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["settings"][slot] == NAMES[slot]
    with torch.no_grad():
        assert result(al.from_pretrained(tmp_path)).equal(result(model))
        assert_close(result(fused_view(model)), result(model), **CLOSE)


@needs_kernels
@pytest.mark.parametrize(
    ("name", "settings", "kernel"),
    [
        ("mlaan-x2", {"attn_layer": Mixer}, "mlaab"),
        ("hat-x2", {"attn_layer": Mixer}, "hat_block"),
        ("swinir-x2", {"attn_layer": partial(al.WindowAttention, window_size=3)}, "hat_block"),
    ],
)
def test_stock_parts_keep_their_kernels(name, settings, kernel):
    model = randomise(small(name, **settings), 0.1)
    fused, leaves = fused_view(model), list(model.parameters())
    assert_close(gradients(result(fused), leaves), gradients(result(model), leaves), rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        assert f"attnlayers.{kernel}" in operators_of(result, fused)
        assert_close(result(fused), result(model), **CLOSE)


@needs_kernels
@pytest.mark.parametrize(("attn_layer", "kernel"), [(Mixer, "convolution"), (None, "hat_block")])
@torch.no_grad()
def test_a_wide_cab_has_a_kernel_with_any_attention(attn_layer, kernel):
    block, x = al.HAB(32, compress_ratio=1, cab_weight=1, attn_layer=attn_layer), torch.randn(1, 32, 5, 7)
    assert f"attnlayers.{kernel}" in operators_of(fused_view(block), x)
    assert_close(fused_view(block)(x), block(x), **CLOSE)


@pytest.mark.parametrize("fuse", [al.fuse, lambda model: model])
def test_tiles_start_at_the_windows_of_a_replacement(fuse):
    model = small("swinir-x2", depths=[1], upsampler="direct", attn_layer=partial(al.WindowAttention, window_size=5))
    model, image = fuse(randomise(model, 0.3)), torch.rand(1, 3, 120, 20)
    with torch.no_grad():
        assert_close(al.upscale(model, image, tile=80), model(image).clamp(0, 1), **CLOSE)


def test_the_memory_of_a_replacement_is_measured():
    def wide(dim):
        return nn.Sequential(nn.Conv2d(dim, 2000, 1), nn.Conv2d(2000, dim, 1))

    stock, replaced = (small("mlaan-x2", depth=1, mlp_layer=layer).tiling() for layer in (None, wide))
    assert stock.floats_per_pixel < 2000 < replaced.floats_per_pixel


def test_onnx(tmp_path):
    model = randomise(small("swinir-x2", upsampler="direct", attn_layer=lambda dim, shift: Mixer(dim, 3, shift)), 0.2)
    al.export_onnx(model, tmp_path / "net.onnx")
    image = torch.rand(1, 3, 21, 6)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"image": image.numpy()})
    assert_close(torch.from_numpy(actual), model(image), **CLOSE)


@pytest.mark.parametrize("settings", [{"act_layer": "prelu"}, {"act_layer": "silu"}, {"attn_layer": "test-mixer"}])
@pytest.mark.parametrize("name", ["hat-x2", "swinir-x2", "atd-light-x2"])
def test_the_official_layout_refuses_what_other_programs_would_mistake(name, settings, tmp_path):
    with pytest.raises(ValueError, match=f"cannot carry {next(iter(settings))}"):
        export_official(small(name, **settings), tmp_path / "net.pth")


@pytest.mark.parametrize(("name", "layer"), [("carn-x2", "silu"), ("carn-m-x2", "test-bend"), ("mlaan-x2", "prelu")])
def test_a_file_that_only_we_read_carries_the_slots(name, layer, tmp_path):
    spandrel = pytest.importorskip("spandrel")
    al.register_with_spandrel()
    model = randomise(small(name, act_layer=layer), 0.1)
    export_official(model, path := tmp_path / "net.pth")
    for loaded in (al.from_pretrained(path), spandrel.ModelLoader().load_from_file(path).model):
        assert_close(result(loaded), result(model))


def test_a_layer_without_a_name_trains_and_can_be_saved_once_it_has_one(tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "_registered", dict(slots._registered))
    layer, overrides = partial(Mixer, window_size=2), {"steps": 1, "data.patch": 8, "data.batch": 1}
    write(tmp_path / "images/a.png", noise(40, 40))
    model = small("mlaan-x2", attn_layer=layer)
    model = al.train("finetune", tmp_path / "images", tmp_path / "run", model=model, overrides=overrides, quiet=True)
    with pytest.raises(ValueError, match=r"cannot save attn_layer=.*al\.register_layer"):
        al.save_pretrained(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    al.register_layer("test-late")(layer)
    al.save_pretrained(copy.deepcopy(model), tmp_path / "saved")
    assert result(al.from_pretrained(tmp_path / "saved")).equal(result(model))
    assert "needs the code that registers `test-late`" in model_card(model, "me/net")


def test_an_ablation_is_one_override_and_its_model_needs_the_plugin(tmp_path):
    write(tmp_path / "images/a.png", noise(40, 40))
    keys = ["steps=1", "data.patch=8", "data.batch=1", "settings.depths=[1]", "settings.attn_layer=test-mixer"]
    paths = ["--data", tmp_path / "images", "--out", tmp_path / "run"]
    assert run("train", "hat/s-x2", *paths, *(f"--set={key}" for key in keys)).code == 0
    command = ["upscale", tmp_path / "images/a.png", "-o", tmp_path / "a.png", "--model", tmp_path / "run/model"]
    alone = subprocess.run(
        [sys.executable, "-m", "attnlayers", *command], capture_output=True, text=True, cwd=Path(__file__).parent
    )
    assert (alone.returncode, "unknown attn_layer 'test-mixer'" in alone.stderr) == (1, True)
    assert "--plugin" in alone.stderr
    assert run(*command).code == 0


def test_a_stock_networks_config_is_the_one_that_older_runs_compare_with(tmp_path):
    al.save_pretrained(al.from_pretrained(FIXTURES / "saved-v1/mlaan"), tmp_path)
    new, old = (json.loads((each / "config.json").read_text()) for each in (tmp_path, FIXTURES / "saved-v1/mlaan"))
    assert new == old
