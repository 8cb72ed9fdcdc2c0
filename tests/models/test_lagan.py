import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.card import model_card

from ..helpers import FIXTURES, small


@pytest.mark.parametrize("size", [None, (1, 1), (2, 90), (61, 13)])
@pytest.mark.parametrize("settings", [{}, {"padding": "replicate", "row_embeddings": 4}, {"padding": "noise"}], ids=str)
def test_samples_have_any_size(size, settings):
    images = small("lagan", in_chans=4, **settings).sample(2, size=size)
    assert images.shape == (2, 4, *(size or (17, 20)))
    assert 0 <= images.min() < images.max() <= 1


@pytest.mark.parametrize(
    ("padding", "row_embeddings", "varies"),
    [
        ("zeros", 0, [True, True]),
        ("replicate", 0, [True, True]),
        ("noise", 0, [False, False]),
        ("noise", 3, [True, False]),
    ],
)
def test_only_zeros_and_row_embeddings_tell_a_pixel_where_it_is(padding, row_embeddings, varies):
    model = small("lagan", padding=padding, row_embeddings=row_embeddings, instance_norm=False).double()
    image = model([torch.ones_like(z) for z in model.noise()])
    assert [image.diff(dim=axis).abs().max().item() > 1e-9 for axis in (2, 3)] == varies


def test_the_residual_scale_weighs_what_a_later_stage_adds():
    models = [small("lagan", residual_scale=scale).double() for scale in (0, 0.25, 1)]
    noise = models[0].noise()
    for model in models:
        model.load_state_dict(models[0].state_dict())
    nothing, quarter, whole = (model.features(noise) for model in models)
    assert not whole.allclose(nothing)
    assert_close(quarter, nothing.lerp(whole, 0.25))


def test_a_seed_decides_the_samples_whatever_the_count_and_the_mode():
    model = small("lagan").train()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    three = model.sample(3, seed=5)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.eval().sample(2, seed=5).equal(three[:2])
    assert not three[0].equal(three[1])
    assert not model.sample(seed=6).equal(three[:1])


def test_samples_of_a_batch_do_not_affect_each_other():
    model = small("lagan").double()
    first, second = model.noise(), model.noise()
    assert_close(model([torch.cat(pair) for pair in zip(first, second, strict=True)])[1:], model(second))


@pytest.mark.parametrize("after", [1, 2, 3])
@pytest.mark.parametrize(("attention", "layer"), [("linear", al.LinearAttention), ("self", al.SelfAttention)])
def test_attention_sits_where_it_is_asked_to_in_both_networks(attention, layer, after):
    model = small("lagan", attention=attention, attention_after=after)
    for sequence in (*model.stages, model.discriminator()):
        assert [index for index, part in enumerate(sequence) if isinstance(part, layer)] == [after]


def test_every_convolution_but_the_tail_has_a_spectral_norm_of_one():
    model = small("lagan").train()
    convs = [m for net in (model, model.discriminator()) for m in net.modules() if isinstance(m, nn.Conv2d)]
    assert len(convs) == 1 + 2 * 3 + 1 + 5
    for conv in (conv for conv in convs if conv is not model.tail):
        weight = [conv.normalised_weight() for _ in range(100)][-1]  # each use takes one step of the power method
        assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, abs=0.01)


def test_without_attention_the_discriminator_scores_patches_of_11_pixels():
    image = torch.rand(1, 3, 20, 30, requires_grad=True)
    scores = small("lagan", attention="none").discriminator()(image)
    scores[0, 0, 2, 3].backward()
    assert scores.shape == (1, 1, 10, 20)
    assert image.grad[0].any(0).nonzero()[[0, -1]].tolist() == [[2, 3], [12, 13]]


def test_a_new_stage_is_an_independent_copy_and_the_grown_model_saves(tmp_path):
    model = small("lagan")
    model.grow((30, 33), 0.25)
    assert_close(model.stages[2].state_dict(), model.stages[1].state_dict())
    assert not set(model.stages[2].parameters()) & set(model.stages[1].parameters())
    al.save_pretrained(model, tmp_path)
    loaded = al.from_pretrained(tmp_path)
    assert (loaded.size, loaded.amplitudes[2]) == ((30, 33), 0.25)
    assert loaded.sample(2, seed=0).equal(model.sample(2, seed=0))
    assert "net.sample" in model_card(loaded, "me/gan")


def test_format_1_still_computes_the_same():
    known = load_file(FIXTURES / "gan-checkpoint-v1/outputs.safetensors")
    model = al.from_pretrained(FIXTURES / "gan-checkpoint-v1/saved")
    assert_close(model([known["noise0"], known["noise1"]]), known["image"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small("lagan", attention="liner"), "did you mean 'linear'"),
        (lambda: small("lagan", attention_after=4), "from 1 to 3"),
        (lambda: small("lagan", sizes=[25, 50]), r"\(height, width\)"),
        (lambda: small("lagan").sample(size=(0, 5)), "each side"),
        (lambda: small("lagan")(torch.rand(2, 3, 9, 9)), "call sample"),
        (lambda: al.upscale(small("lagan"), torch.rand(3, 9, 9)), "does not enlarge"),
        (lambda: al.from_pretrained(FIXTURES / "gan-checkpoint-v1/saved", scale=2), "does not enlarge"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
