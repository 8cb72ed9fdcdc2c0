"""Registering kernels with ``torch.library``, and the calls that no kernel can take."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ....torch_private import PLAIN_TENSORS, is_only_mapping, is_transforming
from .library import unavailable


def register(
    name: str,
    function: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    multiply_adds: Callable[..., int],
    autocast: torch.dtype | None = torch.float32,
) -> Any:
    """Make ``function`` the operator ``torch.ops.attnlayers.NAME`` on the CPU, and return that.

    ``torch.library.custom_op`` would import the compiler at the first call, which takes seconds.

    Args:
        name: The operator's.
        function: Its type annotations give the schema. It changes none of its arguments.
        fake: Takes the same arguments, and returns empty results.
        multiply_adds: Takes the same arguments, and counts as `count_cost` does.
        autocast: What autocast makes of its floating-point arguments. None leaves them as they are.
    """
    qualified = f"attnlayers::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified, "cpu", function)
    operator = getattr(torch.ops.attnlayers, name)
    torch.library.register_fake(qualified, fake)
    if autocast is not None:
        torch.library.register_autocast(qualified, "cpu", autocast)
    torch.library.register_vmap(qualified, partial(_map_by_looping, operator))
    register_flop_formula(operator, get_raw=True)(lambda *arguments, out_val: 2 * multiply_adds(*arguments))
    return operator.default


def register_gradients(operator: Any, backward: Callable[..., tuple[Tensor, ...]]) -> None:
    """Differentiate an operator that takes tensors and then settings, and returns its result and what it keeps.

    ``backward(gradient, *tensors, *kept, *settings)`` returns the gradients of the first few tensors.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors = [x for x in inputs if x is None or isinstance(x, Tensor)]
        ctx.settings = inputs[len(tensors) :]
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)  # or autograd would make zeros as large as the kept tensors

    def gradients(ctx: Any, gradient: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        found = () if gradient is None else backward(gradient, *ctx.saved_tensors, *ctx.settings)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    torch.library.register_autograd(operator, gradients, setup_context=save)


def obstacle(tensors: Iterable[Tensor], dtypes: tuple[torch.dtype, ...]) -> str | None:
    """Why no kernel can take these tensors, if none can."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"it needs tensors on the CPU, not on {tensor.device}"
        if tensor.dtype not in dtypes:
            return f"it does not take {tensor.dtype}"
        if type(tensor) not in PLAIN_TENSORS:
            return f"it does not take a {type(tensor).__name__}"
        if tensor.numel() == 0:
            return "it does not take empty tensors"
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return f"it does not run under autocast to {torch.get_autocast_dtype('cpu')}"
    if is_transforming() and not is_only_mapping():
        return "of torch.func's transforms, it runs only under vmap without gradients"
    return unavailable()


def _map_by_looping(operator: Any, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
    def select(x: Any, dim: Any, index: int) -> Any:
        if isinstance(x, list | tuple) and dim is not None:
            return [select(*each, index) for each in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, index)

    results = [operator(*select(arguments, in_dims, index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
