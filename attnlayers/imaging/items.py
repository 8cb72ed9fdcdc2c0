"""A user's Dataset: reading its items reproducibly, and checking that each is an input and a target."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..randomness import seed_all


class Item(NamedTuple):
    name: str
    input: Tensor
    target: Tensor


def is_dataset(data: Any, argument: str) -> bool:
    """Return False for a path. Raise a TypeError for anything that is neither that nor a Dataset."""
    if data is None or isinstance(data, str | os.PathLike):
        return False
    if isinstance(data, DataLoader):
        raise TypeError(f"{argument} takes a Dataset and not a DataLoader; pass its .dataset")
    if isinstance(data, IterableDataset):
        return True
    if not hasattr(data, "__getitem__") or not hasattr(data, "__len__"):
        raise TypeError(f"{argument} takes a folder, or a Dataset that has a length, not a {type(data).__name__}")
    if not len(data):
        raise ValueError(f"the Dataset for {argument} is empty")
    return True


def seed_item(*key: int) -> None:
    """Give what is drawn for an item a seed that depends on this key alone."""
    seed_all(hash(key) % 2**32)


def in_order(dataset: Any, title: str, indices: Iterable[int] | None = None, seed: int = 0) -> Iterator[Item]:
    """Yield all items, or those at ``indices``. Each is seeded by its index, so it is the same in every pass."""
    if not isinstance(dataset, IterableDataset):
        for index in range(len(dataset)) if indices is None else indices:
            seed_item(seed, index)
            yield finite(checked(dataset[index], f"item {index} of {title}"))
        return
    seed_item(seed)
    stream, end = iter(dataset), object()
    for index in count():
        seed_item(seed, index)
        if (item := next(stream, end)) is not end:
            yield finite(checked(item, f"item {index} of {title}"))
        elif index:
            return
        else:
            raise ValueError(f"{title} is empty")


def checked(item: Any, name: str) -> Item:
    """Return the item in float32 on the CPU, or raise a ValueError that names it. Its values are not read."""
    if not isinstance(item, Sequence) or isinstance(item, str) or len(item) != 2:
        length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
        raise ValueError(f"{name} is a {type(item).__name__}{length}, and not a pair (input, target)")
    return Item(name, _image(item[0], f"the input of {name}"), _image(item[1], f"the target of {name}"))


def finite(item: Item) -> Item:
    for role, image in (("input", item.input), ("target", item.target)):
        if not image.isfinite().all():
            raise ValueError(f"the {role} of {item.name} holds NaN or infinite values")
    return item


def _image(image: Any, name: str) -> Tensor:
    if isinstance(image, np.ndarray) and image.dtype.kind in "buif":
        image = torch.from_numpy(np.ascontiguousarray(image))
    if not isinstance(image, Tensor):
        raise ValueError(
            f"{name} is {'None' if image is None else 'of type ' + type(image).__name__}, and not a tensor"
        )
    if not image.is_floating_point():
        raise ValueError(f"{name} holds {image.dtype}; convert it to floats, in which 1 is white")
    if image.ndim != 3 or not image.numel():
        raise ValueError(f"{name} has the shape {tuple(image.shape)}, and not (C, H, W)")
    is_ready = image.is_cpu and image.dtype == torch.float32 and not image.requires_grad
    return image if is_ready else image.detach().to("cpu", torch.float32)
