"""The manual's tutorial, block by block, as a user types it. ``.ci/try-release`` also runs this from the wheel."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from skimage import data as samples

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
PYTHON = [sys.executable, *(["-S"] if sys.flags.no_site else [])]


def commands(block):
    return [[*PYTHON, "-m", *shlex.split(line)] for line in block.replace("\\\n", "").splitlines()]


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, photo in (
        ("photos", samples.astronaut()[:256, 100:356]),
        ("test-photos", samples.chelsea()[80:180, 130:250]),
    ):
        Path(folder).mkdir()
        Image.fromarray(photo).save(f"{folder}/photo.png")
    network, training, script, table, export = re.findall(r"```\w+\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    Path("mynet.py").write_text(network)

    (train,) = commands(training)
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(train, stderr=subprocess.PIPE, text=True, **restore) as process:
        next(line for line in process.stderr if line.startswith("step 100:"))
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert "Resuming at step 100 of 300" in output_of(train)[1]

    ours, bicubic = map(float, output_of([*PYTHON, "-c", script])[0].split())
    assert ours > bicubic + 0.2

    rows = [line.strip("| ").split(" | ") for line in output_of(commands(table)[0])[0].splitlines()[2:]]
    assert [row[0] for row in rows] == ["bicubic", "mlaan-x2", "my-model"]
    assert float(rows[0][-2]) < float(rows[2][-2]) < float(rows[1][-2])

    for command in commands(export):
        output_of(command)
    image = np.asarray(Image.open("test-photos/photo.png"), np.float32).transpose(2, 0, 1)[None] / 255
    (enlarged,) = onnxruntime.InferenceSession("mynet.onnx").run(None, {"image": image})
    assert np.abs(255 * enlarged[0].clip(0, 1).transpose(1, 2, 0) - Image.open("big/photo.png")).max() < 1.5
