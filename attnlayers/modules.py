"""Copying someone's module, and putting it into training mode, without changing what its author set up."""

import copy
from typing import TypeVar

from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def copy_of(module: AnyModule) -> AnyModule:
    """A deep copy. ``weight_norm`` and pruning keep a computed weight as an attribute, which ``deepcopy`` refuses."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, computed)


def for_inference(module: AnyModule) -> AnyModule:
    """Return the module if all of it is in eval mode, and otherwise a copy on which ``eval()`` has been called."""
    if isinstance(module, nn.Module) and any(part.training for part in module.modules()):
        module = copy_of(module)
        module.eval()  # an overridden `train` often returns None
    return module


def start_training(module: nn.Module) -> list[str]:
    """Call the module's own ``train()``, and return the names of the parts that were put back into eval mode.

    These are the parts that were in eval mode before. If the whole module was, as a loaded one is, they are the
    frozen parts alone.
    """
    held = {name: part for name, part in module.named_modules() if not part.training}
    if not module.training:
        frozen = {inner for part in held.values() if _is_frozen(part) for inner in part.modules()}
        held = {name: part for name, part in held.items() if part in frozen}
    module.train()
    modes = {part: part.training and name not in held for name, part in module.named_modules()}
    switched = []
    for name, part in module.named_modules():  # parents come first, because `train` also switches their children
        if part.training != modes[part]:
            part.train(modes[part])
            switched += [] if modes[part] else [name]
    return switched


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}
