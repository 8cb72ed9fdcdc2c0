import math
from collections import defaultdict

import torch
import torch.nn.functional as F


def part(p, prefix):
    return {key[len(prefix) + 1 :]: value for key, value in p.items() if key.startswith(prefix + ".")}


def tokens(x):
    """(B, C, H, W) to (B, H W, C), in row-major order."""
    return x.flatten(2).transpose(1, 2)


def like(t, x):
    return t.transpose(1, 2).reshape(x.shape[0], -1, *x.shape[2:])


def scaled(x, ratio):
    """The channels of ``x`` times a ratio, rounded down."""
    return math.floor(round(x.shape[1] * ratio, 6))


def linear(p, name, t, width=-1):
    """A ``width`` that the settings give makes this fail for a weight of another width."""
    return t @ p[f"{name}.weight"].reshape(width, t.shape[-1]).T + p[f"{name}.bias"]


def pointwise(p, name, x, width=-1):
    return like(linear(p, name, tokens(x), width), x)


def conv(p, name, x, width=-1, size=3, groups=1):
    weight = p[f"{name}.weight"]
    assert weight.shape[1:] == (x.shape[1] // groups, size, size), name
    return F.conv2d(x, weight, p[f"{name}.bias"].reshape(width), padding=size // 2, groups=groups)


def layer_norm(p, name, x):
    centred = x - x.mean(1, keepdim=True)
    normal = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
    return normal * p[f"{name}.weight"][:, None, None] + p[f"{name}.bias"][:, None, None]


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def unit(t):
    return t / t.square().sum(-1, keepdim=True).sqrt()


def groups_by(x, label):
    """Lists of the token indices whose (row, column) have the same label."""
    height, width = x.shape[2:]
    groups = defaultdict(list)
    for index in range(height * width):
        groups[label(*divmod(index, width))].append(index)
    return [torch.tensor(group) for group in groups.values()]


def ungroup(results, groups):
    """Put each group's (B, tokens, ...) results back in token order."""
    return torch.cat(results, 1)[:, torch.cat(groups).argsort()]


def dot_product(q, k, v, scale, bias=0):
    """For (B, tokens, heads, d), with the whole score matrix."""
    weights = (torch.einsum("bqnd,bknd->bnqk", q, k) * scale + bias).softmax(-1)
    return torch.einsum("bnqk,bknd->bqnd", weights, v)


def split_qkv(p, x, num_heads, projected=False):
    qkv = tokens(x) if projected else linear(p, "qkv", tokens(x))
    return [each.reshape(*each.shape[:2], num_heads, -1) for each in qkv.chunk(3, -1)]
