"""The manual's tutorials, block by block, as a user types them. ``.ci/try-release`` also runs these from the wheel."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from skimage import data as samples

DOCS = Path(__file__).parents[1] / "docs"
PYTHON = [sys.executable, *(["-S"] if sys.flags.no_site else [])]


def commands(block):
    return [[*PYTHON, "-m", *shlex.split(line)] for line in block.replace("\\\n", "").splitlines()]


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def blocks(page):
    return re.findall(r"```\w+\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def rows_of(table):
    return [line.strip("| ").split(" | ") for line in output_of(commands(table)[0])[0].splitlines()[2:]]


@pytest.fixture(autouse=True)
def _in_a_folder_with_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, photo in (
        ("photos", samples.astronaut()[:256, 100:356]),
        ("test-photos", samples.chelsea()[80:180, 130:250]),
    ):
        Path(folder).mkdir()
        Image.fromarray(photo).save(f"{folder}/photo.png")


@pytest.mark.slow
def test_your_own_layer():
    layer, check, recipe, trainings, table, _ = blocks("your-layer.md")
    Path("mine.py").write_text(layer)
    Path("small.toml").write_text(recipe)
    output_of([*PYTHON, "-c", check])
    for command in commands(trainings):
        bicubic, best = re.search(r"bicubic ([\d.]+) dB, .* best ([\d.]+) dB", output_of(command)[1]).groups()
        assert float(best) > float(bicubic) - 0.5  # from 20 dB below it
    assert '"attn_layer": "rectangles"' in Path("runs/rectangles/model/config.json").read_text()
    stock, mine = rows_of(table)
    assert ("stock" in stock[0], "rectangles" in mine[0]) == (True, True)
    assert stock[1:] != mine[1:]
    assert min(float(stock[-2]), float(mine[-2])) > 28


def test_the_shifted_3d_windows():
    found = {}
    exec(blocks("your-layer.md")[-1], found)
    q, k, v, out, table = (found[name] for name in ("q", "k", "v", "out", "table"))
    for window in (np.s_[0, :1, :4, :4], np.s_[0, 1:3, 4:12, 12:20], np.s_[0, 3:, 12:, 28:]):
        queries, keys, values, actual = (x[window].flatten(0, 2).transpose(0, 1) for x in (q, k, v, out))
        assert ((queries @ keys.mT / 4).softmax(-1) @ values).allclose(actual, atol=1e-5)
    assert table.grad.count_nonzero() == table.numel() == 3 * 15 * 15 * 4


@pytest.mark.slow
def test_your_own_network():
    network, training, script, table, export = blocks("tutorial.md")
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

    rows = rows_of(table)
    assert [row[0] for row in rows] == ["bicubic", "mlaan-x2", "my-model"]
    assert float(rows[0][-2]) < float(rows[2][-2]) < float(rows[1][-2])

    for command in commands(export):
        output_of(command)
    image = np.asarray(Image.open("test-photos/photo.png"), np.float32).transpose(2, 0, 1)[None] / 255
    (enlarged,) = onnxruntime.InferenceSession("mynet.onnx").run(None, {"image": image})
    assert np.abs(255 * enlarged[0].clip(0, 1).transpose(1, 2, 0) - Image.open("big/photo.png")).max() < 1.5
