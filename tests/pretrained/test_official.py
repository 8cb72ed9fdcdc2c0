"""Official checkpoints in both directions, against spandrel as a black box."""

import os
from unittest import mock

import pytest
import spandrel
import torch
from safetensors.torch import save_file
from spandrel.architectures.ATD import ATD
from spandrel.architectures.HAT import HAT
from torch.testing import assert_close

import attnlayers as al

from ..helpers import randomise, run, small

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

HAT_BASE = {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 2], "window_size": 8, "mlp_ratio": 2}
HAT_BASE |= {"compress_ratio": 3, "squeeze_factor": 6, "upscale": 4}
ATD_BASE = {"embed_dim": 24, "depths": [2, 3], "num_heads": [2, 2], "window_size": 8, "num_tokens": 16}
ATD_BASE |= {"upscale": 4, "upsampler": "pixelshuffle"}
LIGHT = {"embed_dim": 48, "upsampler": "pixelshuffledirect", "category_size": 128}
PEERS = [
    (HAT, HAT_BASE),
    (
        HAT,
        HAT_BASE
        | {"embed_dim": 60, "window_size": 16, "squeeze_factor": 30, "upscale": 2, "depths": [2], "num_heads": [2]},
    ),
    (HAT, HAT_BASE | {"window_size": 5, "overlap_ratio": 0.8, "upscale": 3, "in_chans": 1, "mlp_ratio": 1.5}),
    (
        HAT,
        HAT_BASE | {"depths": [1, 3], "num_heads": [3, 4], "overlap_ratio": 0.25, "upscale": 1, "compress_ratio": 24},
    ),
    (HAT, HAT_BASE | {"overlap_ratio": 0, "upscale": 8}),
    (ATD, ATD_BASE),
    (ATD, ATD_BASE | LIGHT | {"window_size": 16, "convffn_kernel_size": 7, "mlp_ratio": 1, "reducted_dim": 8}),
    (ATD, ATD_BASE | LIGHT | {"window_size": 5, "upscale": 3, "in_chans": 1, "num_heads": [3, 4]}),
    (ATD, ATD_BASE | {"upscale": 2, "norm": False}),
    (ATD, ATD_BASE | {"upscale": 1, "upsampler": ""}),
]


def assert_same_function(ours, peer):
    sort = torch.sort
    with torch.no_grad(), mock.patch("torch.sort", lambda x, **options: sort(x, **options | {"stable": True})):
        for size in [(21, 19), (32, 16)]:
            image = torch.rand(2, ours.in_chans, *size, dtype=torch.float64)
            assert_close(ours.double()(image), peer.double().eval()(image), rtol=0, atol=1e-6)


