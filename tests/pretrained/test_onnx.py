from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops

from ..helpers import randomise, run, small


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlaan-x3", {"depth": 1, "in_chans": 1}),
        ("hat-x2", {}),
        ("atd-light-x2", {"category_size": 24}),
        ("carn-m-x4", {"depth": 2}),
    ],
)
def test_one_file_serves_every_size(name, settings, tmp_path):
    model = randomise(small(name, **settings), 0.2)
    al.save_pretrained(model, tmp_path / "model")
    result = run("export", tmp_path / "model", "--format", "onnx", "-o", tmp_path / "net.onnx")
    assert (result.code, result.out, result.err.count("\n")) == (0, "", 1), result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "net.onnx"]
    assert b".py" not in (tmp_path / "net.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert session.get_inputs()[0].shape == ["batch", model.in_chans, "height", "width"]
    for batch, height, width in [(1, 1, 1), (1, 8, 8), (2, 1, 19), (3, 21, 6)]:
        image = torch.rand(batch, model.in_chans, height, width)
        actual = torch.from_numpy(session.run(["enlarged"], {"image": image.numpy()})[0])
        assert_close(actual, model(image), rtol=1e-4, atol=1e-4)


def test_the_graph_is_small_suits_tensorrt_and_loads_without_a_warning(tmp_path, capfd):
    al.export_onnx(randomise(small("mlaan-x2", depth=6), 0.05), tmp_path / "net.onnx")
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "net.onnx").graph.node)
    assert not [name for name in operators if "Sequence" in name or name == "CastLike"]
    assert operators["Range"] <= 4  # the windows' indices are computed once, and not in each block
    assert operators.total() < 6 * 150
    onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert capfd.readouterr().err == ""


def test_a_graph_that_is_right_at_one_size_alone_is_not_written(tmp_path, monkeypatch):
    def frozen(x):
        return x.roll(1, 1) if torch.compiler.is_exporting() and x.shape[1] > 30 else x

    monkeypatch.setattr(ops, "shift_channels", frozen)
    (tmp_path / "net.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="nothing was written: at 35x13 it differs"):
        al.export_onnx(randomise(small("mlaan-x2", depth=1, kernel="none")), tmp_path / "net.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_output_must_be_named_onnx(tmp_path):
    assert "must end in .onnx" in run("export", "mlaan-x4", "--format", "onnx", "-o", tmp_path / "net.pth").err


class Branching(torch.nn.Conv2d):
    def __init__(self, condition, factor):
        super().__init__(3, 3, 1)
        self.condition, self.factor = condition, factor

    def forward(self, x):
        return super().forward(x) * (self.factor if self.condition(*x.shape) else 1)


@pytest.mark.parametrize(
    "condition",
    [
        lambda batch, channels, height, width: height > 100,
        lambda batch, channels, height, width: height * width > 4_000_000,
        lambda batch, channels, height, width: width % 50 == 7,
        lambda batch, channels, height, width: height == width,
        lambda batch, channels, height, width: batch > 4,
    ],
)
def test_a_network_that_branches_on_its_inputs_size_is_refused(condition, tmp_path):
    with pytest.raises(ValueError, match="nothing was written"):
        al.export_onnx(Branching(condition, 2), tmp_path / "net.onnx")


def test_a_branch_that_changes_nothing_is_exported(tmp_path):
    assert al.export_onnx(Branching(lambda *shape: shape[2] > 100, 1), tmp_path / "net.onnx") < 1e-5


def test_a_network_with_large_windows_is_not_taken_for_one_that_branches(tmp_path):
    model = torch.nn.Conv2d(3, 3, 1)
    model.tiling = lambda: al.Tiling(640, 320, 0, 0, 10)
    assert al.export_onnx(model, tmp_path / "net.onnx") < 1e-5
