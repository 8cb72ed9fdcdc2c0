"""The three operations on (B, H, W, heads, d) maps, one neighbourhood at a time."""

import torch
import torch.nn.functional as F

from .basics import dot_product, groups_by, ungroup


def _tiles(q, height, width, top=0, left=0):
    def label(row, column):
        return (row - top) // height if height else 0, (column - left) // width if width else 0

    return groups_by(q.flatten(3).permute(0, 3, 1, 2), label)


def _bias(table, queries, keys, query_side, key_side):
    """``queries`` and ``keys`` are (rows, columns), each from its own window's corner."""
    if table is None:
        return 0
    dy, dx = (a[:, None] - b + key_side - 1 for a, b in zip(queries, keys, strict=True))
    return table[dy * (query_side + key_side - 1) + dx].permute(2, 0, 1)


def tiled_attention(q, k, v, table, scale, height, width, top, left):
    groups, results = _tiles(q, height, width, top, left), []
    for group in groups:
        place = (group // q.shape[2], group % q.shape[2])
        bias = _bias(table, place, place, height, height)
        results.append(dot_product(*(x.flatten(1, 2)[:, group] for x in (q, k, v)), scale, bias))
    return ungroup(results, groups).reshape(q.shape)


def overlapping_attention(q, k, v, table, scale, size, reach):
    side, width = size + 2 * reach, q.shape[2]
    k, v = (F.pad(x, (0, 0, 0, 0, reach, reach + size, reach, reach + size)) for x in (k, v))
    key_places = (torch.arange(side**2) // side, torch.arange(side**2) % side)
    groups, results = _tiles(q, size, size), []
    for group in groups:
        top, left = divmod(int(group[0]), width)
        keys, values = (x[:, top : top + side, left : left + side].flatten(1, 2) for x in (k, v))
        bias = _bias(table, (group // width - top, group % width - left), key_places, size, side)
        results.append(dot_product(q.flatten(1, 2)[:, group], keys, values, scale, bias))
    return ungroup(results, groups).reshape(q.shape)


def category_attention(q, k, v, scale, labels, size):
    count, samples = labels.shape[1], []
    size = min(size, count)
    for sample, categories in enumerate(labels.tolist()):
        order = sorted(range(count), key=categories.__getitem__)  # Python's sort is stable
        filled = order + order[::-1][: -count % size]
        runs = [filled[start : start + size] for start in range(0, count, size)]
        results = [dot_product(*(x.flatten(1, 2)[sample : sample + 1, run] for x in (q, k, v)), scale) for run in runs]
        samples.append(torch.cat(results, 1)[:, torch.tensor(order).argsort()])
    return torch.cat(samples).reshape(q.shape)


def additive_context(q, k, logits, height, width, top, left):
    groups, results = _tiles(q, height, width, top, left), []
    for group in groups:
        queries, keys, scores = (x.flatten(1, 2)[:, group] for x in (q, k, logits))
        results.append(keys * (scores.softmax(1) * queries).sum(1, keepdim=True))
    return ungroup(results, groups).reshape(q.shape)


def shift_channels(x):
    """For (B, H, W, C)."""
    group, (height, width) = x.shape[3] // 5, x.shape[1:3]
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    sources = [(0, 1), (0, -1), (1, 0), (-1, 0)]  # moving left reads from the right, and so on
    moved = [
        padded[:, 1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width, index * group : (index + 1) * group]
        for index, (dy, dx) in enumerate(sources)
    ]
    return torch.cat([*moved, x[..., 4 * group :]], 3)
