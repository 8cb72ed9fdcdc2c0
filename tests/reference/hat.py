import torch

from .basics import (
    conv,
    dot_product,
    gelu,
    groups_by,
    layer_norm,
    like,
    linear,
    part,
    pointwise,
    scaled,
    split_qkv,
    ungroup,
)


def _bias(table, query_rows, query_columns, key_rows, key_columns, queries, keys):
    """``queries`` is the width of their window, and ``keys`` the height and width of theirs."""
    dy, dx = query_rows[:, None] - key_rows, query_columns[:, None] - key_columns
    return table[(dy + keys[0] - 1) * (queries + keys[1] - 1) + dx + keys[1] - 1].permute(2, 0, 1)


def window_attention(p, x, num_heads, window_size, shift, projected=False, dilation=1, qkv_bias=True):
    sides, width = window_size if isinstance(window_size, tuple) else (window_size, window_size), x.shape[3]
    q, k, v = split_qkv(p if qkv_bias else p | {"qkv.bias": 0}, x, num_heads, projected)

    def tile(pixel, side):
        return pixel % dilation, (pixel // dilation - shift * (side // 2)) // side

    groups = groups_by(x, lambda row, column: (tile(row, sides[0]), tile(column, sides[1])))
    results = []
    for group in groups:
        place = (group // width // dilation, group % width // dilation)
        bias = _bias(p["bias_table"], *place, *place, sides[1], sides)
        results.append(dot_product(q[:, group], k[:, group], v[:, group], q.shape[-1] ** -0.5, bias))
    return like(linear(p, "proj", ungroup(results, groups).flatten(2)), x)


def oca(p, x, num_heads, window_size, overlap_ratio):
    m, (height, width) = window_size, x.shape[2:]
    side = m + int(overlap_ratio * m)
    q, k, v = split_qkv(p, x, num_heads)
    key_rows, key_columns = torch.arange(side**2) // side, torch.arange(side**2) % side
    groups = groups_by(x, lambda row, column: (row // m, column // m))
    results = []
    for group in groups:
        top, left = group[0] // width, group[0] % width
        rows, columns = top + key_rows - (side - m) // 2, left + key_columns - (side - m) // 2
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        keys, values = (t[:, (rows * width + columns) * inside] * inside[:, None, None] for t in (k, v))
        bias = _bias(
            p["bias_table"], group // width - top, group % width - left, key_rows, key_columns, m, (side, side)
        )
        results.append(dot_product(q[:, group], keys, values, q.shape[-1] ** -0.5, bias))
    return like(linear(p, "proj", ungroup(results, groups).flatten(2)), x)


def cab(p, x, compress_ratio=3, squeeze_factor=None, use_gate=True):
    h = conv(p, "expand", gelu(conv(p, "compress", x, max(scaled(x, 1 / compress_ratio), 1))))
    if not use_gate:
        return h
    squeezed = max(x.shape[1] // 30, 6) if squeeze_factor is None else max(scaled(x, 1 / squeeze_factor), 1)
    return (
        h * pointwise(p, "gate.fc2", pointwise(p, "gate.fc1", h.mean((2, 3), keepdim=True), squeezed).relu()).sigmoid()
    )


def _feed_forward(p, x, mlp_ratio):
    hidden = gelu(pointwise(p, "feed_forward.mlp.fc1", layer_norm(p, "feed_forward.norm", x), scaled(x, mlp_ratio)))
    return x + pointwise(p, "feed_forward.mlp.fc2", hidden)


def hab(p, x, num_heads, window_size, shift, mlp_ratio=2, cab_weight=0.01, use_cab=True, drop_path=0, **channel):
    """In eval mode, where ``drop_path`` does nothing."""
    n = layer_norm(p, "norm", x)
    x = x + window_attention(part(p, "attention"), n, num_heads, window_size, shift)
    return _feed_forward(p, x + cab_weight * cab(part(p, "cab"), n, **channel) if use_cab else x, mlp_ratio)


def ocab(p, x, mlp_ratio=2, **window):
    return _feed_forward(p, x + oca(part(p, "attention"), layer_norm(p, "norm", x), **window), mlp_ratio)


def rhag(p, x, depth, num_heads, window_size, overlap_ratio, shift=True, mlp_ratio=2, use_ocab=True, **others):
    h, both = x, {"num_heads": num_heads, "window_size": window_size, "mlp_ratio": mlp_ratio}
    for index in range(depth):
        h = hab(part(p, f"blocks.{index}"), h, shift=shift and index % 2 == 1, **both, **others)
    if use_ocab:
        h = ocab(part(p, "overlap.0"), h, overlap_ratio=overlap_ratio, **both)
    return x + conv(p, "conv", h)
