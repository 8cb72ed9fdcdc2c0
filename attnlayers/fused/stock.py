"""What all fused blocks share. A *stock* block is one that is still as its constructor built it, without hooks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named, dense
from ..ops.backends.native.operators import obstacle
from ..ops.seam import forced_backend
from ..ops.tracing import is_recording
from ..torch_private import may_have_global_hooks, may_have_hooks

Shapes = dict[str, tuple[int, ...]]  # of parameters, by name, in the order in which an operator takes them
Number = int | float | bool


class Fused(nn.Module):
    """A fused block's class derives from this and from the stock class, whose ``forward`` is its plain path."""

    # The classes that each descendant may have. A kernel stands in for exactly these.
    parts: ClassVar[Mapping[str, tuple[type, ...]]] = {}
    has_backward: ClassVar[bool] = False

    @classmethod
    def can_replace(cls, block: Any) -> bool:
        """Whether the block has no hooks, and only the stock parts."""
        return not any(cls.changed_parts(block))

    @classmethod
    def changed_parts(cls, block: nn.Module) -> Iterator[str]:
        """The names of the parts that have a hook or are not stock. The block itself is ``"."``."""
        for name, part in block.named_modules(remove_duplicate=False):
            if is_watched(part) or (name and not (type(part) in cls.parts.get(name, ()) and is_ordinary(part))):
                yield name or "."

    def weights_for(self, x: Tensor, channels: int, shapes: Shapes, *others: Tensor) -> list[Tensor] | None:
        """The parameters of these names and shapes, or None if the kernels cannot take this call."""
        found = dict(self.named_parameters(remove_duplicate=False))
        if any(name not in found or found[name].shape != shape for name, shape in shapes.items()):
            return None
        weights: list[Tensor] = [found[name] for name in shapes]
        if x.ndim != 4 or x.shape[1] != channels or obstacle(weights, (torch.float32,)):
            return None
        inputs = (x, *others)
        if obstacle(inputs, (torch.float32, torch.bfloat16) if torch.is_autocast_enabled("cpu") else (torch.float32,)):
            return None
        if not self.has_backward and needs_gradient(*inputs, *weights):
            return None
        return weights

    def may_use_kernels(self, x: Tensor) -> bool:
        """The checks that must pass before the block's settings can be read from its parts."""
        return kernels_are_allowed(x) and self.can_replace(self)


def stock_class(module: nn.Module) -> type:
    """The class of a module, as it was before it was fused."""
    return type(module).__bases__[-1] if Fused in type(module).__bases__ else type(module)


def is_unobserved(x: Tensor) -> bool:
    """Whether ``x`` is a tensor on the CPU, and no tracer or hook on all modules expects to see the plain form."""
    return isinstance(x, Tensor) and not is_recording() and x.is_cpu and not may_have_global_hooks()


def kernels_are_allowed(x: Tensor) -> bool:
    return is_unobserved(x) and forced_backend() in (None, "native")


def is_watched(module: nn.Module) -> bool:
    """Whether it has a hook, or a ``forward`` of its own."""
    return may_have_hooks(module) or "forward" in module.__dict__


def is_ordinary(part: nn.Module) -> bool:
    """Whether a stock module has the settings that the kernels assume, beyond those that its parameters show."""
    if isinstance(part, nn.Conv2d):
        keeps_size = part.padding == tuple(side // 2 for side in part.kernel_size)
        return keeps_size and part.stride == part.dilation == (1, 1) and part.padding_mode == "zeros"
    return not isinstance(part, nn.GELU) or part.approximate == "none"


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def wants_bf16() -> bool:
    """Under autocast, large products round their factors to bfloat16, if the processor is faster that way."""
    return torch.is_autocast_enabled("cpu") and library.active is not None and library.active.instruction_set.has_bf16


def linear_shapes(name: str, inputs: int, outputs: int, *kernel: int) -> Shapes:
    """Of an ``nn.Linear``, or with the two sides of its kernel of an ``nn.Conv2d``."""
    return {f"{name}.weight": (outputs, inputs, *kernel), f"{name}.bias": (outputs,)}


def norm_shapes(name: str, channels: int) -> Shapes:
    return {f"{name}.weight": (channels,), f"{name}.bias": (channels,)}


def named_weights(weights: Sequence[Tensor], shapes: Shapes) -> Named:
    """The parameters as a kernel's arguments, checked."""
    arguments: Named = {}
    for (name, shape), weight in zip(shapes.items(), weights, strict=True):
        arguments |= dense(name, weight.contiguous(), shape)
    return arguments
