"""A model in training, its moving average, and how both are called."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....models.adapter import Adapter, ForeignModel, as_image_model
from ....models.image_model import PROBE_SIDE, ImageModel
from ....modules import copy_of, for_inference, start_training
from ....pretrained.spandrel import SpandrelModel


class Trainee:
    """``network`` is ``model`` behind the interface of all networks.

    Unless it ``needs_interface``, its scale and channels are not measured, and may be any.

    Eval mode can fold, merge or cache a module's weights. So neither ``model`` nor ``average`` ever enters it: they
    keep the modes of training, and whatever runs in eval mode is a `snapshot`.
    """

    def __init__(self, model: nn.Module, device: torch.device, needs_interface: bool = True) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("the model has no parameter that requires a gradient, so there is nothing to train")
        self.held_in_eval = start_training(model)
        self.model, self.device = model.to(device), device
        self.average = copy_of(model)
        self.wrap = _wrapper_for(model, needs_interface)
        self.network = self.wrap(model)

    def snapshot(self) -> nn.Module:
        """A copy of the average, in eval mode."""
        copy = copy_of(self.average)
        copy.eval()
        return copy


class _Geometry(NamedTuple):
    """The arguments of `ForeignModel`."""

    scale: int
    in_chans: int
    multiple: int
    smallest: int


class _Measured(Adapter):
    """An adapter for a module whose geometry was measured on a copy."""

    def __init__(self, module: nn.Module, geometry: _Geometry) -> None:
        ForeignModel.__init__(self, module, *geometry)


class _AsItIs(_Measured):
    """A module whose outputs may have any channels and size. The adapter only finds its blocks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, _Geometry(1, 1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)


def _wrapper_for(model: nn.Module, needs_interface: bool) -> Callable[[nn.Module], ImageModel]:
    """Return a function that gives the interface to this model or to any copy of it."""
    if isinstance(model, SpandrelModel) and _calls_plainly(model):
        geometry = _geometry_of(model)
        return lambda copy: _Measured(copy.get_submodule("network"), geometry)
    if isinstance(model, ImageModel):
        return as_image_model
    if not needs_interface:
        return _AsItIs
    try:
        geometry = _geometry_of(as_image_model(copy_of(model)))
    except ValueError as error:
        raise ValueError(f"{error}; for other channels or sizes, train and validate on Datasets") from None
    return lambda copy: _Measured(copy, geometry)


def _geometry_of(model: ImageModel) -> _Geometry:
    assert isinstance(model, ForeignModel)
    return _Geometry(model.scale, model.in_chans, model.multiple, max(model.smallest, model.multiple))


@torch.no_grad()
def _calls_plainly(model: SpandrelModel) -> bool:
    """Whether spandrel adds only padding and clamping to its network's own ``forward``.

    Then the network is trained directly, because spandrel's call takes one image at a time, switches to eval mode,
    and passes no gradient where it clamps.
    """
    copy, geometry = for_inference(model), _geometry_of(model)
    side = -(-max(PROBE_SIDE, geometry.smallest) // geometry.multiple) * geometry.multiple
    image = torch.rand(1, model.in_chans, side, side).to(next(model.parameters()))
    expected = copy(image.clone())
    try:
        plain = copy.network(image)
    except (RuntimeError, TypeError):  # it needs more than the image, which spandrel's call supplies
        return False
    return (
        isinstance(plain, Tensor) and plain.shape == expected.shape and plain.clamp(0, 1).allclose(expected, atol=1e-4)
    )
