"""Every operation, on every backend and instruction set, against the float64 oracles."""

from contextlib import contextmanager, nullcontext
from dataclasses import astuple

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import attnlayers as al
from attnlayers import ops
from attnlayers.ops.backends import eager, native

from ..helpers import assert_near, gradients
from ..native.libraries import NAMES, load, running_on
from ..reference import operations as oracle
from ..reference.lagan import double_normalised

LIMITS = {torch.float32: 2e-5, torch.bfloat16: 3e-2}  # of the relative error's norm
sides = st.integers(1, 40)
LAYOUTS = {  # the same values, with other strides
    "contiguous": lambda x: x,
    "slice of the channels": lambda x: torch.stack([x, x, x], 3)[:, :, :, 1],
    "channels first": lambda x: x.movedim((1, 2), (-2, -1)).contiguous().movedim((-2, -1), (1, 2)),
    "every second column": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "crop": lambda x: torch.cat([x, x], 2)[:, :, : x.shape[2]],
}
head_widths, thread_counts = st.sampled_from([8, 1, 5, 19, 32]), st.sampled_from([1, 2, 3, 5])
layouts = st.sampled_from(sorted(LAYOUTS))


@st.composite
def tiles(draw, square=False):
    lengths = st.sampled_from([16, 2, 3, 7, 8, 20] if square else [None, 1, 4, 5, 16])
    height = draw(lengths)
    width = height if square else draw(lengths.filter(lambda width: (height, width) != (1, 1)))
    return ops.Tiles(height, width, *(draw(st.integers(0, (length or 1) - 1)) for length in (height, width)))


def draw_neighbourhood(data, kind, shape):
    """A neighbourhood, the oracle for it, and a bias table or None."""
    if kind == "categories":
        labels = torch.randint(data.draw(st.sampled_from([1, 5, 10**6])), (shape[0], shape[1] * shape[2]))
        size = data.draw(st.sampled_from([128, 5, 24, 300]))
        return (
            ops.Categories(labels, size),
            lambda q, k, v, _, scale: oracle.category_attention(q, k, v, scale, labels, size),
            None,
        )
    if kind == "overlapping":
        windows = ops.Overlapping(data.draw(st.sampled_from([16, 3, 8])), data.draw(st.sampled_from([4, 0, 1])))
        function = oracle.overlapping_attention
    else:
        windows, function = data.draw(tiles(square=kind == "windows")), oracle.tiled_attention
    table = None if kind == "tiles" else torch.randn(ops.table_rows(windows), shape[3])
    return windows, lambda *arguments: function(*arguments, *astuple(windows)[:4]), table


@contextmanager
def forcing(backend, threads=1):
    """A backend, or the native one on an instruction set."""
    is_native = backend in NAMES
    with (
        running_on(backend, threads) if is_native else nullcontext(),
        al.attention_backend("native" if is_native else backend),
    ):
        yield


