"""What all fused blocks share. A *stock* block is one that is still as its constructor built it, without hooks."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..layers.norms import LayerNorm2d
from ..ops.backends.native import library
from ..ops.backends.native.arguments import Named
from ..ops.backends.native.operators import obstacle
from ..ops.seam import forced_backend
from ..ops.tracing import is_recording
from ..torch_private import children_of, may_have_global_hooks, may_have_hooks, parameters_of

Number = int | float | bool


class Part:
    """Declares a module that a kernel stands in for. This is the only place where a kernel's weights are listed.

    Args:
        kinds: The classes that the module may have. Without any, the kernel leaves this module to PyTorch.
        members: A `Part` for each child, and the axes of each parameter that the kernel takes. Axes of one name must
            be equally long, and the names ``"1"`` and ``"3"`` give their lengths.
    """

    def __init__(self, *kinds: type, **members: "Part | tuple[str, ...]") -> None:
        self.kinds = kinds
        self.children = {name: member for name, member in members.items() if isinstance(member, Part)}
        self.shapes = [(name, member) for name, member in members.items() if isinstance(member, tuple)]


def linear(inputs: str, outputs: str) -> Part:
    return Part(nn.Linear, weight=(outputs, inputs), bias=(outputs,))


def convolution(inputs: str, outputs: str, side: str) -> Part:
    return Part(nn.Conv2d, weight=(outputs, inputs, side, side), bias=(outputs,))


NORM = Part(LayerNorm2d, weight=("channels",), bias=("channels",))


class Weights:
    """A block's parameters by their names, and the sizes that their shapes give to the named axes."""

    def __init__(self, **sizes: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.sizes = {"1": 1, "3": 3, **sizes}
        self._axes: list[str] = []
        self._lengths: list[int] = []

    def collect(self, module: nn.Module, part: Part, prefix: str = "") -> bool:
        """Take the parameters of a module and its descendants. Return whether all of them are as ``part`` declares."""
        if not self._walk(module, part, prefix):
            return False
        self.sizes = sizes = dict(zip(self._axes, self._lengths, strict=True)) | self.sizes
        return [sizes[axis] for axis in self._axes] == self._lengths

    def _walk(self, module: nn.Module, part: Part, prefix: str) -> bool:
        if (type(module) not in part.kinds and stock_class(module) not in part.kinds) or is_watched(module):
            return False
        parameters = parameters_of(module)
        for name, axes in part.shapes:
            parameter = parameters.get(name)
            if parameter is None or parameter.ndim != len(axes):
                return False
            self.tensors[prefix + name] = parameter
            self._axes += axes
            self._lengths += parameter.shape
        for name, child in children_of(module).items():
            declared = part.children.get(name)
            if child is None or (declared is not None and not declared.kinds):
                continue
            if declared is None or not self._walk(child, declared, f"{prefix}{name}."):
                return False
        return is_ordinary(module)

    def as_operands(self) -> tuple[list[Tensor], str]:
        """The tensors and their names, in the types that an operator takes. `named_weights` reads them."""
        return list(self.tensors.values()), " ".join(self.tensors)


class Fused(nn.Module):
    """A fused block's class derives from this and from the stock class, whose ``forward`` is its plain path."""

    has_backward: ClassVar[bool] = False

    def weights_for(self, x: Tensor, part: Part, *others: Tensor, prefix: str = "", **sizes: int) -> Weights | None:
        """The weights that ``part`` declares, or None if the kernels cannot take this call.

        ``x`` is a map with the axis ``channels``, and ``others`` are further inputs. ``sizes`` are those of any axes
        that are known beforehand.
        """
        if not kernels_are_allowed(x) or x.ndim != 4:
            return None
        weights = Weights(**sizes)
        if not weights.collect(self, part, prefix) or x.shape[1] != weights.sizes["channels"]:
            return None
        inputs, parameters = (x, *others), weights.tensors.values()
        if obstacle(inputs, (torch.float32, torch.bfloat16) if torch.is_autocast_enabled("cpu") else (torch.float32,)):
            return None
        if obstacle(parameters, (torch.float32,)) or (not self.has_backward and needs_gradient(inputs, parameters)):
            return None
        return weights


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


def needs_gradient(*groups: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensors in groups for tensor in tensors)


def in_autocast_dtype(out: Tensor) -> Tensor:
    """A kernel's float32 result in the dtype that a final ``nn.Linear`` would have given it."""
    return out.bfloat16() if torch.is_autocast_enabled("cpu") else out


def wants_bf16() -> bool:
    """Under autocast, large products round their factors to bfloat16, if the processor is faster that way."""
    return torch.is_autocast_enabled("cpu") and library.active is not None and library.active.instruction_set.has_bf16


def named_weights(weights: Sequence[Tensor], names: str, suffix: str = "") -> Named:
    """The parameters as a kernel's arguments. `Weights` has checked their shapes, and the kernel checks their sizes."""
    for weight in weights:
        if weight.dtype != torch.float32 or not weight.is_cpu:
            raise ValueError(f"weights must be float32 on the CPU, not {weight.dtype} on {weight.device}")
    return {name + suffix: weight.contiguous() for name, weight in zip(names.split(), weights, strict=True)}
