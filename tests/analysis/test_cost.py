import pytest
import torch
from torch import nn

import attnlayers as al

from ..helpers import small


@pytest.mark.parametrize(("name", "published"), [("carn-x4", 90.9e9), ("carn-m-x4", 32.5e9)])
def test_carn_costs_what_its_paper_says(name, published):
    assert al.count_cost(al.create_model(name), (1, 3, 180, 320)).multiply_adds == pytest.approx(published, rel=0.02)


def test_fused_attention_counts_for_a_layer_on_the_cpu_which_is_left_alone():
    layer = al.WindowAttention(64, window_size=8).bfloat16()
    cost = al.count_cost(layer, (2, 64, 4096, 4096))
    assert cost == (4 * 64 * 65 + 15**2 * 4, 2 * 4096**2 * (4 * 64**2 + 2 * 64 * 8**2))
    assert all(p.is_cpu and p.dtype == torch.bfloat16 for p in layer.parameters())


def test_other_peoples_modules_several_inputs_and_keywords():
    assert al.count_cost(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), (1, 2, 7, 7)) == (76 + 8, 72 * 25)
    assert al.count_cost(al.ADR(8), (64, 8), (1, 6, 64), (1, 8, 2, 3)).multiply_adds == 6 * 64 * 8
    carn = small("carn-x4")
    assert al.count_cost(carn, (1, 3, 8, 8), scale=2) == al.count_cost(small("carn-x2"), (1, 3, 8, 8))


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "lagan"])
def test_every_family(name):
    one, two = (al.count_cost(small(name).train(), (batch, 3, 30, 21)) for batch in (1, 2))
    assert two.multiply_adds == pytest.approx(2 * one.multiply_adds, rel=0.01)
    assert one.multiply_adds > one.parameters == two.parameters


@pytest.mark.parametrize("shapes", [(), (64, 64), ((1, 8, 0, 4),)])
def test_a_wrong_shape_is_named(shapes):
    with pytest.raises(ValueError, match="shape"):
        al.count_cost(al.EAA(8), *shapes)


def test_a_module_that_stores_what_it_computes_is_left_as_it_is():
    class Caching(nn.Conv2d):
        def forward(self, x):
            self.offset = self.offset.type_as(x)
            self.calls.append(x.shape)
            return super().forward(x) + self.offset

    module = Caching(3, 3, 1)
    module.offset, module.calls = torch.ones(1), []
    assert al.count_cost(module, (1, 3, 4, 4)).multiply_adds == 9 * 16
    assert (module.offset.is_cpu, module.calls) == (True, [])
