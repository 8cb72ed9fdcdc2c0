import torch
import torch.nn.functional as F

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
    tokens,
    ungroup,
    unit,
)


def shift_conv(p, x, out_dim=None):
    g, (height, width) = x.shape[1] // 5, x.shape[2:]
    padded = F.pad(x, (1, 1, 1, 1))
    sources = [(0, 1), (0, -1), (1, 0), (-1, 0)]  # moving left reads from the right, and so on
    moved = [
        padded[:, i * g : (i + 1) * g, 1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]
        for i, (dy, dx) in enumerate(sources)
    ]
    return pointwise(p, "mix", torch.cat([*moved, x[:, 4 * g :]], 1), out_dim or x.shape[1])


def fem(p, x, mlp_ratio=2):
    return shift_conv(part(p, "reduce"), gelu(shift_conv(part(p, "expand"), x, scaled(x, mlp_ratio))), x.shape[1])


def additive_heads(p, x, groups_of_head):
    d = x.shape[1] // len(groups_of_head)
    queries, keys = (linear(p, name, tokens(x)).split(d, -1) for name in ("query", "key"))
    heads = []
    for head, groups in enumerate(groups_of_head):
        results = []
        for group in groups:
            q, k = queries[head][:, group], keys[head][:, group]
            alpha = (q @ p["pool"][head] / d**0.5).softmax(1)
            summary = (alpha[..., None] * q).sum(1, keepdim=True)
            results.append(unit(q) + (k * summary) @ p["transform"][head].T + p["transform_bias"][head])
        heads.append(ungroup(results, groups))
    return torch.cat(heads, -1)


def softmax_heads(p, x, groups_of_head):
    q, k, v = split_qkv(p, x, len(groups_of_head))
    heads = []
    for head, groups in enumerate(groups_of_head):
        results = [
            dot_product(*(t[:, group, head : head + 1] for t in (q, k, v)), q.shape[-1] ** -0.5) for group in groups
        ]
        heads.append(ungroup(results, groups))
    return torch.cat(heads, 2).flatten(2)


def eaa(p, x, num_heads):
    return like(linear(p, "proj", additive_heads(part(p, "heads"), x, [groups_by(x, lambda y, z: 0)] * num_heads)), x)


def mlaw(p, x, kernel, window_size, num_heads=None, head_split=None):
    rows, columns, windows = head_split or (num_heads // 4, num_heads // 4, num_heads // 2)
    groups_of_head = (
        [groups_by(x, lambda row, column: row)] * rows
        + [groups_by(x, lambda row, column: column)] * columns
        + [groups_by(x, lambda row, column: (row // window_size, column // window_size))] * windows
    )
    heads = {"additive": additive_heads, "softmax": softmax_heads}[kernel]
    return like(linear(p, "proj", heads(part(p, "heads"), x, groups_of_head)), x)


def mlaab(p, x, kernel, mlp_ratio=2, **attention):
    x = x + fem(part(p, "fem"), layer_norm(p, "norm1", x), mlp_ratio)
    return x if kernel == "none" else x + mlaw(part(p, "attention"), layer_norm(p, "norm2", x), kernel, **attention)


def mlaan(p, image, scale, depth, **attention):
    x = shallow = conv(p, "head", image - 0.5)
    for index in range(depth):
        x = mlaab(part(p, f"blocks.{index}"), x, **attention)
    bicubic = F.interpolate(image, scale_factor=scale, mode="bicubic")
    return F.pixel_shuffle(conv(p, "tail", x + shallow), scale) + bicubic
