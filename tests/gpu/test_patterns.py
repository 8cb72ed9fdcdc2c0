"""Every pattern of `ops.attention` on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops

from ..ops.patterns import EXAMPLES, check_pattern, example, random_groups, random_mask
from .test_cuda import DEVICE, DTYPES, IS_REHEARSAL, _fused_and_exact, pytestmark, waiting_is_an_error

__all__ = ["_fused_and_exact", "pytestmark"]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize(("masked", "value_width"), [(False, 12), (True, 20)])
@pytest.mark.usefixtures("_fused_and_exact")
def test_on_sdpa(name, masked, value_width, dtype):
    check_pattern("sdpa", dtype, *example(name, masked, value_width), DEVICE)


@every_dtype
@pytest.mark.parametrize("pattern", [ops.Tiles(4, 4, dilation=2), ops.Sliding(3, 2)], ids=str)
@pytest.mark.usefixtures("_fused_and_exact")
def test_groups_that_share_their_bias(pattern, dtype):
    table = torch.randn(ops.table_rows(pattern), 2)
    check_pattern("sdpa", dtype, pattern, torch.randn(3, 2, 16, 24, 2, 12), table, None, DEVICE)


@every_dtype
@pytest.mark.parametrize("name", ["rectangles", "overlapping"])
@pytest.mark.parametrize("backend", ["sdpa"] if IS_REHEARSAL else ["sdpa", "triton"])
@pytest.mark.usefixtures("_fused_and_exact")
def test_a_head_without_any_key(backend, name, dtype):
    neighbourhood, maps, table, _ = example(name, masked=False)
    table[:, 1] = -torch.inf
    check_pattern(backend, dtype, neighbourhood, maps, table, None, DEVICE)


@pytest.mark.parametrize(("name", "masked"), [("sliding", True), ("groups", True), ("rectangles", False)])
def test_compiled(name, masked):
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend="eager" if IS_REHEARSAL else "inductor")
    check_pattern("sdpa", torch.bfloat16, *example(name, masked), DEVICE, compiled)


@pytest.mark.usefixtures("_fused_and_exact")
def test_more_groups_with_a_bias_each_than_a_grid_axis_holds():
    layer, x = al.WindowAttention(8, window_size=2, device=DEVICE), torch.randn(1, 8, 600, 600, device=DEVICE)
    mask = torch.rand(1, 600, 600, device=DEVICE) < 0.7
    assert_close(layer(x, mask=mask)[..., -4:, :], layer(x[..., -4:, :], mask=mask[:, -4:]))


def test_a_second_call_never_waits_for_the_device():
    groups = ops.Groups(*(x.to(DEVICE) for x in vars(random_groups(256, 20, 9, "shared")).values()))
    q, k, v = torch.randn(3, 1, 16, 16, 2, 8, device=DEVICE, requires_grad=True)
    table, mask = torch.randn(25, 2, device=DEVICE, requires_grad=True), random_mask(1, 16, 16).to(DEVICE)

    def attend():
        return sum(ops.attention(q, k, v, each, table, mask=mask) for each in (groups, ops.Sliding(3)))

    expected = attend()
    with waiting_is_an_error():
        actual = attend()
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "layer", [al.MLAW, al.EAA, al.LinearAttention, al.TransposedAttention, al.SelfAttention, al.OCA]
)
def test_a_masked_layer_under_autocast_gives_what_the_cpu_gives(layer):
    layer, x, mask = layer(32), torch.randn(2, 32, 40, 50), random_mask(2, 40, 50)
    expected = layer(x, mask=mask)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = layer.to(DEVICE)(x.to(DEVICE), mask=mask.to(DEVICE))
    assert (actual.cpu() - expected).norm() < 0.05 * expected.norm()
