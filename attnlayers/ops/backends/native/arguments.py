"""Tensors and neighbourhoods as the kernels' arguments. Each tensor is checked here before a kernel sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...groups import Groups
from ...lists import kept_lists
from ...neighbourhoods import Categories, Neighbourhood, Overlapping, Tiles

Named = dict[str, Tensor | float | None]


def dense(
    name: str, tensor: Tensor | None, shape: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
) -> Named:
    """A contiguous tensor, such as a parameter, of this shape if one is given. None gives no argument."""
    if tensor is None:
        return {}
    _check(name, tensor, shape, dtype)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, and its strides are {tensor.stride()}")
    return {name: tensor}


def maps(name: str, tensor: Tensor | None, shape: Sequence[int]) -> Named:
    """A batch of channels-last maps, (B, H, W, C), laid out as `as_maps` leaves them. None gives no argument."""
    if tensor is None:
        return {}
    _check(name, tensor, shape, torch.float32)
    if not _has_even_tokens(tensor):
        raise ValueError(f"{name} must have evenly spaced tokens, and its strides are {tensor.stride()}")
    return {name: tensor, f"{name}.sample_step": tensor.stride(0), f"{name}.token_step": _token_step(tensor)}


def as_maps(tensor: Tensor) -> Tensor:
    """(B, H, W, ...) as float32 (B, H, W, C). It is a view if it can be, as for a slice of the channels."""
    tensor = tensor.flatten(3).float()
    return tensor if _has_even_tokens(tensor) else tensor.contiguous()


def sizes(x: Tensor) -> Named:
    batch, height, width = x.shape[:3]
    return {"batch": batch, "height": height, "width": width}


def geometry(neighbourhood: Tiles | Overlapping | Categories, x: Tensor) -> Named:
    """What csrc/neighbourhoods.h reads to find a (B, H, W, ...) map's groups by itself. Tiles are undilated."""
    batch, height, width = x.shape[:3]
    if isinstance(neighbourhood, Categories):
        labels = neighbourhood.labels
        if labels.min() >= 0 and labels.max() < 2**15:
            labels = labels.short()  # NumPy sorts these by counting, ten times as fast as PyTorch
        order = torch.from_numpy(labels.contiguous().numpy().argsort(1, kind="stable"))
        return dense("order", order, (batch, height * width), torch.int64) | {"group_size": neighbourhood.size}
    if isinstance(neighbourhood, Overlapping):
        size = neighbourhood.size
        return {"tile_height": size, "tile_width": size, "top": 0, "left": 0, "reach": neighbourhood.reach}
    tile = {"tile_height": neighbourhood.height or height, "tile_width": neighbourhood.width or width}
    return {**tile, "top": neighbourhood.top, "left": neighbourhood.left}


def listed(neighbourhood: Neighbourhood, q: Tensor, k: Tensor, with_table: bool) -> Named:
    """Any neighbourhood as the lists of csrc/neighbourhoods.h. The kernel checks each index before it uses it."""
    lists = neighbourhood if isinstance(neighbourhood, Groups) else kept_lists(neighbourhood, q, k, with_table)
    patterns = None if isinstance(lists, Groups) else lists.patterns
    (groups, queries), keys = lists.queries.shape, lists.keys.shape[1]
    arguments: Named = {"groups": groups, "queries_each": queries, "keys_each": keys}
    arguments |= dense("queries", lists.queries.contiguous(), (groups, queries), torch.int64)
    arguments |= dense("keys", lists.keys.contiguous(), (groups, keys), torch.int64)
    if lists.rows is not None:
        rows = lists.rows.reshape(-1, queries, keys).contiguous()
        patterns = torch.arange(groups, device="cpu") % len(rows) if patterns is None else patterns
        arguments |= dense("rows", rows, rows.shape, torch.int64) | dense("patterns", patterns, (groups,), torch.int64)
    return arguments | {"key_pixels": k.shape[1] * k.shape[2]}


def _check(name: str, tensor: Tensor, shape: Sequence[int] | None, dtype: torch.dtype) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype or (shape is not None and tensor.shape != tuple(shape)):
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype} {tuple(shape or tensor.shape)} on the CPU, not {found}")


def _token_step(tensor: Tensor) -> int:
    return tensor.stride(2 if tensor.shape[2] > 1 else 1)


def _has_even_tokens(tensor: Tensor) -> bool:
    """Whether channels lie side by side, and each token is one step after the last. An axis of one has any stride."""
    _, height, width, channels = tensor.shape
    return (channels == 1 or tensor.stride(3) == 1) and (height == 1 or tensor.stride(1) == width * _token_step(tensor))
