from inspect import signature

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al

from ..helpers import randomise, small
from ..reference import carn, mlaan

FAMILIES = ["mlaan", "mlaan-softmax", "hat", "atd", "atd-light", "carn", "carn-m", "swinir"]
every_family = pytest.mark.parametrize("family", FAMILIES)
PARAMETERS = {
    "mlaan-x4": 748_336,
    "hat-s-x4": 9_621_183,
    "hat-x4": 20_772_507,
    "hat-l-x4": 40_846_575,
    "atd-light-x4": 768_792,
    "atd-x4": 20_260_929,
    "carn-x4": 1_591_939,
    "carn-m-x2": 414_787,
}


def parameters(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_parameter_counts(name, count):
    assert parameters(al.create_model(name, device="meta")) == count


@pytest.mark.parametrize("name", al.list_models("*-x?"))
def test_every_variant_enlarges_by_its_scale_and_is_rebuilt_by_its_settings(name):
    model, scale = small(name), int(name[-1])
    assert model(torch.rand(2, 3, 5, 7)).shape == (2, 3, 5 * scale, 7 * scale)
    assert model.scale == scale
    assert sorted(model.settings) == sorted(signature(type(model)).parameters.keys() - {"device", "dtype"})
    assert type(model)(**model.settings).settings == model.settings


@every_family
@pytest.mark.parametrize(("in_chans", "scale"), [(1, 1), (3, 1), (1, 3)])
def test_every_size_from_one_pixel(family, in_chans, scale):
    model = small(f"{family}-x2", in_chans=in_chans, scale=scale)
    for height, width in [(1, 1), (1, 9), (2, 3), (5, 1), (4, 8)]:
        out = model(torch.rand(1, in_chans, height, width))
        assert out.shape == (1, in_chans, height * scale, width * scale)
        assert out.isfinite().all()


@pytest.mark.parametrize("kernel", ["additive", "softmax", "none"])
def test_mlaan_equals_its_oracle(kernel):
    model, image = randomise(small("mlaan-x3", kernel=kernel).double(), 0.1), torch.rand(2, 3, 9, 6).double()
    expected = mlaan.mlaan(model.state_dict(), image, 3, depth=2, kernel=kernel, window_size=4, num_heads=4)
    assert_close(model(image), expected)


@pytest.mark.parametrize("settings", [{}, {"local_cascade": False}, {"global_cascade": False}])
@pytest.mark.parametrize("name", ["carn-x4", "carn-m-x4"])
def test_one_carn_equals_its_oracle_at_every_scale(name, settings):
    model, image = randomise(small(name, **settings).double(), 0.1), torch.rand(2, 3, 9, 6).double()
    for scale in (2, 3, 4):
        assert_close(model(image, scale), carn.carn(model.state_dict(), image, scale))


@pytest.mark.parametrize(
    ("name", "setting"),
    [("hat-x2", f"use_{part}") for part in ("cab", "gate", "ocab")]
    + [("atd-x2", f"use_{part}") for part in ("tdca", "adr", "acmsa")],
)
def test_an_ablation_removes_parameters_and_trains_the_rest(name, setting):
    model = small(name, **{setting: False})
    model(torch.rand(1, 3, 6, 6)).sum().backward()
    assert parameters(model) < parameters(small(name))
    assert all(p.grad is not None for p in model.parameters())


def test_drop_path_rises_over_all_of_hats_blocks():
    model = small("hat-x2", depths=[2, 3], drop_path=0.4)
    rates = [block.drop_path.drop_prob for group in model.groups for block in group.blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


@every_family
def test_activation_checkpointing_keeps_far_less_and_changes_no_gradient(family):
    depth = {"mlaan": {"depth": 6}, "carn": {"dim": 32}}.get(family.split("-")[0], {"depths": [6], "dim": 64})
    model, image = small(f"{family}-x2", scale=1, **depth).train(), torch.rand(2, 3, 16, 16)

    def step():
        kept = {}

        def keep(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(image).square().mean()
        return sum(kept.values()), torch.autograd.grad(loss, list(model.parameters()))

    everything, expected = step()
    model.set_grad_checkpointing()
    little, actual = step()
    assert little < everything / 3
    assert_close(actual, expected)


@every_family
def test_pixels_stay_in_float32_under_autocast(family):
    with torch.autocast("cpu", torch.bfloat16):
        assert small(f"{family}-x2")(torch.rand(1, 3, 4, 4)).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: al.create_model("mlan-x4"), "did you mean 'mlaan-x4'"),
        (lambda: al.create_model("mlaan-x4", dept=3), "did you mean 'depth'"),
        (lambda: al.create_model("mlaan-x4", kernel="aditive"), "did you mean 'additive'"),
        (lambda: al.create_model("mlaan-x4", head_split=(1, 1, 1)), "use 2 or 4"),
        (lambda: al.create_model("hat-x4", depths=6), "depths must list"),
        (lambda: al.create_model("carn-x4", scales=[2, 3]), "not among this model's scales"),
        (lambda: small("mlaan-x2")(torch.rand(3, 4, 4)), r"\(B, 3, H, W\)"),
        (lambda: small("mlaan-x2")(torch.zeros(1, 3, 4, 4, dtype=torch.uint8)), "floating-point"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
