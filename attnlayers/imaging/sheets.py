"""Contact sheets: many small pictures as one."""

import math
from collections.abc import Sequence

from torch import Tensor

from .bicubic import resize

SHEET = "contact-sheet"  # how such a file's name starts
MAX_ON_SHEET = 100
_LONGEST_SIDE = 1024
_GAP = 4


def thumbnail(image: Tensor) -> Tensor:
    """A (C, H, W) image, reduced if it is too large for a place on a sheet."""
    factor = min(1, _LONGEST_SIDE / max(image.shape[1:]))
    return resize(image, (math.ceil(image.shape[1] * factor), math.ceil(image.shape[2] * factor)))


def contact_sheet(images: Sequence[Tensor]) -> Tensor:
    """(C, H, W) images of one shape, row by row on white, in a grid that is about square."""
    channels, height, width = images[0].shape
    down, across = height + _GAP, width + _GAP
    columns = min(len(images), max(1, round(math.sqrt(len(images) * down / across))))
    sheet = images[0].new_ones(channels, math.ceil(len(images) / columns) * down - _GAP, columns * across - _GAP)
    for index, image in enumerate(images):
        top, left = index // columns * down, index % columns * across
        sheet[:, top : top + height, left : left + width] = image
    return sheet
