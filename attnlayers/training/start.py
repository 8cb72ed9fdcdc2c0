"""The network that a run starts from."""

from collections.abc import Callable

import torch

from ..checks import check_choice
from ..models.network import Network
from ..models.variants import create_model
from ..pretrained.loading import from_pretrained
from .recipe import Recipe


def starting_model(recipe: Recipe, say: Callable[[str], object]) -> Network:
    """The recipe's ``model``, or else one like ``init``, with each tensor of ``init`` that fits it."""
    source = from_pretrained(recipe.init) if recipe.init else None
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
    model.load_state_dict(fitting, strict=False)
    say(f"Starting from {recipe.init}; new tensors: {', '.join(key for key in own if key not in fitting) or 'none'}")
    return model
