"""Softmax attention of each query over its neighbourhood, and the choice of its backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from torch import Tensor

from ..checks import check_choice
from . import portable, sdpa
from .neighbourhoods import Neighbourhood

_backend = sdpa.attention


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """``softmax(scale q k^T + bias) v`` within each neighbourhood.

    Args:
        q: Queries, (B, H, W, heads, d), as are the keys, the values and the result.
        k: Keys.
        v: Values.
        neighbourhood: Which keys each query sees.
        table: The relative position bias of square windows, (S * S, heads). For windows of M queries and
            K keys a side, S = M + K - 1, and the row is ``(yq - yk + K - 1) S + (xq - xk + K - 1)``.
        scale: ``1 / sqrt(d)`` if left out.
    """
    backend = portable.attention if portable.is_exporting_onnx() else _backend
    return backend(q, k, v, neighbourhood, table, q.shape[-1] ** -0.5 if scale is None else scale)


@contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Choose how every layer computes softmax attention inside the block.

    Like ``torch.nn.attention.sdpa_kernel``, it holds for the whole process, since autograd has threads of its
    own. With activation checkpointing, keep the backward pass inside the block too.

    Args:
        name: ``"sdpa"`` is PyTorch's fused kernel, and the default. ``"triton"`` is our own GPU kernel, which has
            not yet run on a GPU. Where it cannot run, it raises a RuntimeError that says why.

    Examples:
        >>> with attention_backend("sdpa"):
        ...     pass
    """
    global _backend
    check_choice("backend", name, ("sdpa", "triton"))
    chosen, previous = sdpa.attention, _backend
    if name == "triton":
        if find_spec("triton") is None:
            raise RuntimeError("the Triton backend cannot run: Triton is not installed (pip install triton)")
        from .triton import operator

        chosen = operator.attention
    _backend = chosen
    try:
        yield
    finally:
        _backend = previous
