"""Every pattern of softmax attention, with masks and widths of its own, on every backend and under the tracers."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops
from attnlayers.ops.lists import as_lists, kept_lists

from ..helpers import Recorder, assert_near, gradients
from ..native.libraries import NAMES, load, needs_kernels, running_on
from ..reference import patterns as oracle
from .patterns import EXAMPLES, check_pattern, example, random_groups, random_mask, rows_of_table

every_backend = pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "sdpa", "reference"])
every_example = pytest.mark.parametrize("name", EXAMPLES)
sides, dilations = st.integers(1, 22), st.sampled_from([1, 2, 3, 25])


def draw_neighbourhood(draw, kind, batch, pixels):
    if kind == "tiles":
        height, width = (draw(st.sampled_from([4, None, 1, 3, 12])) for _ in range(2))
        shifts = (draw(st.integers(0, (side or 1) - 1)) for side in (height, width))
        return ops.Tiles(height, width, *shifts, dilation=draw(dilations))
    if kind == "sliding":
        return ops.Sliding(draw(st.sampled_from([7, 1, 3, 15])), draw(dilations.filter(lambda step: step < 25)))
    if kind == "overlapping":
        return ops.Overlapping(draw(st.sampled_from([8, 3])), draw(st.sampled_from([2, 0])))
    if kind == "categories":
        return ops.Categories(torch.randint(5, (batch, pixels)), draw(st.sampled_from([24, 5, 300])))
    queries, keys = draw(st.sampled_from([20, 1, 70])), draw(st.sampled_from([9, 1, 300]))
    return random_groups(pixels, queries, keys, draw(st.sampled_from(["own", "shared", None])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["tiles", "sliding", "overlapping", "categories", "groups", "cross"])
@pytest.mark.parametrize("backend", [*NAMES, "sdpa", "reference"])
def test_outputs_and_gradients_equal_the_definition(backend, kind, dtype):
    native, widths = backend in NAMES and load(backend), st.sampled_from([12, 1, 5, 35])

    @settings(max_examples=(16 if native else 10) if dtype == torch.float32 else 4)
    @given(st.data(), st.integers(1, 2), sides, sides, st.integers(1, 2), widths, widths, st.booleans(), st.booleans())
    def drawn(data, batch, height, width, heads, key_width, value_width, is_masked, is_biased):
        assume(dtype == torch.float32 or height * width * min(key_width, value_width) >= 100)  # few values can cancel
        torch.manual_seed(height * width)
        key_size = (data.draw(sides), data.draw(sides)) if kind == "cross" else (height, width)
        pattern = ops.WHOLE if kind == "cross" else draw_neighbourhood(data.draw, kind, batch, height * width)
        shapes = [(height, width, heads, key_width), (*key_size, heads, key_width), (*key_size, heads, value_width)]
        maps, rows = [torch.randn(batch, *shape) for shape in shapes], rows_of_table(pattern)
        table = torch.randn(rows, heads) if rows and is_biased else None
        mask = random_mask(batch, *key_size) if is_masked else None
        with running_on(backend, data.draw(st.integers(1, 3))) if native else nullcontext():
            check_pattern("native" if native else backend, dtype, pattern, maps, table, mask)

    drawn()


@every_example
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("backend", [*NAMES, "sdpa", "reference"])
def test_a_table_with_minus_infinity(backend, masked, name):
    with running_on(backend, 2) if backend in NAMES else nullcontext():
        check_pattern("native" if backend in NAMES else backend, torch.float32, *example(name, masked, value_width=20))


@pytest.mark.parametrize("instruction_set", NAMES)
def test_a_group_with_rows_that_is_shared_among_several_tasks(instruction_set):
    groups = ops.Groups(torch.randperm(1100)[None], torch.randint(1100, (1, 7)), torch.randint(-1, 11, (1100, 7)))
    with running_on(instruction_set, threads=2):
        check_pattern("native", torch.float32, groups, torch.randn(3, 2, 25, 44, 2, 4), torch.randn(11, 2), None)


@every_backend
@pytest.mark.parametrize("neighbourhood", [ops.Tiles(4, 4, 2, 2), ops.Sliding(3), ops.Overlapping(4, 1)], ids=str)
def test_a_forbidden_pair_has_no_weight_at_all(backend, neighbourhood):
    (q, k), v = torch.randn(2, 1, 8, 8, 2, 4), torch.zeros(1, 8, 8, 2, 4)
    table = torch.full((ops.table_rows(neighbourhood), 2), -torch.inf)
    table[len(table) // 2, 0] = 0  # in the first head a query sees itself alone, and in the second nothing
    v[0, 3, 3] = 1e37
    leaves = [x.requires_grad_() for x in (q, k, v, table)]
    with al.attention_backend(backend):
        out = ops.attention(q, k, v, neighbourhood, table)
    assert_close(out, v * torch.tensor([[1], [0]]), rtol=1e-5, atol=0)
    assert not any(x.count_nonzero() for x in torch.autograd.grad(out[..., 1, :].sum(), leaves))


@every_backend
@every_example
def test_masked_keys_may_hold_anything(backend, name):
    neighbourhood, (q, k, v), table, mask = example(name, masked=True)
    spoilt = [x.where(mask[..., None, None], torch.nan).requires_grad_() for x in (k, v)]
    with al.attention_backend(backend):
        actual = ops.attention(q.requires_grad_(), *spoilt, neighbourhood, table, mask=mask)
        assert actual.equal(ops.attention(q, k, v, neighbourhood, table, mask=mask))
    assert all(x.isfinite().all() for x in gradients(actual, [q, *spoilt]))


@every_backend
@pytest.mark.parametrize("name", ["rectangles", "sliding", "groups", "whole"])
def test_second_derivatives(backend, name):
    neighbourhood, maps, table, mask = example(name, masked=name != "rectangles", value_width=5)

    def of(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in (maps if table is None else [*maps, table])]
        out = function(*leaves[:3], neighbourhood, *leaves[3:], mask=mask)
        slopes = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    with al.attention_backend(backend):
        assert_near(of(ops.attention, torch.float32), of(oracle.attention, torch.float64), 1e-4)


@every_backend
@pytest.mark.parametrize("neighbourhood", [ops.Sliding(7, 2), ops.Tiles(4, 8, dilation=2), ops.WHOLE], ids=str)
def test_no_tensor_grows_faster_than_the_pixels(backend, neighbourhood):
    if backend == "reference" and neighbourhood == ops.WHOLE:
        pytest.skip("the reference builds all scores")

    def largest(side):
        q, v = torch.randn(1, side, side, 1, 8, requires_grad=True), torch.randn(1, side, side, 1, 4)
        with al.attention_backend(backend), Recorder() as recorder:
            ops.attention(q, q, v, neighbourhood, mask=random_mask(1, side, side)).sum().backward()
        return recorder.largest

    assert largest(64) <= 4 * largest(32)


@every_backend
def test_a_call_in_inference_mode_does_not_spoil_a_later_one(backend):
    q, window = torch.randn(1, 5, 31, 1, 4), ops.Sliding(3, 4)
    with al.attention_backend(backend):
        with torch.inference_mode():
            expected = ops.attention(q, q, q, window)
        actual = ops.attention(q.requires_grad_(), q, q, window)
    assert_near([actual, gradients(actual, [q])], [expected, gradients(oracle.attention(q, q, q, window), [q])], 1e-5)


class Attend(nn.Module):
    def __init__(self, neighbourhood, table):
        super().__init__()
        self.neighbourhood, self.table = neighbourhood, None if table is None else nn.Parameter(table)

    def forward(self, q, k, v, mask):
        return ops.attention(q, k, v, self.neighbourhood, self.table, mask=mask)


@pytest.mark.parametrize("name", ["dilated", "sliding", "groups", "whole"])
@pytest.mark.parametrize("tracer", ["fx", "export", "compile", "compile on sdpa", "vmap"])
def test_under_the_tracers(tracer, name):
    neighbourhood, maps, table, mask = example(name, masked=True, value_width=5)
    module, inputs = Attend(neighbourhood, table), (*maps, mask)
    torch.compiler.reset()
    with al.attention_backend("sdpa") if tracer.endswith("sdpa") else nullcontext():
        if tracer == "fx":
            actual = torch.fx.symbolic_trace(module)(*inputs)
        elif tracer == "export":
            actual = torch.export.export(module, inputs).module()(*inputs)
        elif tracer == "vmap":
            actual = torch.vmap(module)(*(x[:, None] for x in inputs))[:, 0]
        else:
            actual = torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs)
    assert_near(actual, module(*inputs), 1e-5)


@pytest.mark.parametrize("neighbourhood", [ops.Sliding(5, 2), ops.Tiles(2, 3, 1, 0, 2), ops.Tiles(None, 3, dilation=2)])
def test_an_export_serves_every_size(neighbourhood):
    def inputs(height, width):
        return *torch.randn(3, 2, height, width, 2, 4), random_mask(2, height, width)

    rows = rows_of_table(neighbourhood)
    module, axes = Attend(neighbourhood, rows and torch.randn(rows, 2)), dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(module, inputs(20, 23), dynamic_shapes=[axes] * 4).module()
    for other in (inputs(3, 4), inputs(37, 9)):
        assert_near(exported(*other), module(*other), 1e-5)


def two_groups(queries=((0, 1, 2), (3, 4, 5)), keys=((0, 1), (4, -1)), rows=((0, 1), (1, 2), (2, -1))):
    return ops.Groups(*map(torch.tensor, (queries, keys, rows)))


@every_backend
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (two_groups(queries=((0, 1, 2), (3, 4, 6))), "queries of the groups hold 6, but the map has 6 pixels"),
        (two_groups(queries=((0, 1, 2), (3, 4, 4))), "position 4 is one 2 times"),
        (two_groups(queries=((0, 1, 2), (3, 4, -1))), "position 5 is one 0 times"),
        (two_groups(keys=((0, 1), (4, 2**40))), "keys of the groups hold 1099511627776"),
        (two_groups(keys=((0, 1), (4, -2))), "the only negative index is -1"),
        (two_groups(keys=((0, 1),)), r"keys of shape \(G, K\)"),
        (two_groups(keys=((0.0, 1), (4, 5))), "signed integers, not torch.float32"),
        (two_groups(rows=((0, 1), (1, 2), (2, 3))), "rows of the groups hold 3, but the bias table has 3 rows"),
        (two_groups(rows=((0, 1), (1, 2), (2, -5))), "the only negative index is -1"),
        (two_groups(rows=((0, 1),)), r"rows of shape \(3, 2\) or \(2, 3, 2\)"),
        (ops.Groups(two_groups().queries, two_groups().keys), "needs the rows of the groups"),
        (ops.Groups([[0, 1, 2, 3, 4, 5]], [[0]], [[0]] * 6), "signed integers, not list"),
    ],
)
def test_a_wrong_index_is_named(backend, groups, message):
    with al.attention_backend(backend), pytest.raises(ValueError, match=message):
        ops.attention(*torch.randn(3, 1, 2, 3, 1, 4), groups, torch.zeros(3, 1))


@every_backend
def test_rows_that_are_expanded_to_all_groups(backend):
    shared = random_groups(30, 4, 5, "shared")
    groups = ops.Groups(shared.queries, shared.keys, shared.rows.expand(len(shared.keys), -1, -1))
    check_pattern(backend, torch.float32, groups, torch.randn(3, 1, 5, 6, 2, 4), torch.randn(11, 2), None)


def test_groups_are_checked_again_for_another_map_and_when_compiled():
    groups, maps = two_groups(), torch.randn(3, 1, 2, 3, 1, 4)
    ops.attention(*maps, groups)
    with pytest.raises(ValueError, match="position 6 is one 0 times"):
        ops.attention(*torch.randn(3, 1, 2, 4, 1, 4), groups)
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="position 4 is one 2 times"):
        compiled(*maps, two_groups(queries=((0, 1, 2), (3, 4, 4))))


@pytest.mark.parametrize("name", ["queries", "keys", "rows"])
@pytest.mark.parametrize("index", [-7, 6, 2**50])
@pytest.mark.parametrize("instruction_set", NAMES)
def test_the_kernel_checks_each_index_itself(instruction_set, index, name):
    groups, maps, table = two_groups(), torch.randn(3, 1, 2, 3, 1, 4), torch.zeros(3, 1)
    getattr(groups, name)[1, 0] = index
    with running_on(instruction_set), pytest.raises(ValueError, match="of the groups is outside"):
        torch.ops.attnlayers.attention(*maps, table, None, groups.queries, groups.keys, groups.rows, "groups", [], 1.0)


@pytest.mark.parametrize(
    ("name", "shape"), [("k", (1, 4, 4, 2, 4)), ("k", (2, 4, 4, 2, 3)), ("v", (2, 4, 3, 2, 4)), ("table", (8, 2))]
)
@pytest.mark.parametrize("instruction_set", NAMES)
def test_the_operator_checks_each_shape_itself(instruction_set, name, shape):
    tensors = dict.fromkeys("qkv", torch.zeros(2, 4, 4, 2, 4)) | {"table": torch.zeros(9, 2), name: torch.zeros(shape)}
    with running_on(instruction_set), pytest.raises(ValueError, match=f"^{name} must be"):
        torch.ops.attnlayers.attention(*tensors.values(), None, None, None, None, "tiles", [2, 2, 0, 0, 1], 1.0)


@pytest.mark.parametrize(("device", "queries"), [("cpu", 16), ("meta", 64)])
def test_kept_and_traced_lists_have_the_same_groups_for_a_device(device, queries):
    q = torch.empty(1, 16, 16, 1, 4, device=device)
    for make in (as_lists, kept_lists):
        assert make(ops.Sliding(7), q, q, with_table=True).queries.shape == (256 // queries, queries)


@pytest.mark.parametrize(
    "neighbourhood", [ops.Sliding(5), ops.Sliding(5, 3), ops.Tiles(3, 4, 1, 2, 2), ops.Tiles(None, 2, dilation=20)]
)
def test_the_cost_counts_the_pairs_that_attend(neighbourhood):
    pairs = sum(map(len, oracle.keys_of_queries(neighbourhood, 11, 17, 0).values()))
    shapes = [(2, 11, 17, 3, width) for width in (4, 4, 6)]
    assert al.count_cost(Attend(neighbourhood, None), *shapes, mask=None).multiply_adds == 2 * pairs * 3 * (4 + 6)
