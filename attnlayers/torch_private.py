"""Everything that we need from PyTorch and that has no public name.

Each name is looked up here, once. Where a release of PyTorch lacks it, the answer is the one that leads to plain
PyTorch code, which is slower but never wrong.
"""

import ctypes
from functools import reduce
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _find(module: str, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), import_module(module))
    except (ImportError, AttributeError):
        return None


_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_global_hooks = [_find("torch.nn.modules.module", f"_global_{name}") for name in _HOOKS]
_has_exporting_flag = hasattr(torch.compiler, "_is_exporting_flag")
_are_transforms_active = _find("torch", "_C._are_functorch_transforms_active")
_active_transforms = _find("torch", "_C._functorch.get_interpreter_stack")
_VMAP = _find("torch", "_C._functorch.TransformType.Vmap")

PLAIN_TENSORS = (Tensor, nn.Parameter, _find("torch._subclasses.fake_tensor", "FakeTensor"))
"""The classes whose instances a kernel can take. The compiler traces with fake tensors."""

OperatorMode: Any = _find("torch.utils._python_dispatch", "TorchDispatchMode") or torch.overrides.TorchFunctionMode
"""A context that sees each operator, or else each function. A subclass must define the methods of both kinds."""


def is_exporting() -> bool:
    """In torch 2.11, the public function is true under ``torch.compile`` too."""
    return torch.compiler._is_exporting_flag if _has_exporting_flag else torch.compiler.is_exporting()  # type: ignore[attr-defined, unused-ignore]


def is_transforming() -> bool:
    """Whether a transform of ``torch.func``, or forward-mode differentiation, may be active."""
    return _are_transforms_active is None or _are_transforms_active() or _may_be_in_forward_mode()


def is_only_mapping() -> bool:
    """Whether the active transforms are known to be all ``torch.vmap``, with nothing being differentiated."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or _may_be_in_forward_mode():
        return False
    return _active_transforms is not None and all(level.key() == _VMAP for level in _active_transforms() or ())


def _may_be_in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def may_have_hooks(module: nn.Module) -> bool:
    """Every fused call asks this of each of a block's parts, so it is written out for speed."""
    try:
        return bool(
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        )
    except AttributeError:
        return True


def may_have_global_hooks() -> bool:
    return any(hooks is None or len(hooks) > 0 for hooks in _global_hooks)


def may_run_other_code(module: nn.Module) -> bool:
    """Whether a copy of the module might still run the original, as it does if that is compiled or patched."""
    is_compiled = getattr(module, "_compiled_call_impl", True) is not None or isinstance(module, torch.jit.ScriptModule)
    return is_compiled or "forward" in vars(module) or "_modules" not in vars(module)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike ``named_children``, this has a child under each of its names. Check `may_run_other_code` first."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, many times as fast as ``named_parameters``."""
    return getattr(module, "_parameters", {})


def shallow_copy(module: nn.Module, kind: type[nn.Module], children: dict[str, Any]) -> nn.Module:
    """A module of this class with these children, which shares the weights, hooks and attributes of ``module``."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module), _modules=children)
    return copy


def uncompiled(model: Any) -> Any:
    """The module that ``torch.compile`` has wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def enable_amx() -> bool:
    """Ask the operating system for the use of AMX, and return whether it is granted."""
    request = _find("torch", "cpu._init_amx")
    return request is not None and request()


def openmp_parallel() -> Any:
    """The function that runs work on PyTorch's OpenMP threads, or None."""
    library = _find("torch", "_C.__file__")
    return library and getattr(ctypes.CDLL(library), "GOMP_parallel", None)


def for_each(method: str, tensors: list[Tensor], *others: Any, **options: float) -> None:
    """Call an in-place method such as ``"add_"`` on many tensors at once. A list has an argument for each."""
    together = getattr(getattr(torch, "foreach", None), method, None) or getattr(torch, f"_foreach_{method}", None)
    if together is not None:
        together(tensors, *others, **options)
        return
    for index, tensor in enumerate(tensors):
        getattr(tensor, method)(*(each[index] if isinstance(each, list) else each for each in others), **options)