def check(function, exact, inputs, dtype, layout="contiguous"):
    """The output and the gradients. Maps are rounded to ``dtype`` for both sides; a bias table stays float32."""
    inputs = [(x.to(dtype) if x.ndim > 2 else x).requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = function(*(LAYOUTS[layout](x) if x.ndim > 2 else x for x in inputs)), exact(*wide)
    assert actual.dtype == dtype
    assert_near(actual, expected, LIMITS[dtype])
    assert_near(gradients(actual, inputs), gradients(expected, wide), LIMITS[dtype])


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("kind", ["windows", "tiles", "overlapping", "categories"])
@pytest.mark.parametrize("backend", [*NAMES, "sdpa", "reference"])
def test_softmax_attention(backend, kind, dtype):
    native = backend in NAMES and load(backend)

    @settings(max_examples=20 if native else 8)
    @given(st.data(), st.integers(1, 2), sides, sides, st.integers(1, 3), st.sampled_from([12, 1, 5, 30, 35]), layouts)
    def drawn(data, batch, height, width, heads, head_width, layout):
        assume(dtype == torch.float32 or height * width * head_width >= 100)  # a few values can cancel by chance
        torch.manual_seed(height * width)
        shape, scale = (
            (batch, height, width, heads, head_width),
            data.draw(st.sampled_from([1, -0.5])) * head_width**-0.5,
        )
        neighbourhood, exact, table = draw_neighbourhood(data, kind, shape)
        with forcing(backend, data.draw(st.integers(1, 3))):
            check(
                lambda q, k, v, table=None: ops.attention(q, k, v, neighbourhood, table, scale),
                lambda q, k, v, table=None: exact(q, k, v, table, scale),
                [*torch.randn(3, *shape), *([] if table is None else [table])],
                dtype,
                layout,
            )

    drawn()


@pytest.mark.parametrize("instruction_set", NAMES)
def test_a_whole_image_in_several_tasks_with_scores_far_apart(instruction_set):
    q, k, v = torch.randn(3, 1, 47, 45, 1, 4)
    with running_on(instruction_set, threads=2):
        actual = ops.attention(q, k, v, ops.WHOLE, scale=20.0)
    assert_near(actual, oracle.tiled_attention(q.double(), k.double(), v.double(), None, 20.0, None, None, 0, 0), 2e-5)


@pytest.mark.parametrize("instruction_set", NAMES)
def test_a_bias_of_minus_infinity_hides_keys_and_nan_stays_in_its_window(instruction_set):
    (q, k, v), table = torch.randn(3, 1, 20, 40, 1, 4), torch.full((39**2, 1), -torch.inf)
    table[39**2 // 2] = 0  # each query sees itself alone
    k[0, 3, 25] = torch.nan
    with running_on(instruction_set):
        out = ops.attention(q, k, v, ops.windows(20), table)
    torch.testing.assert_close(out[:, :, :20], v[:, :, :20])
    assert out[:, :, 20:].isnan().all()


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("backend", [*NAMES, "eager", "reference"])
@given(height=sides, width=sides, head_width=head_widths, neighbourhood=tiles(), layout=layouts, threads=thread_counts)
def test_additive_attention(backend, dtype, height, width, head_width, neighbourhood, layout, threads):
    assume(dtype == torch.float32 or height * width >= 16)
    torch.manual_seed(height * width)
    with forcing(backend, threads):
        check(
            lambda *maps: ops.additive_context(*maps, neighbourhood),
            lambda *maps: oracle.additive_context(*maps, *astuple(neighbourhood)[:4]),
            [*torch.randn(2, 2, height, width, 2, head_width), torch.randn(2, height, width, 2, 1)],
            dtype,
            layout,
        )


def derivatives(function, inputs, order):
    """The result, and its derivatives up to this order, each along fixed random directions."""
    found, generator = [[function(*inputs)]], torch.Generator().manual_seed(0)
    for step in range(1, order + 1):
        loss = sum((y * (1 + y) * torch.randn(y.shape, generator=generator)).sum() for y in found[-1])
        found.append(torch.autograd.grad(loss, inputs, create_graph=step < order))
    return found


@pytest.mark.parametrize("backend", [*NAMES, "reference"])
@given(st.data(), st.integers(1, 2), sides, sides, st.integers(1, 3), head_widths, layouts)
def test_linear_attention_and_its_first_three_derivatives(
    backend, data, batch, height, width, heads, head_width, layout
):
    assume(height * width > 2)  # a softmax over one pixel has no derivatives
    torch.manual_seed(height * width)
    slots, order = data.draw(st.sampled_from([32, 2, 7, 21])), data.draw(st.sampled_from([2, 2, 3]))
    keys, values = torch.randn(2, heads, slots, head_width) * head_width**-0.5
    inputs = [x.requires_grad_() for x in (torch.randn(batch, height, width, heads, head_width), keys, values)]

    def exact(x, keys, values):
        scores = torch.einsum("bhwnd,nsd->bnhws", x, keys)
        weights = double_normalised(scores.reshape(batch * heads, -1, slots)).reshape(scores.shape)
        return torch.einsum("bnhws,nsd->bhwnd", weights, values)

    with forcing(backend, data.draw(st.integers(1, 3))):
        actual = derivatives(lambda x, *memories: ops.linear_attention(LAYOUTS[layout](x), *memories), inputs, order)
    for found, wanted in zip(actual, derivatives(exact, [x.double() for x in inputs], order), strict=True):
        assert_near(found, wanted, LIMITS[torch.float32])


@pytest.mark.parametrize("instruction_set", NAMES)
def test_linear_attention_with_a_mask_and_scores_far_apart(instruction_set):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 13, 11, 2, 4), (2, 5, 4), (2, 5, 4)]]
    mask = torch.rand(3, 13, 11) < 0.7
    mask[0, :7] = False  # a whole tile

    def attend(x, keys, values):
        return ops.linear_attention(x + 60 * torch.arange(3).reshape(3, 1, 1, 1, 1), keys, values, mask=mask)

    with forcing(instruction_set):
        actual = derivatives(attend, inputs, 2)
    for found, wanted in zip(actual, derivatives(attend, [x.double() for x in inputs], 2), strict=True):
        assert_near(found, wanted, 1e-3)


