"""The memory and the disk, on real processes."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import pyvips

import attnlayers as al

from ..helpers import noise, small, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux reports it")
# The kernel's count for a child starts at its parent's size, so the process reads its peak itself.
REPORTING_ITS_PEAK = """
import atexit
from attnlayers.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main()
"""


def measured(*arguments, **options):
    """The exit status, the messages and the peak memory in MB of the upscale command."""
    command = [sys.executable, "-c", REPORTING_ITS_PEAK, "upscale", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **options
    )
    return done.returncode, done.stderr, int(done.stdout) * 1024 / 1e6


@pytest.fixture(scope="module")
def idle(near_bicubic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    return round(measured(write(folder / "in.png", noise(4, 4)), "-o", folder / "out.png", "--model", near_bicubic)[2])


def test_the_bound_holds_where_it_forces_smaller_tiles(idle, tmp_path):
    """The result alone is larger than the bound."""
    al.save_pretrained(small("mlaan-x2", scale=12, depth=1), tmp_path / "x12")
    source = write(tmp_path / "in.jpg", noise(2600, 300))
    options = ["--model", tmp_path / "x12", "--tile", 1024, "--memory", f"{idle + 300}MB"]
    code, messages, peak = measured(source, "-o", tmp_path / "out.jpg", *options)
    assert (code, "to fit in memory" in messages, peak < idle + 300) == (0, True, True)


@pytest.mark.parametrize(("side", "suffix"), [(12_000, ".png"), (2_500, ".webp")])
def test_an_input_or_an_encoder_that_cannot_fit_is_refused_from_the_header(near_bicubic, idle, tmp_path, side, suffix):
    pyvips.Image.black(side, side, bands=3).copy(interpretation="srgb").pngsave(tmp_path / "in.png", compression=1)
    options = ["--model", near_bicubic, "--memory", f"{idle + 500}MB"]
    code, messages, peak = measured(tmp_path / "in.png", "-o", tmp_path / f"out{suffix}", *options)
    assert (code, "not enough memory" in messages, peak < idle + 50) == (1, True, True)


def test_a_full_disk_is_named_and_nothing_is_left(upscale, near_bicubic, tmp_path, monkeypatch):
    import resource

    source, output = write(tmp_path / "in.png", noise(300, 300)), tmp_path / "out/big.png"
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))}
    code, messages, _ = measured(source, "-o", output, "--model", near_bicubic, **limited)
    assert (code, f"error: {output}: its disk has no room" in messages, list(output.parent.iterdir())) == (1, True, [])
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    assert f"error: {output}: its disk needs 1 MB" in upscale(source, output).err
