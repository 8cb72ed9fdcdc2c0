"""`train` from Python, with anyone's model and loss."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import attnlayers as al
from attnlayers.training.checkpoint import CHECKPOINT
from attnlayers.training.recipe import load_recipe
from attnlayers.training.restoration.losses.adversary import Discriminator
from attnlayers.training.restoration.losses.functions import PIXEL_LOSSES, Perceptual
from attnlayers.training.restoration.sources.folder.degradation import degrade_image

from ...models.own import Net, UNet
from .runs import TINY, assert_same_run, interrupt_at, train

GAN = ["loss={l1=1, perceptual=0.1, adversarial=0.1}", "perceptual.model=test_resnet", "discriminator.width=4"]


@pytest.mark.parametrize("make", [Net, UNet])
def test_any_module_trains_and_resumes_and_the_original_stays(make, images, tmp_path, monkeypatch, capsys):
    model = make()
    before, stream = {key: x.clone() for key, x in model.state_dict().items()}, torch.get_rng_state()

    def run(out, model=model):
        return al.train(
            TINY, images, tmp_path / out, model=model, overrides={"data.patch": 8, "keep": "last"}, quiet=True
        )

    whole = run("whole")
    assert (type(whole), whole.training, capsys.readouterr().err) == (make, False, "")
    assert all(parameter.requires_grad for parameter in whole.parameters())
    assert not any(a.equal(b) for a, b in zip(whole.parameters(), model.parameters(), strict=True) if a.ndim == 4)
    assert_close((model.state_dict(), torch.get_rng_state()), (before, stream), rtol=0, atol=0)
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    with pytest.raises(ValueError, match="another model"):
        run("broken", Net(width=12))
    assert_close(run("broken").state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert (tmp_path / "whole/model/config.json").exists() == (make is Net)


def test_a_callable_replaces_the_recipes_loss(images, tmp_path):
    al.train(TINY, images, tmp_path / "named", overrides={"loss": "charbonnier", "keep": "last"})
    al.train(TINY, images, tmp_path / "own", loss=lambda x, y: ((x - y).square() + 1e-3**2).sqrt().mean())
    assert_same_run(tmp_path / "named", tmp_path / "own")
    with pytest.raises(ValueError, match="another loss"):
        al.train(TINY, images, tmp_path / "own", loss=F.mse_loss)
    with pytest.raises(ValueError, match="one number"):
        al.train(TINY, images, tmp_path / "bad", loss=lambda x, y: x - y)


def test_a_table_is_the_weighted_sum(images, tmp_path):
    table = {"fourier": 0.25, "l1": 2.0, "l2": 0}
    al.train(TINY, images, tmp_path / "table", overrides={"loss": table, "finish.fraction": 0, "keep": "last"})
    own = lambda x, y: 2 * F.l1_loss(x, y) + PIXEL_LOSSES["fourier"](x, y) / 4  # noqa: E731
    al.train(TINY, images, tmp_path / "own", overrides={"finish.fraction": 0}, loss=own)
    assert_same_run(tmp_path / "table", tmp_path / "own", 1e-5)


def test_the_pixel_losses_have_their_textbook_values():
    x, y = torch.rand(2, 2, 3, 6, 8, dtype=torch.float64)
    error = (x - y).numpy()
    spectrum = np.fft.rfft2(error) / math.sqrt(48)
    luma = np.einsum("bchw,c->bhw", error, [0.299, 0.587, 0.114])[:, None]
    amplitudes = [np.abs(np.fft.rfft2(each.numpy())) / math.sqrt(48) for each in (x, y)]
    expected = {
        "amplitude": np.sqrt(((amplitudes[0] - amplitudes[1]) ** 2).mean((1, 2, 3))).mean(),
        "chroma": np.sqrt(((error - luma) ** 2).mean((1, 2, 3))).mean(),
        "l1": np.abs(error).mean(),
        "l2": np.sqrt((error**2).mean((1, 2, 3))).mean(),
        "charbonnier": np.hypot(error, 1e-3).mean(),
        "fourier": (np.abs(spectrum.real) + np.abs(spectrum.imag)).mean() / 2,
    }
    assert {name: float(loss(x, y)) for name, loss in PIXEL_LOSSES.items()} == pytest.approx(expected)


def test_the_amplitude_loss_prefers_other_texture_to_blur_and_blur_to_a_grid():
    target, texture = torch.randn(2, 1, 1, 32, 32)
    blur, grid = torch.zeros_like(target, requires_grad=True), torch.randn(4, 4).tile(1, 1, 8, 8)
    losses = [PIXEL_LOSSES["amplitude"](each, target) for each in (texture, blur, grid)]
    assert losses[0] < losses[1] < losses[2]
    assert torch.autograd.grad(losses[1], blur)[0].isfinite().all()


def test_the_perceptual_loss_grows_with_the_error_and_takes_grey(untrained_timm):
    loss, target, error = Perceptual("test_resnet"), torch.rand(2, 1, 32, 32), torch.randn(2, 1, 32, 32)
    none, little, much = (float(loss(target + size * error, target)) for size in (0, 0.01, 0.1))
    assert 0 == none < little < much


def test_the_discriminators_hidden_weights_have_a_spectral_norm_of_one():
    discriminator = Discriminator(3, 4)
    norms = [torch.linalg.matrix_norm(conv.weight.flatten(1), 2) for conv in (*discriminator.down, *discriminator.up)]
    assert_close(torch.stack(norms), torch.ones(6), rtol=0, atol=0.1)
    assert discriminator(torch.rand(2, 3, 13, 9)).shape == (2, 1, 13, 9)


def test_adversarial_training_resumes_bit_for_bit_and_keeps_its_last_weights(
    images, tmp_path, monkeypatch, untrained_timm
):
    settings = [*GAN, "finish.fraction=0", "optimizer.lr=3e-2"]
    assert "holds the weights of step 6" in train(images, tmp_path / "whole", *settings).err
    interrupt_at(monkeypatch, 3)
    train(images, tmp_path / "broken", *settings)
    key = "adversary/model/tail.weight"
    early = load_file(tmp_path / "broken" / CHECKPOINT)[key].clone()
    assert "Resuming at step 2" in train(images, tmp_path / "broken", *settings).err
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert not early.equal(load_file(tmp_path / "broken" / CHECKPOINT)[key])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss": {"ssim": 1}}, "unknown loss 'ssim'"),
        ({"loss": {"l1": 0}}, "above 0"),
        ({"noise.level": [1, 2]}, "needs data.degradation"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        load_recipe("finetune", overrides)


def test_the_noise_degradation_adds_independent_noise_of_the_level_asked_for():
    mix = load_recipe("finetune", {"data.degradation": "noise", "noise.level": [15, 15]}).mix
    for seed in range(4):
        noise = 255 * (degrade_image(torch.full((3, 64, 64), 0.5), 1, mix, np.random.default_rng(seed)) - 0.5)
        assert_close(noise.flatten(1).cov(), 15**2 * torch.eye(3), rtol=0, atol=20)


@pytest.mark.parametrize("name", ["noise", "jpeg"])
def test_restoration_at_scale_1_improves_on_its_input_and_is_inherited(name, images, tmp_path):
    settings = ["settings.scale=1", "settings.dim=16", "steps=60", "validate_every=30", "data.batch=4", "data.patch=16"]
    result = train(images, tmp_path / "run", *settings, f"data.degradation={name}", "finish.fraction=0")
    unrestored, best = (float(result.err.split(word)[1].split()[0]) for word in ("PSNR: bicubic ", ", best "))
    assert best > unrestored + 0.05
    assert (
        f"the {name} degradation"
        in train(images, tmp_path / "next", *settings[:2], f"init={tmp_path / 'run/model'}").err
    )
