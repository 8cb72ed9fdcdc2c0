"""SwinIR, against spandrel as a black box."""

import pytest
import spandrel
import torch
from spandrel.architectures.SwinIR import SwinIR
from torch.testing import assert_close

import attnlayers as al
from attnlayers.fused.fuse import fused_view
from attnlayers.fused.hat import FusedHAB

from ..helpers import randomise, run
from ..pretrained.test_official import assert_same_function, saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid", "ignore:.*torch.jit.load")

BASE = {"embed_dim": 24, "depths": [2, 3], "num_heads": [2, 2], "window_size": 8, "mlp_ratio": 2}
PEERS = {
    "classical": {"upscale": 4, "upsampler": "pixelshuffle", "img_size": 48},
    "light": {"upscale": 3, "upsampler": "pixelshuffledirect"},
    "real photos": {"upscale": 4, "upsampler": "nearest+conv", "resi_connection": "3conv"},
    "real photos at x2": {"upscale": 2, "upsampler": "nearest+conv"},
    "denoising": {"upscale": 1, "upsampler": ""},
    "grey JPEG": {"upscale": 1, "upsampler": "", "in_chans": 1, "window_size": 7, "img_size": 126, "img_range": 255.0},
}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("swinir-light-x4", 929_628), ("swinir-x4", 11_900_199), ("swinir-large-real-x4", 28_013_059)],
)
def test_the_variants_have_the_official_sizes(name, parameters):
    assert sum(parameter.numel() for parameter in al.create_model(name, device="meta").parameters()) == parameters


@pytest.mark.parametrize("settings", PEERS.values(), ids=PEERS)
def test_import_and_export_equal_the_peer(settings, tmp_path):
    peer = randomise(SwinIR(**BASE | settings), 0.1)
    with torch.no_grad():  # norms near 1, so that attention is far from uniform
        for name, parameter in peer.named_parameters():
            parameter += "norm" in name and name.endswith("weight")
    ours = al.from_pretrained(saved(tmp_path, {"params": peer.state_dict()}), al.SwinIR)
    assert_same_function(ours, peer)

    al.save_pretrained(ours.float(), tmp_path / "ours")
    assert run("export", tmp_path / "ours", "--format", "official", "-o", tmp_path / "back.pth").code == 0
    reopened = spandrel.ModelLoader().load_from_file(tmp_path / "back.pth").model
    assert_same_function(ours, reopened)
    side = 8 * ours.settings["window_size"]  # the one size at which the official code uses its stored masks
    image = torch.rand(1, ours.in_chans, side, side, dtype=torch.float64)
    assert_close(ours(image), reopened(image), rtol=0, atol=1e-6)


def test_its_blocks_run_on_the_kernels():
    model, image = randomise(al.create_model("swinir-light-x2", depths=[2]), 0.1).eval(), torch.rand(1, 3, 20, 17)
    fused = fused_view(model)
    assert [type(block) for block in fused.repeated_blocks()] == [FusedHAB] * 2
    with torch.no_grad():
        assert_close(fused(image), model(image), rtol=0, atol=1e-4)
