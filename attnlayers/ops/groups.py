"""The neighbourhood that can hold any pattern, and the checks of its indices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tracing import is_recording

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


@dataclass(frozen=True, eq=False)
class Groups:
    """Any pattern, as groups of queries that share their keys. All samples of a batch have the same groups.

    A position is ``y W + x``. Groups may differ in size: fill the empty places with -1. They are fastest with 16 or
    more queries each, and when consecutive groups have the same ``rows``.

    `attention` checks every index. On a GPU that means waiting, so it checks groups that are there only the first time.
    Make them once for each size of map, on the maps' device, and do not change them afterwards.

    Args:
        queries: The positions of each group's queries, (G, M). Each pixel is a query exactly once.
        keys: The positions of its keys, (G, K). A pixel may be a key any number of times.
        rows: For each query and key, the row of the bias table, or -1 to forbid the pair. It is (M, K) for all groups,
            or (G, M, K). Without a table, it only forbids pairs.
    """

    queries: Tensor
    keys: Tensor
    rows: Tensor | None = None


def checked_groups(groups: Groups, pixels: int, table_rows: int | None, device: torch.device) -> Groups:
    """Return the groups as int64 on ``device``, or raise a ValueError if they do not fit this map and this table."""
    _check_shapes(groups)
    queries, keys, rows = groups.queries, groups.keys, groups.rows
    if rows is not None and rows.ndim == 3 and rows.stride(0) == 0:  # one matrix, expanded to all groups
        rows = rows[0]
    if is_recording() or queries.is_meta:
        pass  # the indices may have no values
    elif torch.compiler.is_compiling():
        queries = torch.ops.attnlayers.checked_queries(queries, keys, rows, pixels, table_rows)
    elif queries.is_cpu or vars(groups).get("_checked_for") != (pixels, table_rows):
        _checked_queries(queries, keys, rows, pixels, table_rows)
        vars(groups)["_checked_for"] = (pixels, table_rows)
    rows = None if rows is None else rows.to(device, torch.int64)
    return Groups(queries.to(device, torch.int64), keys.to(device, torch.int64), rows)


def _check_shapes(groups: Groups) -> None:
    queries, keys, rows = groups.queries, groups.keys, groups.rows
    for name, indices in (("queries", queries), ("keys", keys), ("rows", queries if rows is None else rows)):
        if not isinstance(indices, Tensor) or indices.dtype not in _INTEGERS:
            found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
            raise ValueError(f"the {name} of the groups must be a tensor of signed integers, not {found}")
    if queries.ndim != 2 or keys.ndim != 2 or queries.shape[0] != keys.shape[0] or keys.shape[1] == 0:
        shapes = f"{tuple(queries.shape)} and {tuple(keys.shape)}"
        raise ValueError(f"expected queries of shape (G, M) and keys of shape (G, K), not {shapes}")
    shape = (*queries.shape, keys.shape[1])
    if rows is not None and rows.shape != (shape if rows.ndim == 3 else shape[1:]):
        raise ValueError(f"expected rows of shape {shape[1:]} or {shape}, not {tuple(rows.shape)}")


def _checked_queries(queries: Tensor, keys: Tensor, rows: Tensor | None, pixels: int, table_rows: int | None) -> Tensor:
    """Check all indices. The result is a copy of the queries, so that a compiler cannot drop the check."""
    for name, positions in (("queries", queries), ("keys", keys)):
        _check_range(name, positions, pixels, f"the map has {pixels} pixels")
    if rows is not None:
        _check_range("rows", rows, table_rows, f"the bias table has {table_rows} rows")
    counts = (queries.flatten().long() + 1).bincount(minlength=pixels + 1)[1:]
    if len(wrong := (counts != 1).nonzero()):
        position = int(wrong[0])
        raise ValueError(
            f"each of the map's {pixels} pixels must be a query exactly once, "
            f"and position {position} is one {int(counts[position])} times"
        )
    return queries.clone()


def _check_range(name: str, indices: Tensor, count: int | None, limit: str) -> None:
    lowest, highest = map(int, indices.aminmax()) if indices.numel() else (-1, -1)
    if lowest < -1:
        raise ValueError(f"the {name} of the groups hold {lowest}, and the only negative index is -1")
    if count is not None and highest >= count:
        raise ValueError(f"the {name} of the groups hold {highest}, but {limit}")


# An operator, so that compiled code makes the check when it runs. `custom_op` would import the compiler.
_OPERATOR = "attnlayers::checked_queries"
torch.library.define(
    _OPERATOR, torch.library.infer_schema(_checked_queries, mutates_args=()), tags=(torch.Tag.cudagraph_unsafe,)
)
torch.library.impl(_OPERATOR, "default", _checked_queries)
torch.library.register_fake(_OPERATOR, lambda queries, *others: torch.empty_like(queries))
