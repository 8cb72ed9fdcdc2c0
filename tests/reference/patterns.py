"""Softmax attention from each neighbourhood's definition, one query at a time."""

import math
from itertools import product

import torch

from attnlayers import ops

BEYOND = -1  # a key beyond the map, which is zero


def _along(grid, axis, query, length):
    """The keys that a query sees along one axis, each with its offset in the table; and the number of offsets."""
    if isinstance(grid, ops.Overlapping):
        side, first = grid.size + 2 * grid.reach, query // grid.size * grid.size - grid.reach
        return [(first + key, query % grid.size - key + side - 1) for key in range(side)], grid.size + side - 1
    lattice, step = range(query % grid.dilation, length, grid.dilation), query // grid.dilation
    if isinstance(grid, ops.Sliding):
        size = grid.size
        seen = sorted(range(len(lattice)), key=lambda key: abs(key - step))[:size]  # the nearest ones
    else:
        size, shift = ((grid.height, grid.top), (grid.width, grid.left))[axis]
        seen = [key for key in range(len(lattice)) if not size or (key - shift) // size == (step - shift) // size]
    return [(lattice[key], step - key + (size or 1) - 1) for key in seen], 2 * (size or 1) - 1


def keys_of_queries(neighbourhood, height, width, sample):
    """For each query's position, a list of (the key's position, the table's row)."""
    if isinstance(neighbourhood, ops.Groups):
        queries, keys, rows = neighbourhood.queries, neighbourhood.keys, neighbourhood.rows
        rows = (torch.tensor(0) if rows is None else rows).expand(*queries.shape, keys.shape[1]).tolist()
        return {
            query: [pair for pair in zip(keys[group].tolist(), rows[group][place], strict=True) if min(pair) >= 0]
            for group, members in enumerate(queries.tolist())
            for place, query in enumerate(members)
        }
    if isinstance(neighbourhood, ops.Categories):
        order = sorted(range(height * width), key=neighbourhood.labels[sample].tolist().__getitem__)
        size = min(neighbourhood.size, len(order))
        filled = order + order[::-1]
        return {query: [(key, 0) for key in filled[rank // size * size :][:size]] for rank, query in enumerate(order)}
    found = {}
    for y, x in product(range(height), range(width)):
        (vertical, _), (horizontal, stride) = _along(neighbourhood, 0, y, height), _along(neighbourhood, 1, x, width)
        found[y * width + x] = [
            (row * width + column if 0 <= row < height and 0 <= column < width else BEYOND, dy * stride + dx)
            for (row, dy), (column, dx) in product(vertical, horizontal)
        ]
    return found


def attention(q, k, v, neighbourhood, table=None, scale=None, mask=None):
    height, width = q.shape[1:3]
    samples = []
    for sample in range(len(q)):
        if neighbourhood == ops.WHOLE:
            pairs = [[(key, 0) for key in range(k.shape[1] * k.shape[2])]] * (height * width)
        else:
            pairs = keys_of_queries(neighbourhood, height, width, sample)
        is_kept = [True] * (k.shape[1] * k.shape[2]) if mask is None else mask[sample].flatten().tolist()
        seen = [
            [pair for pair in pairs[query] if pair[0] == BEYOND or is_kept[pair[0]]] for query in range(height * width)
        ]
        samples.append(_weighted_means(*(x[sample].flatten(0, 1) for x in (q, k, v)), seen, table, scale))
    return torch.stack(samples).unflatten(1, (height, width))


def _weighted_means(q, k, v, seen, table, scale):
    longest = max(1, *map(len, seen))
    keys, rows = torch.tensor([pairs + [(0, 0)] * (longest - len(pairs)) for pairs in seen]).unbind(-1)
    is_pair = torch.arange(longest) < torch.tensor([len(pairs) for pairs in seen])[:, None]
    k, v = (torch.cat([x, torch.zeros_like(x[:1])])[keys] for x in (k, v))
    scores = torch.einsum("qnd,qknd->qkn", q, k) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    weights = (scores if table is None else scores + table[rows]).exp() * is_pair[..., None]
    totals = weights.sum(1, keepdim=True)
    return torch.einsum("qkn,qknd->qnd", weights / totals.where(totals > 0, 1), v)
