import numpy as np
import pytest

import attnlayers as al
from attnlayers.imaging.pixels import from_float

from ..helpers import FIXTURES, read, run

MODEL = FIXTURES / "gan-checkpoint-v1/saved"


def test_the_files_are_the_models_samples_and_the_sheet_shows_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("sample", MODEL, "-n", 4, "--size", "31X29", "--seed", 7).code == 0
    *files, sheet = sorted((tmp_path / "samples").iterdir(), key=lambda path: (path.name[0] == "c", path))
    expected = [from_float(x, np.dtype("u1")) for x in al.from_pretrained(MODEL).sample(4, size=(29, 31), seed=7)]
    assert np.array_equal([read(file) for file in files], expected)
    assert np.array_equal(read(sheet)[-29:, -31:], expected[3])


def test_earlier_samples_are_kept_unless_overwriting(tmp_path):
    run("sample", MODEL, "-n", 1, "-o", tmp_path, "--size", "9x8")
    assert "pass --overwrite" in run("sample", MODEL, "-n", 2, "-o", tmp_path).err
    assert run("sample", MODEL, "-n", 1, "-o", tmp_path, "--seed", 1).code == 0
    assert (len(list(tmp_path.iterdir())), read(tmp_path / "seed0-000.png").shape[:2]) == (4, (8, 9))
    assert run("sample", MODEL, "-n", 2, "-o", tmp_path, "--overwrite").code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", MODEL, "--size", "300"], "such as 300x200"),
        (["sample", MODEL, "--size", "0x5"], "such as 300x200"),
        (["sample", MODEL, "--size", "9999x9999"], "16,777,216 pixels"),
        (["sample", MODEL, "-n", 0], "--count must be"),
        (["sample", MODEL, "--seed", -1], "--seed must be"),
        (["sample", "mlaan-x4"], "does not draw"),
        (["sample", FIXTURES / "checkpoint-v1"], "did you mean"),
        (["upscale", FIXTURES / "checkpoint-v1/images/noise.png", "--model", MODEL], "does not enlarge"),
        (["export", MODEL, "--format", "official"], "does not enlarge"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(tmp_path, arguments, message):
    result = run(*arguments, "-o", tmp_path / "out.png")
    assert (result.code, result.err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert message in result.err
