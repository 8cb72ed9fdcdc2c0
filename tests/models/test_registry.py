"""Anyone's network, through the same door as ours."""

import json
import os
import subprocess
import sys

import onnxruntime
import pytest
import spandrel
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import attnlayers as al

from ..helpers import noise, randomise, run, small, write
from .own import Narrow, Net, UNet

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.load")


@pytest.mark.parametrize(
    "make",
    [lambda: al.create_model("test-net-wide", kernel=(1, 3), window_size=3), lambda: Net(3, 16), lambda: Narrow(16)],
)
def test_a_registered_model_is_saved_with_its_arguments(make, tmp_path):
    model, image = make(), torch.rand(2, 3, 7, 9)
    model(image)  # moves the batch statistics
    al.save_pretrained(al.fuse(model), tmp_path)
    loaded = al.from_pretrained(tmp_path, type(model))
    assert_close(al.fuse(loaded)(image), model.eval()(image), rtol=0, atol=0)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    with pytest.raises(ValueError, match="not a HAT"):
        al.from_pretrained(tmp_path, al.HAT)


def test_a_new_setting_does_not_break_old_files(tmp_path):
    al.save_pretrained(Net(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["settings"] == {"factor": 2, "width": 8, "kernel": [3, 3]}
    del config["settings"]["kernel"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert al.from_pretrained(tmp_path).head[0].kernel_size == (3, 3)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class Deeper(al.MLAAN):
        pass

    changed = Net()
    changed.tail = nn.Conv2d(8, 3, 1)
    for model, message in [
        (Deeper(depth=1), "register_model"),
        (Net(activation=nn.ReLU), "activation="),
        (changed, "tail is of class Conv2d"),
    ]:
        with pytest.raises(ValueError, match=message):
            al.save_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("test-net", "belongs to"), ("hat-x4", "belongs to"), ("a b`", "letters"), ("unnamed", "no name")],
)
def test_a_registration_that_cannot_work_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        al.register_model(name)(type("Other", (nn.Sequential,), {}))


def test_a_saved_model_never_causes_an_import_and_its_error_names_the_option(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("trap", "trap.Net", "trap:Net"):
        (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "architecture": name, "settings": {}}))
        assert "--plugin" in run("eval", tmp_path, tmp_path).err
        assert (
            "--plugin"
            in run("train", "mlaan/x2", "--data", tmp_path / "a", "--out", tmp_path / "b", f"--set=model={name}").err
        )
    assert "trap" not in sys.modules


def test_an_installed_package_registers_through_its_entry_point(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import attnlayers as al, torch\n@al.register_model('theirs')\nclass A(torch.nn.Module): pass"
    )
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text(
        "[attnlayers.models]\nbroken = absent\ntheirs = theirs"
    )
    command = [
        sys.executable,
        "-c",
        "import attnlayers as al; print(al.create_model('mlaan-x2').scale, al.create_model('theirs'))",
    ]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.stdout, "plugin broken failed" in done.stderr) == ("2 A()\n", True)


def test_any_module_upscales_as_it_computes_and_is_left_as_it_is():
    model, image = Net().train(), torch.rand(3, 21, 19)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    result = al.upscale(model, image)
    assert model.training
    assert_close(model.state_dict(), before)
    assert_close(result, model.eval()(image[None])[0].clamp(0, 1), rtol=0, atol=1e-5)
    large = torch.rand(3, 300, 280)
    assert_close(al.upscale(nn.Upsample(scale_factor=3), large), F.interpolate(large[None], scale_factor=3)[0])


@pytest.mark.parametrize("size", [(1, 1), (13, 22), (16, 8)])
def test_a_module_that_needs_a_multiple_is_padded(size, tmp_path):
    model, image = UNet(), torch.rand(1, *size)
    padded = F.pad(image[None], (0, -size[1] % 4, 0, -size[0] % 4), mode="replicate")
    assert_close(al.upscale(model, image), model(padded)[0, :, : 3 * size[0], : 3 * size[1]].clamp(0, 1))


@pytest.mark.parametrize("module", [nn.Conv2d(3, 5, 1), nn.Flatten(), nn.AvgPool2d(2), nn.Linear(5, 5)])
def test_a_module_that_gives_no_image_is_refused(module):
    with pytest.raises(ValueError, match="no image-to-image model"):
        al.upscale(module, torch.rand(3, 8, 8))


def test_evaluate_takes_any_module_and_agrees_with_the_command(tmp_path):
    write(tmp_path / "set/a.png", noise(42, 48))
    model = Net().eval()
    al.save_pretrained(model, tmp_path / "model")
    for rgb in (False, True):
        scores = al.evaluate(model, tmp_path / "set", rgb=rgb)
        printed = json.loads(run("eval", tmp_path / "model", tmp_path / "set", "--json", *["--rgb"] * rgb).out)
        assert (scores.psnr, scores.ssim, list(scores.images)) == (printed["psnr"], printed["ssim"], ["a.png"])
    assert al.evaluate(UNet(), str(tmp_path / "set")).psnr > 5
    assert run("explain", tmp_path / "model", tmp_path / "set/a.png", "-o", tmp_path / "why", "--steps", 1).code == 0


def test_an_unregistered_module_exports_to_onnx_for_every_size(tmp_path):
    model, image = UNet(), torch.rand(1, 1, 13, 22)
    al.export_onnx(model, tmp_path / "net.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"image": image.numpy()})
    assert_close(torch.from_numpy(actual).clamp(0, 1), al.upscale(model, image), rtol=0, atol=1e-4)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: small("mlaan-x3", window_size=5, head_split=[1, 0, 1]),
        lambda: small("carn-m-x2"),
        lambda: small("carn-x4"),
        lambda: small("carn-x4", local_cascade=False),
        lambda: Net(3).eval(),
    ],
)
def test_one_exported_file_opens_here_and_in_spandrel(make, suffix, tmp_path):
    model, image, file = randomise(make(), 0.1), torch.rand(1, 3, 9, 11), tmp_path / f"net{suffix}"
    al.save_pretrained(model, tmp_path / "model")
    assert run("export", tmp_path / "model", "--format", "official", "-o", file).code == 0
    assert_close(al.from_pretrained(file)(image), model(image))
    for _ in range(2):
        al.register_with_spandrel()
    assert_close(spandrel.ModelLoader().load_from_file(file).eval()(image), model(image).clamp(0, 1))
