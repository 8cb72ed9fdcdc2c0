"""Checkpoints as trainers really write them."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from spandrel.architectures.ATD import ATD
from spandrel.architectures.HAT import HAT
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.checkpoint_files import read_checkpoint
from attnlayers.pretrained.official import export_official

from ..helpers import randomise, run, small
from .test_official import ATD_BASE, HAT_BASE, assert_same_function, saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPERS = {
    "any name": lambda good, other: {
        "generator_weights": good,
        "epoch": 3,
        "optimizer": {"state": {0: {"m": torch.ones(2)}}},
    },
    "nested": lambda good, other: {"state": {"model": under("_orig_mod.module.", good)}},
    "in a list": lambda good, other: [good, {"lr": 0.1}],
    "averaged": lambda good, other: {
        "model": other,
        "model_ema": under("module.", good) | {"n_averaged": torch.ones(())},
    },
    "ema-pytorch": lambda good, other: {"ema": under("online_model.", other) | under("ema_model.", good)},
    "twice": lambda good, other: {"model": good, "best": good},
    "profiled": lambda good, other: good | {"conv_first.total_ops": torch.zeros(1)},
    "with options": lambda good, other: {
        "net": good,
        "args": argparse.Namespace(out=Path("runs")),
        "psnr": np.float64(30),
        "curve": np.ones(3),
    },
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_weights_are_found_in_any_wrapper(wrap, tmp_path):
    good, other = (HAT(**HAT_BASE).state_dict() for _ in range(2))
    assert al.from_pretrained(saved(tmp_path, wrap(good, other))).head.weight.equal(good["conv_first.weight"])


def test_other_networks_in_the_file_are_named_and_a_choice_is_never_guessed(tmp_path):
    first, second = (HAT(**HAT_BASE).state_dict() for _ in range(2))
    lightning = {"state_dict": under("netG.", first) | under("netD.", torch.nn.Linear(2, 2).state_dict())}
    with pytest.warns(UserWarning, match=r"under 'state_dict\.netG', without state_dict\.netD"):
        assert al.from_pretrained(saved(tmp_path, lightning, "last.ckpt")).head.weight.equal(first["conv_first.weight"])
    with pytest.raises(ValueError, match=r"different networks under 'teacher\.' and 'student\.'"):
        al.from_pretrained(saved(tmp_path, {"teacher": first, "student": second}))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: torch.save({"a": torch.ones(1)}, path, pickle_protocol=4), "pickle protocol 4"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "safetensors"),
        pytest.param(
            lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(path),
            "TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
        ),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "pickled code"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_true_cause(make, cause, tmp_path):
    make(tmp_path / "model.pth")
    with pytest.raises(ValueError, match=rf"model\.pth: .*{cause}"):
        al.from_pretrained(tmp_path / "model.pth")


def with_header(tmp_path, network, recorded):
    state = {key: value.contiguous() for key, value in network.state_dict().items()}
    save_file(state, tmp_path / "net.safetensors", {"metadata": json.dumps(recorded)})
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (HAT, HAT_BASE | {"img_range": 255.0, "conv_scale": 0.5, "img_size": 8}),
        (ATD, ATD_BASE | {"category_size": 50, "img_size": 8}),
    ],
)
def test_recorded_settings_are_used(architecture, settings, tmp_path):
    peer = randomise(architecture(**settings), 0.1)
    assert_same_function(al.from_pretrained(with_header(tmp_path, peer, settings)), peer)


@pytest.mark.parametrize(
    ("recorded", "named"), [({"conv_scale": 0.01}, "HAT-iLN"), ({"img_range": 1.0, "qk_scale": 0.3}, "qk_scale=0.3")]
)
def test_a_look_alike_is_refused_by_name(recorded, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        al.from_pretrained(with_header(tmp_path, HAT(**HAT_BASE), HAT_BASE | recorded))


@pytest.mark.parametrize(("architecture", "settings"), [(HAT, HAT_BASE), (ATD, ATD_BASE)])
def test_the_mean_can_be_set_and_is_saved(architecture, settings, tmp_path):
    file, image = saved(tmp_path, architecture(**settings).state_dict()), torch.rand(1, 3, 8, 8)
    al.save_pretrained(al.from_pretrained(file, mean=0.5), tmp_path / "kept")
    expected = al.from_pretrained(file, subtract_mean=False)(image - 0.5) + 0.5
    assert_close(al.from_pretrained(tmp_path / "kept")(image), expected)


def test_export_never_replaces_its_own_input(tmp_path):
    al.save_pretrained(small("hat-x2"), tmp_path / "saved")
    file, weights = saved(tmp_path, HAT(**HAT_BASE).state_dict()), tmp_path / "saved/model.safetensors"
    for source, output in [(file, file), (weights.parent, weights), (weights.with_name("config.json"), weights)]:
        before = output.read_bytes()
        result = run("export", source, "--format", "official", "-o", output, "--overwrite")
        assert (result.code, "is an input" in result.err, output.read_bytes()) == (1, True, before)


def official_state(tmp_path):
    export_official(model := small("carn-x2"), tmp_path / "official.pth")
    return model, torch.load(tmp_path / "official.pth")["params_ema"]


def test_an_average_without_names_is_mentioned(tmp_path):
    (model, live), (_, average) = official_state(tmp_path), official_state(tmp_path)
    torch.save({"model": live, "ema": {"decay": 0.9, "shadow_params": list(average.values())}}, tmp_path / "a.pth")
    with pytest.warns(UserWarning, match="live weights under 'model'.*'ema.shadow_params'"):
        assert al.from_pretrained(tmp_path / "a.pth").head.weight.equal(model.head.weight)


def test_mmengines_average_is_under_the_key_of_the_live_weights(tmp_path):
    (_, live), (model, average) = official_state(tmp_path), official_state(tmp_path)
    swapped = {"steps": torch.tensor(5)} | {f"module.{key}": value for key, value in live.items()}
    torch.save({"state_dict": average, "ema_state_dict": swapped}, tmp_path / "a.pth")
    assert al.from_pretrained(tmp_path / "a.pth").head.weight.equal(model.head.weight)


def save_as_before_pytorch_1_6(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_a_file_of_pytorchs_old_format_is_read(tmp_path):
    whole = torch.randn(4, 6)
    tensors = {"whole": whole, "view": whole[1:, 2:].T, "half": whole.half(), "count": torch.tensor(7)}
    tensors |= {"parameter": torch.nn.Parameter(torch.randn(3)), "empty": torch.zeros(0), "mask": whole > 0}
    extras = {"options": argparse.Namespace(lr=0.1), "psnr": np.float64(30), "seen": {1}}
    found = read_checkpoint(save_as_before_pytorch_1_6(tensors | extras, tmp_path / "a.pth")).tensors
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_file_of_the_old_format_runs_no_code_and_must_be_whole(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"pickled code \(\w+\.mkdir\)"):
        read_checkpoint(save_as_before_pytorch_1_6({"a": Trap()}, tmp_path / "a.pth"))
    assert not (tmp_path / "ran").exists()
    whole = save_as_before_pytorch_1_6({"a": torch.ones(9)}, tmp_path / "a.pth").read_bytes()
    for length in (len(whole) - 1, len(whole) - 44, 150):
        (tmp_path / "a.pth").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_checkpoint(tmp_path / "a.pth")
