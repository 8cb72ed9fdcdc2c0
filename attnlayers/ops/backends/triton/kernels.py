# mypy: ignore-errors
# Triton reads annotations as part of its own language, so only the compile-time arguments carry one.
"""Neighbourhood attention, forward and backward, reading q, k and v in place from channels-last maps.

``geometry`` is (height, width, tile height, tile width, first row, first column, reach, tiles down, tiles
across). A *group* is one tile of one sample; a *slot* is a place among a group's queries or keys; a *token*
is a pixel of the whole batch. Categories are tiles of a 1 x (H W) map, looked up through ``order``.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(geometry, order, group, slots, KEYS: tl.constexpr):
    """The slots' tokens; whether memory holds them; whether they take part; their rows and columns."""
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
        stored = exists & (x < width)
        tokens = first + tl.load(order + first + x, mask=stored, other=0)
    else:
        stored = exists & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        tokens = first + y.to(tl.int64) * width + x
    return tokens, stored, exists, rows, columns


@triton.jit
def _cells(pointer, tokens, stride, head, present, D: tl.constexpr, BLOCK_D: tl.constexpr):
    channels = tl.arange(0, BLOCK_D)
    return pointer + tokens[:, None] * stride + head * D + channels[None, :], present[:, None] & (channels[None, :] < D)


@triton.jit
def _load(pointer, tokens, stride, head, present, D: tl.constexpr, BLOCK_D: tl.constexpr):
    cells, mask = _cells(pointer, tokens, stride, head, present, D, BLOCK_D)
    return tl.load(cells, mask=mask, other=0.0)


@triton.jit
def _table_cells(geometry, head, query, key):
    """Each pair's offset in the (heads, S, S) table, and whether it has one."""
    keys = geometry[3] + 2 * geometry[6]
    side = geometry[3] + keys - 1
    start = head * side * side + (keys - 1) * (side + 1)
    offsets = start + (query[3] * side + query[4])[:, None] - (key[3] * side + key[4])[None, :]
    return offsets, query[2][:, None] & key[2][None, :]


@triton.jit
def _scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS: tl.constexpr):
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    if table is not None:
        offsets, mask = _table_cells(geometry, head, query, key)
        scores += tl.load(table + offsets, mask=mask, other=0.0)
    # Finite, so that a block with no key at all leaves the running maximum usable.
    return tl.where((key[2] if ZERO_KEYS else key[1])[None, :], scores, -1e30)


@triton.jit
def forward(
    Q, K, V, table, order, out, lse, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one block of one group's queries in one head, with an online softmax over its keys."""
    blocks, head = tl.cdiv(geometry[2] * geometry[3], BLOCK), tl.program_id(1)
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    query = _locate(geometry, order, group, block * BLOCK + tl.arange(0, BLOCK), False)
    q = _load(Q, query[0], strides[0], head, query[1], D, BLOCK_D)
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, (geometry[2] + 2 * geometry[6]) * (geometry[3] + 2 * geometry[6]), BLOCK):
        key = _locate(geometry, order, group, start + tl.arange(0, BLOCK), True)
        k = _load(K, key[0], strides[1], head, key[1], D, BLOCK_D)
        v = _load(V, key[0], strides[2], head, key[1], D, BLOCK_D)
        scores = _scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        result = result * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = higher
    cells, mask = _cells(out, query[0], heads * D, head, query[1], D, BLOCK_D)
    tl.store(cells, result / total[:, None], mask=mask)
    tl.store(lse + query[0] * heads + head, peak + tl.log(total), mask=query[1])


@triton.jit
def _pair(
    tensors, table, geometry, strides, heads, scale, head, query, key,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Recompute a block of queries against a block of keys: the weights, and the scores' gradient."""
    Q, K, V, dout, lse, delta = tensors
    q = _load(Q, query[0], strides[0], head, query[1], D, BLOCK_D)
    k = _load(K, key[0], strides[1], head, key[1], D, BLOCK_D)
    v = _load(V, key[0], strides[2], head, key[1], D, BLOCK_D)
    do = _load(dout, query[0], heads * D, head, query[1], D, BLOCK_D)
    normaliser = tl.load(lse + query[0] * heads + head, mask=query[1], other=1e30)  # absent queries weigh 0
    mean = tl.load(delta + query[0] * heads + head, mask=query[1], other=0.0)
    weights = tl.exp(_scores(q, k, table, geometry, head, query, key, scale, ZERO_KEYS) - normaliser[:, None])
    return q, k, do, weights, weights * (tl.dot(do, tl.trans(v), input_precision="ieee") - mean[:, None])


@triton.jit
def backward_queries(
    tensors, table, order, dq, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks, head = tl.cdiv(geometry[2] * geometry[3], BLOCK), tl.program_id(1)
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    query = _locate(geometry, order, group, block * BLOCK + tl.arange(0, BLOCK), False)
    result = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, (geometry[2] + 2 * geometry[6]) * (geometry[3] + 2 * geometry[6]), BLOCK):
        key = _locate(geometry, order, group, start + tl.arange(0, BLOCK), True)
        pair = _pair(tensors, table, geometry, strides, heads, scale, head, query, key, ZERO_KEYS, D, BLOCK_D)
        result += tl.dot(pair[4].to(pair[1].dtype), pair[1], input_precision="ieee")
    cells, mask = _cells(dq, query[0], heads * D, head, query[1], D, BLOCK_D)
    tl.store(cells, result * scale, mask=mask)


@triton.jit
def backward_keys(
    tensors, table, order, dk, dv, geometry, strides, heads, scale,
    ZERO_KEYS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv((geometry[2] + 2 * geometry[6]) * (geometry[3] + 2 * geometry[6]), BLOCK)
    group, block, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.program_id(1)
    key = _locate(geometry, order, group, block * BLOCK + tl.arange(0, BLOCK), True)
    of_keys, of_values = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(0, geometry[2] * geometry[3], BLOCK):
        query = _locate(geometry, order, group, start + tl.arange(0, BLOCK), False)
        pair = _pair(tensors, table, geometry, strides, heads, scale, head, query, key, ZERO_KEYS, D, BLOCK_D)
        of_keys += tl.dot(tl.trans(pair[4].to(pair[0].dtype)), pair[0], input_precision="ieee")
        of_values += tl.dot(tl.trans(pair[3].to(pair[2].dtype)), pair[2], input_precision="ieee")
    key_cells, mask = _cells(dk, key[0], heads * D, head, key[1], D, BLOCK_D)
    value_cells, mask = _cells(dv, key[0], heads * D, head, key[1], D, BLOCK_D)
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
    """A program sums one block of a window's scores over many groups, and adds that to the table once."""
    blocks, head = tl.cdiv(geometry[2] * geometry[3], BLOCK), tl.program_id(1)
    queries = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    keys = tl.program_id(0) // blocks * BLOCK + tl.arange(0, BLOCK)
    result = tl.zeros([BLOCK, BLOCK], tl.float32)
    for turn in range(0, tl.cdiv(groups - tl.program_id(2), tl.num_programs(2))):
        group = tl.program_id(2) + turn * tl.num_programs(2)
        query, key = _locate(geometry, order, group, queries, False), _locate(geometry, order, group, keys, True)
        result += _pair(tensors, table, geometry, strides, heads, scale, head, query, key, ZERO_KEYS, D, BLOCK_D)[4]
    first = tl.program_id(2)
    offsets, mask = _table_cells(
        geometry, head, _locate(geometry, order, first, queries, False), _locate(geometry, order, first, keys, True)
    )
    tl.atomic_add(dtable + offsets, result, mask=mask, sem="relaxed")
