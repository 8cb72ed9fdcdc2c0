"""The attention map of one pixel in one layer."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..checks import check_int
from ..layers.dictionary import TDCA
from ..layers.linear import LinearAttention
from ..models.probing import evaluating
from ..ops.operations import ADDITIVE, ATTENTION
from ..ops.seam import Call, observed_calls
from .hooks import as_batch


def attention_map(
    model: nn.Module, x: Tensor, *more: Tensor, pixel: tuple[int, int], layer: nn.Module | None = None
) -> Tensor:
    """Measure how much one pixel attends to each other pixel, in one attention layer.

    For softmax attention these are the pixel's weights on the values. For additive attention they are the weights
    that pool its neighbourhood. `TDCA` and `LinearAttention` attend to learned tokens and not to pixels: there, the
    pixel's weight on each token is shared among the pixels in proportion to their own weights on that token.

    Args:
        model: An attention layer, or any module that holds some. Your own layer counts if it calls `ops.attention`.
            The model is left as it is.
        x: Its input, (C, H, W) or (1, C, H, W).
        more: Its further inputs, such as `TDCA`'s dictionary.
        pixel: The (row, column) in the layer's own map.
        layer: An attention layer or a block within the model. The first attention layer that runs in it is shown.

    Returns:
        (heads, H, W) for the layer's map of keys, with any padding that the model has added. Each head sums to 1,
        except near the border in `OCA`, whose keys beyond the map take a share.

    Raises:
        ValueError: If no attention layer runs, or the pixel is outside the map.

    Examples:
        >>> from attnlayers import MLAW
        >>> weights = attention_map(MLAW(16), torch.randn(16, 20, 30), pixel=(3, 4))
        >>> weights.shape, int(weights[0].count_nonzero())  # the first head sees the pixel's row
        (torch.Size([4, 20, 30]), 30)
    """
    found, inputs, output, calls = _first_call(model, layer or model, (as_batch(model, x), *more))
    height, width = calls[0].arguments[0].shape[1:3] if calls else inputs[0].shape[2:]
    row, column = pixel
    check_int("the pixel's row", row, 0, height - 1)
    check_int("the pixel's column", column, 0, width - 1)
    if calls:
        return torch.cat([_weights(call, row, column) for call in calls])
    with torch.no_grad():
        on_tokens = found.weights(*inputs)[0] if isinstance(found, LinearAttention) else output[1][:1]
    shares = on_tokens / on_tokens.sum(1, keepdim=True).clamp_min(torch.finfo(on_tokens.dtype).tiny)
    return (shares @ on_tokens[:, row * width + column, :, None]).reshape(-1, height, width)


def _first_call(model: nn.Module, within: nn.Module, inputs: tuple) -> tuple[nn.Module, tuple, Any, list[Call]]:
    """Return the first module that has finished attending, its inputs, its output, and its calls of the operations."""
    seen: list[tuple[nn.Module, tuple, Any, list[Call]]] = []
    first_calls: dict[nn.Module, int] = {}
    with torch.no_grad(), evaluating(model), observed_calls() as calls, ExitStack() as hooks:

        def note_start(part: nn.Module, inputs: tuple) -> None:
            first_calls[part] = len(calls)

        def keep_first(part: nn.Module, inputs: tuple, output: Any) -> None:
            own = [call for call in calls[first_calls[part] :] if call.backends in (ATTENTION, ADDITIVE)]
            if not seen and (own or isinstance(part, LinearAttention | TDCA)):
                seen.append((part, inputs, output, own))
            if seen:
                calls.clear()  # they hold whole maps

        for part in within.modules():
            hooks.enter_context(part.register_forward_pre_hook(note_start))
            hooks.enter_context(part.register_forward_hook(keep_first))
        for part in set(model.modules()) - set(within.modules()):
            hooks.enter_context(part.register_forward_hook(lambda *_: calls.clear()))
        model(*inputs)
    if not seen:
        raise ValueError(f"no attention layer of this {type(within).__name__} runs in the model")
    return seen[0]


def _weights(call: Call, row: int, column: int) -> Tensor:
    """Return one pixel's attention weights, as the derivatives of its output with respect to the averaged values."""
    with torch.inference_mode(False), torch.enable_grad():
        arguments: list[Any] = [x.detach().clone() if isinstance(x, Tensor) else x for x in call.arguments]
        q, k, values_or_logits, *rest = arguments
        averaged = torch.zeros_like(k, requires_grad=True)
        if call.backends is ATTENTION:
            neighbourhood, table, scale, mask = rest
            out = ops.attention(q, k, averaged, neighbourhood, table, scale, mask=mask)
        else:
            out = ops.additive_context(averaged, torch.ones_like(k), values_or_logits, *rest)
        (gradient,) = torch.autograd.grad(out[0, row, column, :, 0].sum(), averaged)
    return gradient[0, ..., 0].permute(2, 0, 1)
