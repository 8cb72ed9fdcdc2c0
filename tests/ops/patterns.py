"""Calls of `ops.attention` with every kind of pattern, and their comparison with the oracle on any device."""

import torch

import attnlayers as al
from attnlayers import ops

from ..helpers import assert_near, gradients
from ..reference import patterns as oracle

LIMITS = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the relative error's norm
TABLE_ROWS = 11


def random_groups(pixels, queries, keys, rows):
    """Groups of several sizes, with repeated keys and empty places. ``rows`` is None, "shared" or "own"."""
    count = pixels // queries + 2
    places = torch.cat([torch.arange(pixels), torch.full((count * queries - pixels,), -1)])
    shape = {"shared": (queries, keys), "own": (count, queries, keys)}.get(rows)
    rows = None if shape is None else torch.randint(-3, TABLE_ROWS, shape).clamp_min(-1)
    if rows is not None and rows.ndim == 3:
        rows[1] = rows[0]
    members = places[torch.randperm(len(places))].view(count, queries)
    return ops.Groups(members, torch.randint(-pixels // 3, pixels, (count, keys)).clamp_min(-1), rows)


def rows_of_table(neighbourhood):
    """None if there can be no table."""
    try:
        rows = ops.table_rows(neighbourhood)
    except ValueError:
        return None
    return TABLE_ROWS if isinstance(neighbourhood, ops.Groups) else rows


def random_mask(batch, height, width):
    """It has scattered holes, and hides whole windows."""
    mask = torch.rand(batch, height, width) < 0.7
    mask[0, height // 2 + 1 :] = False
    return mask


def check_pattern(backend, dtype, neighbourhood, maps, table, mask, device="cpu", function=ops.attention):
    """The output and all gradients. The maps are rounded to ``dtype`` for both sides; the table stays float32."""
    leaves = [x.to(dtype) for x in maps] + ([] if table is None else [table])
    wide = [x.detach().double().requires_grad_() for x in leaves]
    expected = oracle.attention(*wide[:3], neighbourhood, *wide[3:], mask=mask)
    leaves = [x.detach().to(device).requires_grad_() for x in leaves]
    if isinstance(neighbourhood, ops.Categories):
        neighbourhood = ops.Categories(neighbourhood.labels.to(device), neighbourhood.size)
    with al.attention_backend(backend):
        actual = function(*leaves[:3], neighbourhood, *leaves[3:], mask=None if mask is None else mask.to(device))
    assert actual.dtype == dtype
    assert_near(actual.cpu(), expected, LIMITS[dtype])
    assert_near([x.cpu() for x in gradients(actual, leaves)], gradients(expected, wide), LIMITS[dtype])


EXAMPLES = {  # for a map of 13x18
    "rectangles": lambda: ops.Tiles(3, 8, 1, 4),
    "dilated": lambda: ops.Tiles(4, 3, 2, 0, dilation=2),
    "grid": lambda: ops.Tiles(None, None, dilation=3),
    "whole": lambda: ops.WHOLE,
    "sliding": lambda: ops.Sliding(5, 2),
    "overlapping": lambda: ops.Overlapping(4, 1),
    "categories": lambda: ops.Categories(torch.randint(5, (2, 13 * 18)), 20),
    "groups": lambda: random_groups(13 * 18, 20, 27, "own"),
}


def example(name, masked, value_width=12):
    """A neighbourhood, q, k and v, a table that forbids some pairs, and a mask."""
    torch.manual_seed(0)
    neighbourhood = EXAMPLES[name]()
    rows, key_size = rows_of_table(neighbourhood), (5, 9) if name == "whole" else (13, 18)
    table = None if rows is None else torch.randn(rows, 2).where(torch.rand(rows, 2) < 0.8, -torch.inf)
    maps = [torch.randn(2, 13, 18, 2, 12), torch.randn(2, *key_size, 2, 12), torch.randn(2, *key_size, 2, value_width)]
    return neighbourhood, maps, table, random_mask(2, *key_size) if masked else None
