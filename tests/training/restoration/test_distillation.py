import pytest
import torch
from spandrel.architectures.Compact import Compact
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.restoration.learner import Learner
from attnlayers.training.restoration.sources.folder import labels

from ...helpers import noise, run, small, write
from .runs import assert_same_run, command, interrupt_at, train


@pytest.fixture
def teacher(tmp_path):
    """A network of spandrel's whose result is known: nearest-neighbour enlargement, plus a tenth."""
    state = {key: value * 0 for key, value in Compact(num_feat=4, num_conv=1, upscale=2).state_dict().items()}
    state[list(state)[-1]] += 0.1
    torch.save(state, tmp_path / "teacher.pth")
    return f"teacher={tmp_path / 'teacher.pth'}"


@pytest.fixture
def patches(monkeypatch):
    """Every input and target that a run learns from."""
    seen, step = [], Learner.step

    def watched(self, inputs, targets, *rest):
        seen.extend(zip(inputs, targets, strict=True))
        return step(self, inputs, targets, *rest)

    monkeypatch.setattr(Learner, "step", watched)
    return seen


def is_labelled(image, target):
    return torch.allclose(target, (image + 0.1).clamp(0, 1).repeat_interleave(2, 1).repeat_interleave(2, 2), atol=1e-4)


@pytest.mark.parametrize(
    "more", [[], ["distillation.reductions=[1, 3]", "distillation.crop=20"], ["data.degradation=real"]]
)
def test_every_target_is_the_teachers_result_for_its_input(images, tmp_path, teacher, patches, more):
    assert train(images, tmp_path / "run", teacher, "data.permute_colours=true", *more).code == 0
    assert [is_labelled(*pair) for pair in patches] == [True] * 12


def test_the_other_share_of_the_targets_are_originals(images, tmp_path, teacher, patches):
    train(images, tmp_path / "run", teacher, "distillation.share=0.5", "data.batch=10")
    assert 20 < sum(is_labelled(*pair) for pair in patches) < 40


def test_inputs_without_an_original_are_labelled_as_they_are(images, tmp_path, teacher, patches):
    write(tmp_path / "loose/flat.png", noise(100, 100) * 0 + 51)
    write(tmp_path / "loose/tiny.png", noise(2, 2))
    result = run(*command(images, tmp_path / "run", teacher), "--unpaired", tmp_path / "loose")
    assert ("labels 4 inputs" in result.err, "Skipping 1 input for" in result.err) == (True, True)
    flat = [target for image, target in patches if (image == 0.2).all()]
    assert_close(flat[0], torch.full_like(flat[0], 0.3), rtol=0, atol=1e-4)


def test_labels_are_computed_once_and_survive_a_resume(images, tmp_path, teacher, monkeypatch):
    train(images, tmp_path / "whole", teacher)
    calls = []

    def counted(*arguments, **options):
        calls.append(len(calls))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return al.upscale(*arguments, **options)

    monkeypatch.setattr(labels, "upscale", counted)
    interrupt_at(monkeypatch, 3)
    assert [train(images, tmp_path / "broken", teacher).code for _ in range(4)] == [130, 130, 0, 0]
    assert len(calls) == 3 + 1
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert not list((tmp_path / "broken").rglob("*.npy"))


def test_a_teacher_that_has_changed_or_does_not_fit_is_refused(images, tmp_path, monkeypatch):
    named = f"teacher={tmp_path / 'ours'}"
    al.save_pretrained(small("hat-x2"), tmp_path / "ours")
    interrupt_at(monkeypatch, 3)
    assert train(images, tmp_path / "run", named).code == 130
    al.save_pretrained(small("hat-x2"), tmp_path / "ours")
    assert "other images or labels" in train(images, tmp_path / "run", named).err
    assert "enlarges by 4, not by 2" in train(images, tmp_path / "other", "teacher=mlaan-x4").err
    assert "needs a teacher" in run(*command(images, tmp_path / "other"), "--unpaired", images).err