def saved(tmp_path, content, name="model.pth"):
    torch.save(content, tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize(("architecture", "settings"), PEERS)
def test_import_and_export_equal_the_peer(architecture, settings, tmp_path):
    peer = randomise(architecture(**settings), 0.1)
    ours = al.from_pretrained(saved(tmp_path, peer.state_dict()))
    assert_same_function(ours, peer)

    al.save_pretrained(randomise(ours.float(), 0.1), tmp_path / "tuned")
    file = tmp_path / ("back.pth" if settings["upscale"] == 4 else "back.safetensors")
    assert run("export", tmp_path / "tuned", "--format", "official", "-o", file).code == 0
    reopened = spandrel.ModelLoader().load_from_file(file)
    assert reopened.scale == ours.scale
    assert_same_function(ours, reopened.model)


@pytest.mark.parametrize(("architecture", "settings"), [PEERS[0], PEERS[5]])
def test_parity_holds_with_strong_branches(architecture, settings, tmp_path):
    """Norms near 1, not near 0, so that attention is far from uniform and errors are not scaled away."""
    peer = randomise(architecture(**settings), 0.1)
    with torch.no_grad():
        for name, parameter in peer.named_parameters():
            parameter += "norm" in name and name.endswith("weight")
    assert_same_function(al.from_pretrained(saved(tmp_path, peer.state_dict())), peer)


@pytest.mark.parametrize(
    ("architecture", "settings", "overrides"),
    [
        (HAT, HAT_BASE | {"conv_scale": 0.5, "img_range": 255.0}, {"cab_weight": 0.5, "img_range": 255.0}),
        (HAT, HAT_BASE | {"img_size": 8}, {"shift": False}),
        (ATD, ATD_BASE | {"category_size": 50}, {"category_size": 50}),
    ],
)
def test_overrides_for_what_shapes_cannot_tell(architecture, settings, overrides, tmp_path):
    peer = randomise(architecture(**settings), 0.1)
    al.save_pretrained(al.from_pretrained(saved(tmp_path, peer.state_dict()), **overrides), tmp_path / "kept")
    assert_same_function(al.from_pretrained(tmp_path / "kept"), peer)


def test_wrappers_and_prefixes(tmp_path):
    state, other = (HAT(**HAT_BASE).state_dict() for _ in range(2))
    save_file({key: value.contiguous() for key, value in state.items()}, tmp_path / "bare.safetensors")
    files = [
        tmp_path / "bare.safetensors",
        saved(tmp_path, {"params": other, "params_ema": state}, "ema.pth"),
        saved(tmp_path, {"params": {f"module.{key}": value for key, value in state.items()}, "iter": 5}, "ddp.pth"),
    ]
    for file in files:
        assert al.from_pretrained(file).head.weight.equal(state["conv_first.weight"])


@pytest.mark.parametrize("settings", [{}, {"scale": 3, "scales": [3]}, {"scale": 4, "scales": [4], "in_chans": 1}])
@pytest.mark.parametrize("name", ["carn-x4", "carn-m-x4"])
def test_carn_settings_are_inferred(name, settings, tmp_path):
    model = small(name, **settings)
    state = model.official_layout.weights(model) | model.official_layout.extras(model)
    assert ("upsample.up.body.0.weight" if settings else "upsample.up4.body.3.weight") in state
    assert ("b3.b3.body.2.weight" in state) == (name == "carn-x4")
    loaded = al.from_pretrained(saved(tmp_path, state))
    assert loaded.settings == model.settings
    assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: HAT(**HAT_BASE, resi_connection="identity").state_dict(), "'identity'"),
        (lambda: ATD(**ATD_BASE, resi_connection="3conv").state_dict(), "'3conv'"),
        (lambda: ATD(**ATD_BASE | {"upsampler": "nearest+conv"}).state_dict(), r"'nearest\+conv'"),
        (lambda: HAT(**HAT_BASE, ape=True).state_dict(), "absolute position"),
        (lambda: HAT(**HAT_BASE, qkv_bias=False).state_dict(), "missing tensors.*qkv.bias"),
        (lambda: ATD(**ATD_BASE).state_dict() | {"layers.0.new": torch.ones(1)}, "unknown.*journal version"),
        (lambda: HAT(**HAT_BASE).state_dict() | {"norm.bias": torch.ones(5)}, r"'norm.bias' has shape \(5,\)"),
        (lambda: HAT(**HAT_BASE).state_dict() | {"norm.bias": torch.full((24,), torch.nan)}, "NaN"),
        (lambda: torch.nn.Linear(2, 2).state_dict(), "neither attnlayers nor spandrel knows"),
        (lambda: [1, 2], "holds no weights"),
    ],
)
def test_anything_else_is_refused_by_name(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"model.pth: .*{message}"):
        al.from_pretrained(saved(tmp_path, content()))


@pytest.mark.parametrize("cut", [0, 1, 100, -30])
def test_a_truncated_file_is_refused(cut, tmp_path):
    file = saved(tmp_path, HAT(**HAT_BASE).state_dict())
    file.write_bytes(file.read_bytes()[:cut])
    with pytest.raises(ValueError, match=r"model\.pth: truncated"):
        al.from_pretrained(file)


def test_pickled_code_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="pickled code"):
        al.from_pretrained(saved(tmp_path, {"params": MakesFolder()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("atd-x2", {"category_size": 128}, "category_size=128"),
        ("atd-light-x2", {"category_size": 256, "dim": 48}, "category_size=256"),
        ("atd-light-x2", {"dim": 24}, "upsampler='direct', dim=24, category_size=128"),
        ("atd-x2", {"use_adr": False}, "use_adr=False"),
        ("hat-x2", {"cab_weight": 0.1}, "cab_weight=0.1"),
        ("hat-x2", {"shift": False}, "shift=False"),
        ("hat-x2", {"img_range": 255.0}, "img_range=255.0"),
        ("hat-x2", {"subtract_mean": False}, "subtract_mean=False"),
        ("hat-x2", {"mean": 0.5}, "mean=0.5"),
        ("hat-x2", {"upsampler": "direct"}, "upsampler='direct'"),
        ("hat-x2", {"scale": 6}, "scale=6"),
        ("lagan", {}, "does not enlarge"),
    ],
)
def test_export_refuses_what_the_layout_cannot_carry(name, settings, named, tmp_path):
    al.save_pretrained(small(name, **settings), tmp_path)
    result = run("export", tmp_path, "--format", "official", "-o", tmp_path / "out.pth")
    assert (result.code, named in result.err, (tmp_path / "out.pth").exists()) == (1, True, False)
