"""The base class of our own models, which can start again, and what identifies a model: a class name and a hash."""

import hashlib
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..checks import check_int


class ModelWithSettings(nn.Module):
    """A model that knows its ``settings``. `register_model` fills them in before the constructor runs.

    A constructor replaces each setting that it derives, such as a head count of None, by the value that it chose.
    """

    settings: dict[str, Any]
    _family: type[nn.Module]  # the class whose constructor takes these settings
    added_settings: ClassVar[dict[str, Any]] = {}
    """The settings that older saved models lack, each with the value that keeps their results. A class that has
    this attribute takes no other missing setting from its constructor's defaults."""

    def __init__(self, in_chans: int) -> None:
        super().__init__()
        check_int("in_chans", in_chans)
        self.in_chans = in_chans

    def reset_parameters(self) -> None:
        """Give the whole network the weights that it starts with, as it needs after ``to_empty``.

        From the same seed, they equal those of a network built directly. A part that was added or swapped in after
        construction is left to its own ``reset_parameters``.
        """
        weight = next(self.parameters())
        dtype = None if weight.dtype == torch.get_default_dtype() else weight.dtype  # a cast would hit complex buffers
        _restart(self, self._family(**self.settings, device=weight.device, dtype=dtype))


@torch.no_grad()
def _restart(module: nn.Module, fresh: nn.Module) -> None:
    """Copy the tensors of a newly built module. Only a constructor knows the start of every part in its slots."""
    starts, twins = _own_tensors(fresh), dict(fresh.named_children())
    for name, tensor in _own_tensors(module).items():
        if name in starts and not _was_just_loaded(tensor):
            tensor.copy_(_sharded_like(tensor, starts[name]))
    for name, child in module.named_children():
        if name in twins and isinstance(child, type(twins[name])) and _shapes(child) == _shapes(twins[name]):
            _restart(child, twins[name])
        else:
            child.apply(lambda part: getattr(part, "reset_parameters", lambda: None)())


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _own_tensors(module).items()}


def _was_just_loaded(tensor: Tensor) -> bool:
    """The library transformers initialises after loading. Meanwhile it patches ``nn.init`` to skip what it marked."""
    return nn.init.zeros_.__module__ != nn.init.__name__ and getattr(tensor, "_is_hf_initialized", False)


def _sharded_like(tensor: Any, start: Tensor) -> Tensor:
    """Under ``fully_shard``, each process holds a share of a tensor."""
    if not hasattr(tensor, "device_mesh"):
        return start
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(start.detach(), tensor.device_mesh, tensor.placements)


def class_name(kind: type) -> str:
    """Classes are compared by this name, since a notebook's cell defines its class again each time that it runs."""
    return f"{kind.__module__}.{kind.__qualname__}"


def fingerprint(model: ModelWithSettings, *context: object) -> str:
    """A hash of a model's settings and weights, and of whatever else decides a result."""
    settings = sorted((name, value) for name, value in model.settings.items() if value is not None)
    digest = hashlib.sha256(repr((settings, *context)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()
