"""What the C++ checks for itself, and how it shares its work among threads."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import attnlayers as al
from attnlayers import ops
from attnlayers.ops.backends.native import library

from ..helpers import gradients
from ..layers.cases import BY_NAME
from .libraries import needs_kernels, running_on

pytestmark = needs_kernels
PATTERNS = [ops.windows(16, 8), ops.Overlapping(8, 2), ops.Sliding(5), ops.COLUMNS]


def attend(pattern, batch, side, heads=1):
    q, k, v = (torch.randn(batch, side, side, heads, 2, requires_grad=True) for _ in range(3))
    has_table = pattern not in (ops.COLUMNS, ops.WHOLE)
    tables = [torch.randn(ops.table_rows(pattern), heads, requires_grad=True)] if has_table else []
    out = ops.attention(q, k, v, pattern, *tables)
    return out, *gradients(out, [q, k, v, *tables])


def test_kernels_of_another_version_are_refused(monkeypatch):
    monkeypatch.setattr(library, "INTERFACE_VERSION", library.INTERFACE_VERSION + 1)
    with pytest.raises(OSError, match="another version of attnlayers"):
        library.Library(library.active.name)


@pytest.mark.parametrize("name", ["MLAAB-additive", "HAB", "ATDLayer", "SlidingAttention", "LinearAttention"])
def test_a_kernel_refuses_each_tensor_that_is_one_value_short(name, monkeypatch):
    run, size_of, used, refused = library.active.run, library.bytes_spanned, set(), set()

    def run_with_short_tensors(kernel, arguments):
        for key, short in arguments.items():
            if not isinstance(short, Tensor) or short.numel() == 0:
                continue
            used.add(key)
            copies = {
                each: x.clone() if isinstance(x, Tensor) and x.is_contiguous() else x for each, x in arguments.items()
            }
            monkeypatch.setattr(library, "bytes_spanned", lambda x, short=copies[key]: size_of(x) - (x is short))
            try:
                run(kernel, copies)
            except RuntimeError as error:
                refused.add(str(error).partition("the argument ")[2].partition(" needs")[0])
        monkeypatch.setattr(library, "bytes_spanned", size_of)
        run(kernel, arguments)

    monkeypatch.setattr(library.active, "run", run_with_short_tensors)
    case, trains = BY_NAME[name], name not in ("HAB", "ATDLayer")
    with torch.set_grad_enabled(trains):
        out = al.fuse(case.small().eval())(*case.inputs(2, 16, 5, 7))
    if trains:
        out.sum().backward()
    assert len(used) >= 10
    assert {key for key in used - refused if not key.startswith("cab.")} == set()  # those go by other names, too


@pytest.fixture
def stages(monkeypatch):
    """A list that receives the name of the kernel and each worker's share, for each stage of each call."""
    run, found = library.run, []

    def run_with_log(kernel, arguments, bf16):
        shares = torch.zeros(8, torch.get_num_threads(), dtype=torch.int64)
        run(kernel, {**arguments, "shares": shares}, bf16)
        assert shares.any(), f"{kernel} does not log its shares"
        found.extend((kernel, stage.double()) for stage in shares if stage.any())

    monkeypatch.setattr(library, "run", run_with_log)
    return found


def uneven(stages):
    assert stages
    return [(kernel, shares.tolist()) for kernel, shares in stages if shares.max() > 1.5 * shares.mean()]


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(("batch", "side"), [(1, 256), (4, 48)])
def test_attention_is_shared_evenly(threads, batch, side, stages):
    with running_on(library.active.name, threads):
        for pattern in PATTERNS + [ops.WHOLE] * (batch > 1):
            attend(pattern, batch, side, heads=1 if batch == 1 else 4)
    assert uneven(stages) == []


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(("batch", "side"), [(1, 256), (4, 48)])
def test_the_other_operations_are_shared_evenly(threads, batch, side, stages):
    x = torch.randn(batch, 4, side, side, requires_grad=True)
    with running_on(library.active.name, threads):
        (slope,) = torch.autograd.grad(al.LinearAttention(4, num_slots=2)(x).sum(), x, create_graph=True)
        slope.sum().backward()
    assert uneven(stages) == []


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(("batch", "side"), [(1, 256), (4, 48), (4, 32), (4, 64)])
def test_mlaan_is_shared_evenly_forward_and_backward(threads, batch, side, stages):
    with running_on(library.active.name, threads):
        al.fuse(al.MLAAB(4, kernel="additive"))(torch.randn(batch, 4, side, side)).sum().backward()
    assert [kernel for kernel, _ in stages] == 2 * ["mlaab_forward"] + 4 * ["mlaab_backward"]
    assert uneven(stages) == []


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("name", ["HAB", "ATDLayer", "MLAW-softmax", "TDCA"])
@torch.no_grad()
def test_inference_shares_an_image_evenly(name, threads, stages):
    with running_on(library.active.name, threads):
        al.fuse(BY_NAME[name].build(4).eval())(*BY_NAME[name].inputs(1, 4, 256, 256))
    assert uneven(stages) == []


@pytest.mark.parametrize("pattern", [*PATTERNS, ops.WHOLE], ids=str)
def test_attention_gives_the_same_on_many_threads_and_repeats_exactly(pattern):
    def on(threads):
        torch.manual_seed(0)
        with running_on(library.active.name, threads):
            return attend(pattern, 2, 21, heads=2)

    assert_close(on(13), on(1), rtol=1e-4, atol=1e-4)
    assert_close(on(13), on(13), rtol=0, atol=0)
