"""Networks of other families, through spandrel."""

import json
import sys

import pytest
import spandrel
import torch
from safetensors.torch import save_file
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN
from spandrel.architectures.NAFNet import NAFNet
from spandrel.architectures.Swin2SR import Swin2SR
from torch.testing import assert_close

import attnlayers as al

from ..helpers import noise, read, run, write

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid", "ignore:.*torch.jit.load")

SWIN = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 8, "upscale": 2}
PEERS = {
    "convolutions": (lambda: Compact(num_feat=8, num_conv=2, upscale=2), 4),
    "dense blocks": (lambda: ESRGAN(num_filters=8, num_blocks=2, scale=2), 6),
    "tokens": (lambda: Swin2SR(**SWIN, upsampler="pixelshuffledirect"), 2),
    "u-net": (lambda: NAFNet(width=8, middle_blk_num=3, enc_blk_nums=[1], dec_blk_nums=[1]), 3),
}


@pytest.mark.parametrize(("make", "blocks"), PEERS.values(), ids=PEERS)
def test_it_gives_spandrels_results_and_works_in_every_command(make, blocks, tmp_path):
    file = tmp_path / "net.pth"
    torch.save({"params_ema": make().state_dict()}, file)
    ours, theirs, images = (
        al.from_pretrained(file),
        spandrel.ModelLoader().load_from_file(file),
        torch.rand(2, 3, 21, 19),
    )
    assert_close(ours(images), torch.cat([theirs.eval()(image[None]) for image in images]), rtol=0, atol=1e-6)
    assert al.block_cka(ours, images[0]).shape == (blocks, blocks)

    source = write(tmp_path / "set/a.png", noise(40, 44))
    assert run("upscale", source, "-o", tmp_path / "out.png", "--model", file).code == 0
    assert read(tmp_path / "out.png").shape == (40 * ours.scale, 44 * ours.scale, 3)
    write(tmp_path / "small/a.png", noise(40 // ours.scale, 44 // ours.scale, seed=1))
    assert json.loads(run("eval", file, source.parent, "--inputs", tmp_path / "small", "--json").out)["psnr"] > 0
    result = run("explain", file, source, "-o", tmp_path / "why", "--crop", 16, "--steps", 2)
    assert float(result.out.split()[2]) > 0, result.err


def test_tiles_leave_no_seams(tmp_path):
    torch.save(PEERS["convolutions"][0]().state_dict(), tmp_path / "net.pth")
    net, image = al.from_pretrained(tmp_path / "net.pth"), torch.rand(3, 100, 150)
    assert_close(al.upscale(net, image, tile=64), net(image[None])[0], rtol=0, atol=1e-5)


def test_dctlsa_scores_what_its_authors_publish(data):
    result = json.loads(run("eval", data / "weights/dctlsa-x4.pt", data / "bench/Set5", "--json").out)
    assert result["psnr"] == pytest.approx(32.52, abs=0.005)


def test_the_averaged_weights_are_found_in_any_wrapper(tmp_path):
    plain, averaged = (PEERS["dense blocks"][0]().state_dict() for _ in range(2))
    torch.save({"run": {"G": plain, "G_ema": {f"module.{k}": v for k, v in averaged.items()}}}, tmp_path / "net.pth")
    assert_close(al.from_pretrained(tmp_path / "net.pth").network.state_dict(), averaged)


def test_what_cannot_be_done_gets_one_line(tmp_path, monkeypatch):
    state, file = PEERS["tokens"][0]().state_dict(), tmp_path / "net.safetensors"
    save_file(state, file, {"metadata": json.dumps(SWIN | {"img_range": 255.0})})
    with pytest.raises(ValueError, match="trained with img_range=255"):
        al.from_pretrained(file)
    save_file({key: value for key, value in state.items() if key != "norm.bias"}, file)
    with pytest.raises(ValueError, match=r"spandrel cannot build.*norm\.bias"):
        al.from_pretrained(file)
    save_file(state, file)
    for arguments, message in [
        (["eval", file, tmp_path, "--scale", 4], "enlarges by 2, not by 4"),
        (["train", "hat/x2", "--data", tmp_path / "in", "--out", tmp_path / "run", f"--set=init={file}"], "finetune"),
        (["export", file, "--format", "official", "-o", tmp_path / "net.pth"], "SpandrelModel"),
    ]:
        result = run(*arguments)
        assert (result.code, result.err.count("\n"), message in result.err) == (1, 1, True)
    monkeypatch.setitem(sys.modules, "spandrel", None)
    assert run("eval", file, tmp_path).err.endswith('run: pip install "attnlayers[spandrel]"\n')
