"""How the operations behave under PyTorch's tracers, exporters and function transforms."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import einops
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..torch_private import is_exporting

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def is_recording() -> bool:
    """Whether a graph is being recorded for use elsewhere: by ``jit.trace``, ``make_fx`` or an exporter.

    ``torch.compile`` does not count. Its graphs stay in this process, and it checks the sizes that they are for.
    """
    if torch.compiler.is_compiling():
        return is_exporting()
    return torch.jit.is_tracing() or get_proxy_mode() is not None


def fx_leaf(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make ``torch.fx`` record a call of this function as one node, so that it may branch on sizes.

    Unlike ``torch.fx.wrap``, it holds in every module that imports the function.
    """

    @wraps(function)
    def leaf(*arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, fx.Proxy):
                return argument.tracer.create_proxy("call_function", leaf, arguments, keywords)
        return function(*arguments, **keywords)

    return leaf


@fx_leaf
def rearrange(x: Tensor, pattern: str, **lengths: int) -> Tensor:
    """``einops.rearrange``, in a form that ``torch.fx`` can trace."""
    return einops.rearrange(x, pattern, **lengths)