@pytest.mark.parametrize("instruction_set", NAMES)
@pytest.mark.parametrize("neighbourhood", [ops.WHOLE, ops.COLUMNS, ops.windows(5, 2)], ids=str)
def test_additive_attention_with_a_mask_and_logits_far_apart_and_its_second_derivatives(instruction_set, neighbourhood):
    inputs = [torch.randn(1, 37, 11, 2, width, requires_grad=True) for width in (3, 3, 1)]
    mask = torch.rand(1, 37, 11) < 0.7
    mask[:, :8] = False  # whole bands, and whole windows
    offsets = 100.0 * (torch.arange(37) % 12 // 4).reshape(37, 1, 1, 1)

    def attend(q, k, logits):
        return ops.additive_context(q, k, logits + offsets, neighbourhood, mask=mask)

    with forcing(instruction_set, threads=2):
        actual = derivatives(attend, inputs, 2)
    with forcing("reference"):
        assert_near(actual, derivatives(attend, [x.double() for x in inputs], 2), 1e-4)


@pytest.mark.parametrize("backend", [*NAMES, "eager", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@given(height=sides, width=sides, channels=st.integers(1, 70), layout=layouts, threads=thread_counts)
def test_the_shift_and_its_gradient_are_exact(backend, dtype, height, width, channels, layout, threads):
    x = torch.randn(2, height, width, channels, dtype=dtype, requires_grad=True)
    with forcing(backend, threads):
        actual, expected = ops.shift_channels(LAYOUTS[layout](x)), oracle.shift_channels(x)
        torch.testing.assert_close(*([y, *gradients(y, [x])] for y in (actual, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 5, 16), (1, 1, 1, 7), (1, 3, 2, 4)])
def test_the_shift_for_a_gpus_compiler_is_the_same(shape, reverse):
    x = torch.randn(shape)
    assert eager._gathered_shift(x, reverse).equal(eager._shift(x, reverse))


@pytest.mark.parametrize("head_width", [5, 9], ids=["as one product", "as a product for each head"])
def test_each_head_gets_its_own_linear_map(head_width):
    x, weight, bias = (
        torch.randn(2, 3, 4, 8, head_width),
        torch.randn(8, head_width, head_width),
        torch.randn(8, head_width),
    )
    expected = torch.stack([x[..., head, :] @ weight[head].T + bias[head] for head in range(8)], 3)
    torch.testing.assert_close(ops.headwise_linear(x, weight, bias), expected)


@pytest.mark.parametrize("backend", ["native", "sdpa", "reference"])
@pytest.mark.parametrize("values", [0.3, [0.3, 0.7]])
def test_a_learned_scale_gets_its_gradient(backend, values):
    if backend == "native" and (reason := native.unavailable()):
        pytest.skip(reason)
    (q, k, v), scale = torch.randn(3, 1, 4, 4, 2, 8), torch.tensor(values, requires_grad=True)
    scores = torch.einsum("byxnd,bvund->bnyxvu", q, k).flatten(4) * scale.reshape(-1, 1, 1, 1)
    expected = torch.einsum("bnyxk,bknd->byxnd", scores.softmax(-1), v.flatten(1, 2))
    with al.attention_backend(backend):
        actual = ops.attention(q, k, v, ops.Tiles(4, 4), scale=scale)
    assert_near([actual, *gradients(actual, [scale])], [expected, *gradients(expected, [scale])], 1e-4)
