"""`upscale` on images in memory: kinds of image, tiles, memory and precision."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torch.testing import assert_close

import attnlayers as al
from attnlayers.analysis.metrics import psnr
from attnlayers.analysis.protocol import Protocol
from attnlayers.imaging.bicubic import crop_to_multiple
from attnlayers.imaging.datasets import find_set
from attnlayers.imaging.pixels import to_float, with_channels
from attnlayers.imaging.reading import read_colours
from attnlayers.imaging.upscaling.tiles import blended_bands, with_tile
from attnlayers.models.image_model import Tiling
from attnlayers.ops.backends.native import library

from ..helpers import noise, randomise, small


@pytest.fixture(scope="module")
def mlaan():
    return al.from_pretrained("mlaan-x4")


def pairs(folder):
    for original, supplied in find_set(folder, 4).supplied.items():
        yield read_colours(supplied), with_channels(crop_to_multiple(to_float(read_colours(original)), 4), 3)


def score(output, truth):
    return psnr(with_channels(to_float(output), 3), truth, 4)


def test_a_small_tensor_gives_the_networks_output_clamped(mlaan):
    images = torch.rand(2, 3, 13, 20)
    with torch.no_grad():
        assert_close(al.upscale(mlaan, images), mlaan(images).clamp(0, 1))


@pytest.mark.parametrize("in_chans", [1, 3])
@pytest.mark.parametrize(
    ("image", "shape"),
    [
        (torch.zeros(3, 5, 7, dtype=torch.uint8), (3, 10, 14)),
        (torch.zeros(2, 1, 5, 7, dtype=torch.bfloat16), (2, 1, 10, 14)),
        (torch.zeros(4, 1, 1, dtype=torch.float64, requires_grad=True), (4, 2, 2)),
        (noise(5, 7)[::-1, :, ::-1], (10, 14, 3)),
        (noise(5, 7, 2, np.uint16), (10, 14, 2)),
        (np.zeros((5, 7), np.float32), (10, 14)),
    ],
)
def test_the_same_kind_comes_back(image, shape, in_chans):
    result = al.upscale(small("mlaan-x2", in_chans=in_chans), image)
    assert (type(result), result.dtype, result.shape) == (type(image), image.dtype, shape)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(mode, mode) for mode in ("RGB", "RGBA", "L", "LA", "I;16")] + [("P", "RGB"), ("1", "L"), ("CMYK", "RGB")],
)
def test_pil_images(mode, expected):
    result = al.upscale(small("mlaan-x2"), Image.new(mode, (7, 5)))
    assert (result.mode, result.size) == (expected, (14, 10))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((4, 4, 3), 200.0), r"in \[0, 1\]"),
        (np.full((4, 4, 3), np.nan), r"in \[0, 1\]"),
        (np.zeros((4, 4, 3), np.int64), "uint8 or uint16"),
        (np.zeros((3, 40, 40), np.uint8), "the image has 40"),
        (np.zeros((0, 4, 3), np.uint8), "empty"),
    ],
)
def test_images_that_would_come_out_wrong_are_refused(image, message):
    with pytest.raises(ValueError, match=message):
        al.upscale(small("mlaan-x2"), image)


@settings(max_examples=100)
@given(*[st.integers(1, 70)] * 3, st.sampled_from([1, 4, 5]), st.integers(1, 3))
def test_blending_reproduces_a_pointwise_function_on_aligned_tiles(height, width, tile, multiple, scale):
    image, tiling = torch.rand(2, height, width), with_tile(Tiling(0, multiple, 12, 4, 0), max(tile, 6))

    def enlarge(rows, spans):
        for columns in spans:
            assert rows.start % multiple == columns.start % multiple == 0
            yield F.interpolate(image[None, :, rows, columns], scale_factor=scale)[0]

    bands = [band.clone() for _, band in blended_bands(enlarge, height, width, scale, tiling)]
    assert_close(torch.cat(bands, 1), F.interpolate(image[None], scale_factor=scale)[0])


def seam(tiled, whole):
    """The largest jump of the difference from one column to the next, where tiles of 96 meet or overlap."""
    jumps = np.abs(np.diff(tiled.astype(float) - whole, axis=1)).mean((0, 2))
    return max(jumps[4 * start - 1 : 4 * (start + 24)].max(initial=0) for start in (72, 144))


def test_tiles_of_96_cost_mlaan_little_and_leave_no_seam(mlaan, data):
    losses = []
    for image, truth in pairs(data / "bench/Set14"):
        whole, tiled = (al.upscale(mlaan, image, tile=tile, precision="float32") for tile in (1024, 96))
        losses.append(score(whole, truth) - score(tiled, truth))
        assert seam(tiled, whole) < 1.5
    assert fmean(losses) <= 0.03
    butted = np.hstack([al.upscale(mlaan, part, precision="float32") for part in np.hsplit(image, [96])])
    assert seam(butted, whole) > 1.5  # the measure does see a real one


def test_tiled_carn_is_within_one_level(data):
    model, image = al.from_pretrained(data / "weights/carn_m.pth"), read_colours(data / "bench/Set14/LRbicx4/zebra.png")
    whole, tiled = (al.upscale(model, image, tile=tile).astype(int) for tile in (1024, 96))
    assert np.abs(whole - tiled).max() <= 1


@pytest.mark.parametrize(
    ("name", "local"),  # without the parts that see the whole image, the overlap covers all that a pixel sees
    [("hat-x2", {"use_gate": False}), ("atd-light-x3", {"use_adr": False, "use_acmsa": False, "kernel_size": 3})],
)
def test_transformers_tile_without_a_seam(name, local, monkeypatch):
    model, image = small(name, **local), torch.rand(3, 150, 100)
    whole = al.upscale(model, image)
    assert (al.upscale(model, image, tile=64) - whole).abs().max() < 1e-3
    butted = model.tiling()._replace(overlap=1, margin=0)
    monkeypatch.setattr(model, "tiling", lambda: butted)
    assert (al.upscale(model, image, tile=64) - whole).abs().max() > 0.02  # the measure does see a seam


@pytest.mark.parametrize("name", ["mlaan-x4", "weights/carn_m.pth"])
@pytest.mark.slow
def test_bf16_costs_little_and_does_not_band(name, data, monkeypatch):
    if library.active is not None and not library.active.instruction_set.has_bf16:
        monkeypatch.setattr(library, "active", None)  # these kernels would stay in float32
    model = al.from_pretrained(data / name if "/" in name else name)
    losses = [
        score(al.upscale(model, image, precision="float32"), truth)
        - score(al.upscale(model, image, precision="bf16"), truth)
        for image, truth in pairs(data / "bench/Set5")
    ]
    assert fmean(losses) <= 0.02
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (16, 256, 3))
    exact, rough = (al.upscale(model, ramp, precision=each).astype(int) for each in ("float32", "bf16"))
    assert np.abs(exact - rough).max() <= 1
    assert len(np.unique(rough[32, :, 1])) >= 254


def test_only_8_bit_images_get_bf16_by_default(monkeypatch):
    monkeypatch.setattr("attnlayers.imaging.upscaling.runner._bf16_is_faster", lambda device: True)
    model, seen = small("mlaan-x2"), []
    model.register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    for image in (noise(4, 4), noise(4, 4, 3, np.uint16), torch.rand(3, 4, 4)):
        al.upscale(model, image)
    assert seen == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_a_model_in_another_dtype_is_used_as_it_is(name, dtype):
    model, image = small(name), noise(6, 6)
    expected = al.upscale(model, image, precision="float32").astype(int)
    assert np.abs(al.upscale(model.to(dtype), image) - expected).mean() < 1


def test_the_ensemble_commutes_with_rotation():
    model, image = randomise(small("mlaan-x2"), 0.05), torch.rand(3, 6, 9)
    turned = al.upscale(model, image.rot90(1, (1, 2)), ensemble=True)
    assert_close(turned, al.upscale(model, image, ensemble=True).rot90(1, (1, 2)))


def test_a_white_disc_on_transparent_black_has_no_rim(mlaan):
    distance = np.hypot(*(np.mgrid[:48, :48] - 23.5))
    disc = np.repeat(((distance < 14) * 255).astype(np.uint8)[..., None], 4, -1)
    result = al.upscale(mlaan, disc)
    assert result[result[..., 3] > 0][:, :3].min() >= 252
    assert (result[70:120, 70:120, 3] == 255).all()
    assert not result[:24, :, 3].any()


def test_a_memory_budget_shrinks_the_tiles_and_says_so():
    model, image = small("mlaan-x2"), noise(150, 150)
    with pytest.warns(UserWarning, match="using tiles of"):
        assert al.upscale(model, image, memory=15_000_000).shape == (300, 300, 3)
    with pytest.raises(MemoryError, match="even for the smallest tiles"):
        al.upscale(model, image, memory=100_000)


def test_running_out_of_memory_retries_and_any_other_error_surfaces():
    model, image, error = small("mlaan-x2"), noise(100, 100), torch.OutOfMemoryError("CUDA out of memory")

    def fail_if_large(module, inputs):
        if inputs[0].shape[-1] > 60:
            raise error

    model.register_forward_pre_hook(fail_if_large)
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert (al.upscale(model, image) == al.upscale(model, image, tile=52)).all()
    error = RuntimeError("something else")
    with pytest.raises(RuntimeError, match="something else"):
        al.upscale(model, image)


def test_threads_do_not_mix_their_images():
    model, images = small("mlaan-x2"), [noise(70, 50 + seed, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda image: al.upscale(model, image, tile=32), images))
    assert all(
        (result == al.upscale(model, image, tile=32)).all() for result, image in zip(together, images, strict=True)
    )


def test_a_model_in_training_mode_is_run_in_eval_mode_and_left_alone():
    model, image = small("hat-x2", drop_path=0.9).train(), torch.rand(3, 8, 8)
    result = al.upscale(model, image)
    assert model.training
    assert result.equal(al.upscale(model.eval(), image))


class Tiled(torch.nn.Upsample):
    def __init__(self, *tiling):
        super().__init__(scale_factor=2)
        self.tiling = lambda: al.Tiling(*tiling)


@pytest.mark.parametrize(("overlap", "margin"), [(0, 0), (0, 2), (4, 2)])
def test_tiles_need_no_overlap_and_no_blending(overlap, margin):
    image = noise(21, 30)
    assert (al.upscale(Tiled(8, 1, overlap, margin, 10), image) == image.repeat(2, 0).repeat(2, 1)).all()


@pytest.mark.parametrize("tiling", [(8, 0, 2, 0, 10), (8, 1, -2, 0, 10), (8, 1, 4, 3, 10), (8, 1, 2.5, 0, 10)])
def test_an_impossible_tiling_is_refused(tiling):
    with pytest.raises(ValueError, match="a Tiling's"):
        al.upscale(Tiled(*tiling), noise(21, 30))


def test_a_pil_image_of_32_bits_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match='convert it to "L" or to "I;16"'):
        al.upscale(small("mlaan-x2"), Image.new("I", (8, 8), 200))


@pytest.mark.parametrize("name", ["mlaan-x2-real", "mlaan-x4-real"])
def test_the_default_models_keep_a_flat_colour_up_to_its_border(name):
    colours = np.array([(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 255), (30, 90, 200), (128, 128, 128)])
    flat = torch.from_numpy(colours.astype(np.uint8))[:, :, None, None].expand(-1, -1, 9, 13)
    enlarged = al.upscale(al.from_pretrained(name), flat, precision="float32")
    assert (enlarged.int() - flat[:, :, :1, :1]).abs().max() <= 2


@pytest.mark.parametrize("name", ["mlaan-x2-real", "mlaan-x4-real"])
@pytest.mark.parametrize(("bar", "font_size"), [("red", 11), ("dodgerblue", 16)])
def test_the_default_models_do_not_tint_black_text_beside_a_coloured_bar(name, bar, font_size):
    image, net = Image.new("RGB", (120, 64), "white"), al.from_pretrained(name)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 120, 12), bar)
    draw.text((4, 20), "Pack my box with\nfive dozen 7890", "black", font_size=font_size)
    text = np.asarray(al.upscale(net, image, precision="float32"))[18 * net.scale :]
    assert text.min() < 64
    assert np.ptp(text, axis=2).max() <= 8


def test_only_upscale_extends_the_border_and_only_for_the_real_degradation(mlaan):
    real, image = al.from_pretrained("mlaan-x4-real"), torch.rand(3, 9, 13)
    with torch.no_grad():
        mirrored = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (2, 2), (2, 2)], "symmetric"))
        extended = real(mirrored[None])[0, :, 8:-8, 8:-8]
        assert_close(al.upscale(real, image), extended.clamp(0, 1), rtol=0, atol=1e-4)
        assert_close(Protocol().restore(real, image, 4), real(image[None])[0], rtol=0, atol=1e-4)
        assert_close(al.upscale(mlaan, image), mlaan(image[None])[0].clamp(0, 1), rtol=0, atol=1e-4)
