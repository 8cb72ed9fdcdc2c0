"""The model that a run starts from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....models.adapter import as_image_model
from ....models.image_model import degradation_of, set_degradation
from ....models.registry import architecture_of, create_model, settings_of
from ....pretrained.loading import from_pretrained
from ...schemas import RestorationRecipe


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
        raise ValueError(f"init={recipe.init!r} is a network of spandrel's, which can be a teacher but not be trained")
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
