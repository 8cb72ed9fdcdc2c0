import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import attnlayers as al
from attnlayers.devices import float32_precision
from attnlayers.fused.fuse import fused_view
from attnlayers.layers.drop_path import DropPath
from attnlayers.ops.backends.sdpa_call import fused_attention

from ..helpers import small
from .watching import Calls

needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")


@pytest.mark.parametrize("name", ["atd-x2", "lagan"])
def test_a_softmax_over_the_pixels_has_them_as_its_last_axis(name):
    model = small(name)
    with Calls() as calls, al.attention_backend("reference"):  # a GPU has no kernel for linear attention
        model.sample(size=(24, 24)) if name == "lagan" else model(torch.rand(1, 3, 24, 24))
    over_pixels = [(x, dim) for x, dim, _ in calls.of("_softmax", "_log_softmax") if x.shape[dim] > 100]
    assert over_pixels
    assert all(dim % x.ndim == x.ndim - 1 for x, dim in over_pixels)


@pytest.mark.parametrize("size", [(1, 1), (5, 5), (7, 1), (1, 7), (7, 9)])
@pytest.mark.parametrize("shift", [False, True])
def test_sdpa_gets_unit_strides_in_windows_one_pixel_wide(size, shift):
    layer, spy = al.WindowAttention(16, window_size=4, shift=shift), mock.Mock(wraps=F.scaled_dot_product_attention)
    with al.attention_backend("sdpa"), mock.patch.object(F, "scaled_dot_product_attention", spy):
        layer(torch.rand(1, 16, *size))
    assert {x.stride(-1) for call in spy.call_args_list for x in call.args} == {1}


@needs_cuda_build
def test_sdpa_avoids_cudnn_unless_the_user_insists(monkeypatch):
    seen, enabled = [], torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *others, scale: (seen.append(enabled()), q)[1])
    with FakeTensorMode():
        q = torch.empty(2, 2, 16, 8, device="cuda")
        fused_attention(q, q, q, bias=None, scale=1)
        assert enabled()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            fused_attention(q, q, q, bias=None, scale=1)
    assert seen == [False, True]


@pytest.mark.parametrize("name", ["mlaan-x2", "hat-x2", "atd-x2", "carn-x2"])
def test_fusing_changes_nothing_on_another_device(name):
    model, image = small(name).to("meta"), torch.empty(1, 3, 12, 12, device="meta")
    operators = []
    for each in (model, fused_view(model)):
        with torch.no_grad(), Calls() as calls:
            each(image)
        operators.append([name for name, _ in calls.calls])
    assert operators[0] == operators[1]


def test_the_gan_draws_its_noise_on_its_device_unless_it_is_given_a_generator():
    model = small("lagan").to("meta")
    with mock.patch.object(torch, "randn", wraps=torch.randn) as randn:
        model.noise()
        model.noise(generator=torch.Generator())
    assert [call.kwargs["device"].type for call in randn.call_args_list] == ["meta", "meta", "cpu", "cpu"]


def test_drop_path_keeps_the_mean_and_follows_its_rate():
    layer, ones = copy.deepcopy(DropPath(0.25)).bfloat16(), torch.ones(4000, 2, 1, 1)
    for rate in (0.25, 0.5):
        out = layer(ones)
        assert_close(out.unique(), torch.tensor([0, 1 / (1 - rate)]))
        assert (out[:, 0] == out[:, 1]).all()
        assert float(out.mean()) == pytest.approx(1, abs=0.05)
        layer.drop_prob = 0.5
    assert layer.eval()(ones) is ones


def flags():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
def test_tf32_is_switched_and_the_users_flags_come_back(users):
    torch.set_float32_matmul_precision(users)
    try:
        before = flags()
        with float32_precision(tf32=True):
            assert flags() == (True, True, "high")
            with float32_precision(tf32=False):
                assert flags() == (False, False, "highest")
            assert flags() == (True, True, "high")
        assert flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_thread_that_finishes_first_does_not_switch_tf32_on_for_another():
    barrier = Barrier(2)

    def slow():
        with float32_precision(tf32=False):
            barrier.wait(10)
            barrier.wait(10)
            return torch.backends.cudnn.allow_tf32

    with ThreadPoolExecutor(1) as pool:
        with float32_precision(tf32=False):
            future = pool.submit(slow)
            barrier.wait(10)
        barrier.wait(10)
    assert (future.result(), torch.backends.cudnn.allow_tf32) == (False, True)
