"""The model that a run starts from."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....fused.stock import stock_class
from ....models.adapter import as_image_model
from ....models.image_model import add_ancestors, ancestors_of, degradation_of, set_degradation
from ....models.registry import architecture_of, create_model, settings_of
from ....modules import copy_of
from ....pretrained.loading import from_pretrained
from ....pretrained.saved import can_be_saved, saved_config
from ....torch_private import uncompiled
from ...schemas import RestorationRecipe


def own_copy(given: nn.Module) -> nn.Module:
    if any(map(nn.parameter.is_lazy, given.parameters())):
        raise ValueError("the model has lazy layers that have no weights yet; call it once before training")
    return copy_of(uncompiled(given)).float()


def describe(model: nn.Module) -> dict[str, Any]:
    """Return the model's config, or just the name of its class if it has none."""
    return saved_config(model) if can_be_saved(model) else {"class": stock_class(model).__qualname__}


def fingerprint_of_start(given: nn.Module | None, init: str | None) -> str | None:
    """A hash of the parts and weights of the caller's model, or of the weights in a local ``init``.

    A catalogue's weights can change with a release, and a resumed run needs no ``init``. So for these there is none.
    """
    digest = hashlib.sha256()
    if given is not None:
        parts = [(name, stock_class(part).__name__, part.extra_repr()) for name, part in given.named_modules()]
        frozen = [name for name, parameter in given.named_parameters() if not parameter.requires_grad]
        digest.update(re.sub("0x[0-9a-fA-F]+", "", repr((parts, frozen))).encode())  # without memory addresses
    elif init and Path(init).expanduser().exists():
        given = from_pretrained(init)
    else:
        return None
    for tensor in given.state_dict().values():
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


def starting_model(recipe: RestorationRecipe, say: Callable[[str], object]) -> nn.Module:
    """The recipe's ``model``, or else one like ``init``, with each tensor of ``init`` that fits it."""
    if not recipe.init:
        if not recipe.model:
            raise ValueError("the recipe needs a model, or init to start from")
        torch.manual_seed(recipe.seed)
        return create_model(recipe.model, **recipe.settings)
    source = from_pretrained(recipe.init)
    old = as_image_model(source, recipe.init)
    if (architecture := architecture_of(type(source))) is None:
        if recipe.model or recipe.settings:
            raise ValueError(
                f"init={recipe.init!r} is a network of spandrel's, which its tensors alone define; "
                "take a recipe without a model or settings, such as finetune"
            )
        say(f"Starting from {recipe.init}, with spandrel's {old.settings['name']}")
        return source
    torch.manual_seed(recipe.seed)
    if recipe.model:
        model = create_model(recipe.model, **recipe.settings)
    else:
        model = architecture.build((settings_of(source) or {}) | recipe.settings)
    own = model.state_dict()
    fitting = {key: x for key, x in source.state_dict().items() if key in own and own[key].shape == x.shape}
    if not isinstance(model, type(source)) or not fitting:
        kind = type(source).__name__
        raise ValueError(
            f'init={recipe.init!r} is a {kind} that does not fit the recipe\'s model; --set init="" clears it'
        )
    new = as_image_model(model)
    if _has_light_tail(source, old.scale, old.in_chans) and _has_light_tail(model, new.scale, old.in_chans):
        resampled = _resampled_tail(source.get_submodule("tail"), old.scale, new.scale)
        if old.scale != new.scale and all(own[key].shape == x.shape for key, x in resampled.items()):
            say(f"Resampling the last convolution from x{old.scale} to x{new.scale}")
            fitting |= resampled
    model.load_state_dict(fitting, strict=False)
    set_degradation(model, degradation_of(source))
    add_ancestors(model, ancestors_of(source))
    say(f"Starting from {recipe.init}; new tensors: {', '.join(key for key in own if key not in fitting) or 'none'}")
    return model


def _has_light_tail(model: nn.Module, scale: int, channels: int) -> bool:
    """Whether its ``tail`` is one convolution that feeds a pixel shuffle."""
    tail = getattr(model, "tail", None)
    return isinstance(tail, nn.Conv2d) and tail.out_channels == channels * scale**2


def _resampled_tail(tail: nn.Module, old_scale: int, new_scale: int) -> dict[str, Tensor]:
    """A light tail for another scale: each new subpixel's filter is the mean of those that it overlaps."""
    fine = torch.eye(old_scale).repeat_interleave(new_scale, 1)
    overlaps = F.avg_pool1d(fine, old_scale)  # (old, new)
    return {
        f"tail.{name}": torch.einsum(
            "cij...,ik,jl->ckl...", x.unflatten(0, (-1, old_scale, old_scale)), overlaps, overlaps
        ).flatten(0, 2)
        for name, x in tail.state_dict().items()
    }
