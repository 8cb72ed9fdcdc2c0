"""Softmax attention as Triton kernels, for GPUs. Triton is imported only once this backend is forced."""

from importlib.util import find_spec
from typing import Any

from torch import Tensor


def unavailable() -> str | None:
    """Why this installation cannot use the backend, if it cannot. Otherwise the kernels are imported."""
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    from . import operator  # noqa: F401  (now, because torch.compile cannot trace the import)

    return None


def obstacle(*arguments: Any) -> str | None:
    from . import operator

    return operator.obstacle(*arguments)


def attention(*arguments: Any) -> Tensor:
    from . import operator

    return operator.attention(*arguments)
