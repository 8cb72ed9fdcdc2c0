"""ATD's category map: which dictionary token each pixel is most like."""

import torch
from torch import Tensor, nn

from ..layers.dictionary import TDCA
from .hooks import watch


def category_map(model: nn.Module, image: Tensor) -> Tensor:
    """Find the category of each pixel in each `TDCA` of a model.

    `ACMSA` groups the pixels by these. Each block has its own dictionary, so numbers from two blocks are unrelated.

    Args:
        model: An `ATD`, or any module with a `TDCA` that works at the image's resolution.
        image: Its input, (C, H, W).

    Returns:
        Integers shaped (layers, H, W): the index of the dictionary token that is most like each pixel.

    Raises:
        ValueError: If the model has no `TDCA`, or the image is not one float image.

    Examples:
        >>> from attnlayers import create_model
        >>> category_map(create_model("atd-light-x2", depths=[2]), torch.rand(3, 20, 30)).shape
        torch.Size([2, 20, 30])
    """
    if not has_categories(model):
        raise ValueError(f"this {type(model).__name__} has no token dictionary, and so no categories")

    def keep(x: Tensor, output: tuple[Tensor, Tensor]) -> Tensor:
        return output[1].argmax(-1).unflatten(1, x.shape[2:])[0, : image.shape[-2], : image.shape[-1]].cpu()

    return torch.stack(watch(model, image, (part for part in model.modules() if isinstance(part, TDCA)), keep))


def has_categories(model: nn.Module) -> bool:
    return any(isinstance(part, TDCA) for part in model.modules())
