import numpy as np
import pytest
from torch.testing import assert_close

from attnlayers.devices import CPU
from attnlayers.imaging.bicubic import quantise, reduce
from attnlayers.training.degradation_schemas import RealMix
from attnlayers.training.restoration.arguments import Folders
from attnlayers.training.restoration.sources.folder import store
from attnlayers.training.restoration.sources.folder.batches import Batches
from attnlayers.training.restoration.sources.folder.images import Images
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.restoration.sources.folder.source import centres
from attnlayers.training.schemas import Data

from ...helpers import noise, write


def checked(folder, scale=2, validation=None, patch=8, skip_small=False):
    images = Images(Folders(folder, validation=validation), [scale], store.Store(folder / ".cache"))
    images.check(patch, skip_small)
    return images


def batch(images, settings, mix=None, rank=0, processes=1):
    return Batches(Sampler(images, 0, mix), 3, CPU, rank, processes).one(settings, 7)


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_an_input_patch_is_the_reduction_of_its_target(scale, tmp_path):
    write(tmp_path / "a.png", noise(8 * scale, 8 * scale))
    settings = Data(patch=8, batch=16, draws=2, permute_colours=True)
    inputs, targets = batch(checked(tmp_path, scale), settings)
    assert_close(inputs, quantise(reduce(targets, scale)))
    assert len(targets.unique(dim=0)) > 8


@pytest.mark.parametrize(
    ("original", "supplied"),
    [
        ("HR/a.png", "LR_bicubic/X2/ax2.png"),
        ("hr/a.png", "lr/a.tif"),
        ("GTmod12/a.png", "LRbicx2/a.png"),
        ("DIV2K/DIV2K_train_HR/0001.png", "DIV2K/DIV2K_train_LR_bicubic/X2/0001x2.png"),
        ("DIV2K_train_HR_sub/0001_s001.png", "DIV2K_train_LR_bicubic/X2_sub/0001_s001.png"),
    ],
)
def test_supplied_inputs_are_used_and_line_up(original, supplied, tmp_path):
    small = noise(20, 25)
    write(tmp_path / original, small.repeat(2, 0).repeat(2, 1))
    write(tmp_path / supplied, small)
    images, settings = checked(tmp_path), Data(patch=8, draws=2, permute_colours=True)
    assert list(images.training) == [tmp_path / original]
    for inputs, targets in [batch(images, settings), *((x.input, x.reference.image) for x in centres(images, 3, 2))]:
        assert inputs.equal(targets[..., ::2, ::2])


@pytest.mark.parametrize("mix", [None, RealMix(blur=0.5, noise=0.5, webp=0.3)])
def test_a_sample_does_not_depend_on_the_rest_of_its_batch(mix, tmp_path):
    write(tmp_path / "a.png", noise(50, 60))
    write(tmp_path / "b.png", noise(40, 40, 1, np.uint16))
    images, settings = checked(tmp_path), Data(patch=8, batch=24)

    def samples(*share):
        pairs = zip(*batch(images, settings, mix, *share), strict=True)
        return [image.numpy().tobytes() + target.numpy().tobytes() for image, target in pairs]

    assert sorted(samples()) == sorted(samples(0, 2) + samples(1, 2))


@pytest.mark.parametrize("has_inputs", [False, True])
def test_grey_and_flat_patches_have_their_shares_and_still_pair_up(has_inputs, tmp_path):
    write(tmp_path / "HR/a.png", (small := noise(8, 8)).repeat(2, 0).repeat(2, 1))
    if has_inputs:
        write(tmp_path / "LR/a.png", small)
    images = checked(tmp_path if has_inputs else tmp_path / "HR")
    inputs, targets = batch(images, Data(patch=8, batch=400, grey=0.25, flat=0.5))
    assert_close(inputs, targets[..., ::2, ::2] if has_inputs else quantise(reduce(targets, 2)))
    is_grey = (targets == targets[:, :1]).flatten(1).all(1)
    spread = (targets.amax((2, 3)) - targets.amin((2, 3))).amax(1)
    shares = [each.float().mean().item() for each in (is_grey, spread <= 0.1, spread == 0)]
    assert shares == pytest.approx([0.25, 0.5, 0.25], abs=0.06)


def test_validation_images_are_not_trained_on(tmp_path):
    for index in range(20):
        write(tmp_path / ("val" if index < 3 else "") / f"{index}.png", noise(16, 16))
    for folder, counts in [(None, (18, 2)), (tmp_path / "val", (17, 3))]:
        images = checked(tmp_path, validation=folder)
        assert (len(images.training), len(images.held_out)) == counts
        assert not images.training.keys() & images.held_out.keys()


def test_every_fault_is_named(tmp_path):
    sides = {"HR/good": 20, "LR/good": 10, "HR/alone": 20, "LR/stray": 10, "HR/scaled": 20, "LR/scaled": 5}
    for name, side in (sides | {"HR/tiny": 8, "LR/tiny": 4, "HR/cut": 20, "LR/cut": 10}).items():
        write(tmp_path / f"{name}.png", noise(side, side))
    (tmp_path / "LR/cut.png").write_bytes((tmp_path / "LR/cut.png").read_bytes()[:-60])
    expected = ["alone.png: has no input", "stray.png: has no original", "cut.png: cannot read", "scaled.png: is 5x5"]
    for skip_small, messages in [(False, [*expected, "tiny.png: 8x8 is too small"]), (True, expected)]:
        problems = checked(tmp_path, skip_small=skip_small).problems
        assert [message in problem for message, problem in zip(messages, problems, strict=True)] == [True] * len(
            messages
        )


def test_large_images_are_decoded_once_and_small_ones_of_a_huge_set_on_use(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_FEW_FILES", 1)
    monkeypatch.setattr(store, "_SMALL_PIXELS", 500)
    large, small = write(tmp_path / "a.png", noise(30, 30)), write(tmp_path / "b.png", noise(20, 20))
    assert (checked(tmp_path).store.pixels(small) == noise(20, 20)).all()
    assert len(list(tmp_path.glob(".cache/*.npy"))) == 1
    monkeypatch.delattr(store, "read_bands")
    assert (checked(tmp_path).store.pixels(large) == noise(30, 30)).all()


def test_detail_prefers_fine_texture_and_edges_prefer_outlines(tmp_path):
    write(tmp_path / "data/texture.png", noise(64, 64) // 2 + 64)
    write(tmp_path / "data/outlines.png", (np.indices((64, 64, 1)) // 16).sum(0).astype(np.uint8) % 2 * 255)
    images = checked(tmp_path, 4)
    detail, edges = (batch(images, Data(patch=8, batch=8, draws=20, prefer=x))[1] for x in ("detail", "edges"))
    assert (detail.amin((1, 2, 3)) > 0).all()
    assert (edges.amin((1, 2, 3)) == 0).all()
