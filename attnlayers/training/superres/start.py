"""The network that a run starts from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...checks import check_choice
from ...models.network import Network, as_network
from ...models.variants import create_model
from ...pretrained.loading import from_pretrained
from ...pretrained.spandrel import SpandrelNetwork
from ..schemas import SuperresRecipe


def starting_model(recipe: SuperresRecipe, say: Callable[[str], object]) -> Network:
    """The recipe's ``model``, or else one like ``init``, with each tensor of ``init`` that fits it."""
    source = as_network(from_pretrained(recipe.init), recipe.init) if recipe.init else None
    if isinstance(source, SpandrelNetwork):
        name = source.settings["name"]
        raise ValueError(f"init={recipe.init!r} is spandrel's {name}, which can be a teacher but cannot be trained")
    torch.manual_seed(recipe.seed)
    if source is None:
        return create_model(str(recipe.model), **recipe.settings)
    if recipe.model is None:
        for key in recipe.settings:
            check_choice("setting", key, source.settings)
        model = type(source)(**source.settings | recipe.settings)
    else:
        model = create_model(recipe.model, **recipe.settings)
    own = model.state_dict()
    fitting = {key: x for key, x in source.state_dict().items() if key in own and own[key].shape == x.shape}
    if type(source) is not type(model) or not fitting:
        raise ValueError(f"init={recipe.init!r} is a {type(source).__name__} that does not fit the recipe's model")
    if resampled := _resampled_tail(source, model):
        say(f"Resampling the last convolution from x{source.scale} to x{model.scale}")
    fitting |= resampled
    model.load_state_dict(fitting, strict=False)
    model.degradation = source.degradation
    say(f"Starting from {recipe.init}; new tensors: {', '.join(key for key in own if key not in fitting) or 'none'}")
    return model


def _resampled_tail(source: Network, model: Network) -> dict[str, Tensor]:
    """A light tail for another scale: each new subpixel's filter is the mean of those that it overlaps."""
    old, new = source.tail, model.tail
    if not isinstance(old, nn.Conv2d) or not isinstance(new, nn.Conv2d) or old.out_channels == new.out_channels:
        return {}
    if (old.in_channels, source.in_chans) != (new.in_channels, model.in_chans):
        return {}
    fine = torch.eye(source.scale).repeat_interleave(model.scale, 1)
    overlaps = F.avg_pool1d(fine, source.scale)  # (old, new)
    return {
        f"tail.{name}": torch.einsum(
            "cij...,ik,jl->ckl...", x.unflatten(0, (-1, source.scale, source.scale)), overlaps, overlaps
        ).flatten(0, 2)
        for name, x in old.state_dict().items()
    }
