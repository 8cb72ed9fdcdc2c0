"""The manual's examples that are more than one process. `test_docs` runs its Python blocks as they are."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from skimage import data as samples

from ...helpers import run, write
from .runs import assert_same_run, on_two_processes, scores_of

PAGE = Path(__file__).parents[3] / "docs/own-data.md"
DEMOSAIC, _, DENOISER = re.findall(r"```\w+\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)

# Further runs in the same script. They print whether each searched for unused parameters, and what the loss learned.
MORE_RUNS = """
import sys

wrap = nn.parallel.DistributedDataParallel.__init__

def watched(self, *arguments, **options):
    sys.stdout.write(f"searches {options.get('find_unused_parameters', False)}\\n")
    wrap(self, *arguments, **options)

nn.parallel.DistributedDataParallel.__init__ = watched

class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return (self.scale * output - target).square().mean()

loss = Scaled()
al.train("finetune", Mosaics(), "scaled", model=start, loss=loss, optimizer=torch.optim.SGD, overrides={"steps": 3})
sys.stdout.write(f"scale {loss.scale.item()}\\n")
carn = {"steps": 3, "settings.dim": 8, "data.patch": 8, "data.batch": 2}
al.train("carn/m-multi-scale", "../images", "carn", overrides=carn)
"""


def test_the_demosaicker_survives_kill_9_and_runs_on_two_processes(images, tmp_path, monkeypatch):
    for folder, script in (("whole", DEMOSAIC), ("killed", DEMOSAIC), ("two", DEMOSAIC + MORE_RUNS)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "demosaic.py").write_text(script)
    with subprocess.Popen([sys.executable, "demosaic.py"], cwd=tmp_path / "killed", stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"step 30:"))
        process.kill()
    assert not (tmp_path / "killed/runs/demosaic/curve.png").exists()
    for folder in ("killed", "whole"):
        monkeypatch.chdir(tmp_path / folder)
        exec(DEMOSAIC, {})
    assert_same_run(tmp_path / "whole/runs/demosaic", tmp_path / "killed/runs/demosaic")

    done = on_two_processes("demosaic.py", tmp_path / "two")
    assert (done.stderr.count("in 2 processes"), done.stdout.count("150 {'validation/psnr'")) == (3, 1)
    one, two = (scores_of(tmp_path / folder / "runs/demosaic") for folder in ("whole", "two"))
    assert two[:2] == pytest.approx(one[:2], abs=1e-3)  # later, the different rounding has grown
    assert "find_unused_parameters" not in done.stderr
    assert re.findall(r"searches (\w+)", done.stdout) == ["False", "False", "True", "True"]
    first, second = re.findall(r"scale (\S+)", done.stdout)
    assert first == second != "1.0"


def test_the_denoiser_beats_its_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "photos/a.png", samples.astronaut()[:256, 100:356])
    write(tmp_path / "test-photos/a.png", samples.chelsea()[80:180, 130:250])
    training, *scorings = (run(*shlex.split(line)[1:]) for line in DENOISER.replace("\\\n", "").splitlines())
    start, best = map(float, re.search(r"start (\S+) dB, best (\S+) dB", training.err).groups())
    ours, noisy = (float(re.search(r"mean +(\S+)", each.out)[1]) for each in scorings)
    assert (best > start + 3, ours > noisy + 5) == (True, True)
