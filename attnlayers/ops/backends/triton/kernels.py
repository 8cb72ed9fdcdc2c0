# mypy: ignore-errors
# Triton reads annotations as part of its own language, so only the compile-time arguments carry one.
"""Neighbourhood attention, forward and backward, on channels-last maps.

A *group* is one tile of one sample, a *slot* is a place among a group's queries or keys, and a *token* is a pixel of
the whole batch. Categories are treated as tiles of a 1 x (H W) map, whose tokens are looked up through ``order``.
Scores are kept in base 2, because that is the GPU's own exponential.

Tuples are unpacked by name where they are used: ``geometry`` in `_locate`, and its result in `_scores`.
"""

import math

import triton
import triton.language as tl

ALIGNMENT = tl.constexpr(16)  # the bytes of the widest load. The caller starts every head at a multiple of it
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _slot_count(geometry, KEYS: tl.constexpr):
    """Return how many queries, or keys, a group has."""
    _height, _width, tile_height, tile_width, _top, _left, reach, _down, _across = geometry
    margin = reach if KEYS else 0
    return (tile_height + 2 * margin) * (tile_width + 2 * margin)


@triton.jit
def _locate(geometry, order, group, slots, KEYS: tl.constexpr):
    """Return each slot's token, whether that token is in the map, whether the slot exists, and its row and column."""
    height, width, tile_height, tile_width, top, left, reach, down, across = geometry
    margin = reach if KEYS else 0
    rows, columns = slots // (tile_width + 2 * margin), slots % (tile_width + 2 * margin)
    exists = rows < tile_height + 2 * margin
    y = group // across % down * tile_height + top - margin + rows
    x = group % across * tile_width + left - margin + columns
    first = (group // (across * down)).to(tl.int64) * height * width
    if order is not None:
        if KEYS:  # the last group is filled by mirroring the sorted sequence
            x = tl.minimum(x, 2 * width - 1 - x)
        in_map = exists & (x < width)
        tokens = first + tl.load(order + first + x, mask=in_map, other=0)
    else:
        in_map = exists & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        tokens = first + y.to(tl.int64) * width + x
    return tokens, in_map, exists, rows, columns


@triton.jit
def _cells(pointer, located, stride, head, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return the addresses of one head's channels at the located tokens, and the mask of those that exist."""
    tokens, in_map, _exists, _rows, _columns = located
    channels = tl.arange(0, BLOCK_D)
    starts = tl.multiple_of(pointer + tokens * stride + head * D, ALIGNMENT)
    return starts[:, None] + channels[None, :], in_map[:, None] & (channels[None, :] < D)


@triton.jit
def _load(pointer, located, stride, head, D: tl.constexpr, BLOCK_D: tl.constexpr):
    cells, mask = _cells(pointer, located, stride, head, D, BLOCK_D)
    return tl.load(cells, mask=mask, other=0.0)


@triton.jit
def _query_cells(pointer, query, heads, head):
    """Return the addresses of one number for each query, in a (tokens, heads) array, and their mask."""
    tokens, in_map, _exists, _rows, _columns = query
    return pointer + tokens * heads + head, in_map


@triton.jit
def _table_cells(geometry, head, query, key):
    """Return the offset of each query and key in the (heads, rows) bias table, and the mask of those that have one."""
    _height, _width, tile_height, tile_width, _top, _left, reach, _down, _across = geometry
    _query_tokens, _query_in_map, query_exists, query_rows, query_columns = query
    _key_tokens, _key_in_map, key_exists, key_rows, key_columns = key
    key_height, key_width = tile_height + 2 * reach, tile_width + 2 * reach
    side = tile_width + key_width - 1
    start = (head * (tile_height + key_height - 1) + key_height - 1) * side + key_width - 1
    offsets = start + (query_rows * side + query_columns)[:, None] - (key_rows * side + key_columns)[None, :]
    return offsets, query_exists[:, None] & key_exists[None, :]


@triton.jit
def _scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS: tl.constexpr):
    """Return a block of scores. With ``ZERO_KEYS``, keys beyond the map are zero but still take part."""
    _tokens, in_map, exists, _rows, _columns = key
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
    if table is not None:
        offsets, mask = _table_cells(geometry, head, query, key)
        scores += tl.load(table + offsets, mask=mask, other=0.0) * _LOG2_E
    return tl.where((exists if ZERO_KEYS else in_map)[None, :], scores, -float("inf"))


@triton.jit
def forward(
    Q, K, V, table, order, out, lse, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program takes one block of one group's queries in one head, with an online softmax over the keys."""
    q_stride, k_stride, v_stride = strides
    blocks, head = tl.cdiv(_slot_count(geometry, False), BLOCK), tl.program_id(1)
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    query = _locate(geometry, order, group, block * BLOCK + tl.arange(0, BLOCK), False)
    q = _load(Q, query, q_stride, head, D, BLOCK_D)
    # The running maximum starts finite, so that a block without any key leaves it usable.
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, _slot_count(geometry, True), BLOCK):
        key = _locate(geometry, order, group, start + tl.arange(0, BLOCK), True)
        k = _load(K, key, k_stride, head, D, BLOCK_D)
        v = _load(V, key, v_stride, head, D, BLOCK_D)
        scores = _scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        result = result * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = higher
    total = tl.where(total == 0, 1.0, total)  # a query without a key gives zeros
    cells, mask = _cells(out, query, heads * D, head, D, BLOCK_D)
    tl.store(cells, result / total[:, None], mask=mask)
    lse_cells, in_map = _query_cells(lse, query, heads, head)
    tl.store(lse_cells, peak + tl.log2(total), mask=in_map)


@triton.jit
def _recompute(
    tensors, table, geometry, strides, heads, scale, head, query, key,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Return q, k, the output's gradient, the weights and the scores' gradient, for one block of queries and keys."""
    Q, K, V, dout, lse, delta = tensors
    q_stride, k_stride, v_stride = strides
    q = _load(Q, query, q_stride, head, D, BLOCK_D)
    k = _load(K, key, k_stride, head, D, BLOCK_D)
    v = _load(V, key, v_stride, head, D, BLOCK_D)
    do = _load(dout, query, heads * D, head, D, BLOCK_D)
    lse_cells, in_map = _query_cells(lse, query, heads, head)
    delta_cells, in_map = _query_cells(delta, query, heads, head)
    normaliser = tl.load(lse_cells, mask=in_map, other=1e30)  # so that queries beyond the map get weights of 0
    mean = tl.load(delta_cells, mask=in_map, other=0.0)
    weights = tl.exp2(_scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS) - normaliser[:, None])
    return q, k, do, weights, weights * (tl.dot(do, tl.trans(v), input_precision="ieee") - mean[:, None])


@triton.jit
def backward_maps(
    tensors, table, order, dq, dk, dv, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program computes the gradients of one block of one group's keys and values in one head.

    It also adds these keys' share to the gradient of every query, so that the queries need no pass of their own.
    """
    blocks, head = tl.cdiv(_slot_count(geometry, True), BLOCK), tl.program_id(1)
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    key = _locate(geometry, order, group, block * BLOCK + tl.arange(0, BLOCK), True)
    of_keys, of_values = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, _slot_count(geometry, False), BLOCK):
        query = _locate(geometry, order, group, start + tl.arange(0, BLOCK), False)
        q, k, do, weights, dscores = _recompute(
            tensors, table, geometry, strides, heads, scale, head, query, key, ZERO_KEYS, D, BLOCK_D
        )
        of_keys += tl.dot(tl.trans(dscores.to(q.dtype)), q, input_precision="ieee")
        of_values += tl.dot(tl.trans(weights.to(do.dtype)), do, input_precision="ieee")
        query_cells, query_mask = _cells(dq, query, heads * D, head, D, BLOCK_D)
        of_queries = tl.dot(dscores.to(k.dtype), k, input_precision="ieee")
        tl.atomic_add(query_cells, of_queries * scale, mask=query_mask, sem="relaxed")
    key_cells, mask = _cells(dk, key, heads * D, head, D, BLOCK_D)
    value_cells, mask = _cells(dv, key, heads * D, head, D, BLOCK_D)
    if ZERO_KEYS or order is not None:  # a token can be a key more than once
        tl.atomic_add(key_cells, of_keys * scale, mask=mask, sem="relaxed")
        tl.atomic_add(value_cells, of_values, mask=mask, sem="relaxed")
    else:
        tl.store(key_cells, of_keys * scale, mask=mask)
        tl.store(value_cells, of_values, mask=mask)


@triton.jit
def backward_table(
    tensors, table, order, dtable, groups, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program sums the gradient of one block of scores over many groups, and adds that to the table once."""
    blocks, head = tl.cdiv(_slot_count(geometry, False), BLOCK), tl.program_id(1)
    queries = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    keys = tl.program_id(0) // blocks * BLOCK + tl.arange(0, BLOCK)
    first_group, group_step = tl.program_id(2), tl.num_programs(2)
    result = tl.zeros([BLOCK, BLOCK], tl.float32)
    for turn in range(0, tl.cdiv(groups - first_group, group_step)):
        group = first_group + turn * group_step
        query, key = _locate(geometry, order, group, queries, False), _locate(geometry, order, group, keys, True)
        _q, _k, _do, _weights, dscores = _recompute(
            tensors, table, geometry, strides, heads, scale, head, query, key, ZERO_KEYS, D, BLOCK_D
        )
        result += dscores
    first_query = _locate(geometry, order, first_group, queries, False)
    first_key = _locate(geometry, order, first_group, keys, True)
    offsets, mask = _table_cells(geometry, head, first_query, first_key)
    tl.atomic_add(dtable + offsets, result, mask=mask, sem="relaxed")
