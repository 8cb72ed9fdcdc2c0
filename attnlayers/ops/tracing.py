"""How the operations behave under PyTorch's tracers, exporters and function transforms."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import einops
import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def is_recording() -> bool:
    """Whether a graph is being recorded for use elsewhere: by ``jit.trace``, ``make_fx`` or an exporter.

    ``torch.compile`` does not count. Its graphs stay in this process, and it checks the sizes that they are for.
    """
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag  # in torch 2.11, is_exporting() is true under torch.compile too
    return torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_transforming() -> bool:
    """Whether a transform of ``torch.func``, or forward-mode differentiation, is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_only_mapping() -> bool:
    """Whether the active transforms are all ``torch.vmap``, and nothing is being differentiated."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    functorch = torch._C._functorch
    return all(level.key() == functorch.TransformType.Vmap for level in functorch.get_interpreter_stack() or ())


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
