"""Turning a group's squares into inputs and targets. The same code runs on the CPU and on a GPU."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from .....devices import send
from .....imaging.pixels import Depth, with_channels
from ....schemas import Data
from .degradation import degrade, trim
from .image_table import SAMPLE_TYPES, ResidentImages, Squares
from .sampling import MARGIN, Augmentation, Group
from .selection import detail, edges

_FLIPS = (lambda x: x.flip(2), lambda x: x.flip(3), lambda x: x.mT)


class PatchMaker:
    """Makes patches of this many ``channels`` on ``device``, where the ``resident`` tables' images lie already."""

    def __init__(
        self, channels: int, device: torch.device, resident: Mapping[str, ResidentImages] | None = None
    ) -> None:
        self.channels, self.device, self.resident = channels, device, resident or {}

    def pairs(self, group: Group, settings: Data, scale: int) -> tuple[Tensor, Tensor]:
        """Return the group's inputs and targets, both (B, C, H, W)."""
        targets = self._floats(group.targets)
        best = _best_draws(targets, settings, scale)
        targets = self._augmented(targets[best], group.augmentation)
        if group.inputs is None:

            def rounded(inputs: Tensor) -> Tensor:
                return self._by_depth(Depth.rounded, inputs, group.targets, best) if group.clips else inputs

            return degrade(targets, scale, group.faults, rounded, MARGIN), trim(targets, MARGIN * scale)
        return self._augmented(self._floats(group.inputs)[best], group.augmentation), targets

    def _floats(self, squares: Squares) -> Tensor:
        table = squares.table
        if table.key in self.resident:
            pixels = self.resident[table.key].cut(squares)
        else:
            pixels = send(table.cut(squares) if squares.pixels is None else squares.pixels, self.device)
        levels = pixels.view(getattr(torch, SAMPLE_TYPES[table.itemsize]))
        floats = levels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return self._by_depth(lambda depth, x: x / depth.unit, floats.contiguous(), squares, slice(None))

    def _by_depth(
        self, function: Callable[[Depth, Tensor], Tensor], images: Tensor, squares: Squares, chosen: Tensor | slice
    ) -> Tensor:
        """Apply a function to each image, with the depth of the file that its square, of those ``chosen``, is from."""
        first, *others = squares.table.depths
        result = function(first, images)
        for index, depth in enumerate(others, 1):
            has_it = send(squares.table.rows["depth"][squares.image] == index, self.device)[chosen]
            result = torch.where(has_it[:, None, None, None], function(depth, images), result)
        return result

    def _augmented(self, images: Tensor, chosen: Augmentation) -> Tensor:
        """Flip the images in place, which gives all eight orientations, and change their colours."""
        for flip, is_chosen in zip(_FLIPS, chosen.flips.T, strict=True):
            index = send(np.flatnonzero(is_chosen), self.device)
            images.index_copy_(0, index, flip(images.index_select(0, index)))
        if images.shape[1] == 3 and (chosen.colours != np.arange(3)).any():
            samples = torch.arange(len(images), device=self.device)
            images = images[samples[:, None], send(chosen.colours, self.device)]
        if (chosen.contrast < 1).any():
            backdrop = send(chosen.backdrop, self.device)[:, : images.shape[1], None, None]
            images = backdrop.lerp(images, send(chosen.contrast, self.device)[:, None, None, None])
        if chosen.is_grey.any():
            is_grey = send(chosen.is_grey, self.device)[:, None, None, None]
            images = torch.where(is_grey, with_channels(images, 1), images)
        return with_channels(images, self.channels)


def _best_draws(targets: Tensor, settings: Data, scale: int) -> Tensor | slice:
    """The index of each sample's best draw."""
    if settings.draws == 1:
        return slice(None)
    worth = detail(targets) if settings.prefer == "detail" else edges(targets, scale)
    first = torch.arange(0, len(targets), settings.draws, device=targets.device)
    return first + worth.view(-1, settings.draws).argmax(1)
