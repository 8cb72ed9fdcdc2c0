"""Sliding and transposed attention."""

import torch
import torch.nn.functional as F

from .basics import dot_product, like, linear, tokens, unit


def _projected(p, x, qkv_bias):
    return tokens(x) @ p["qkv.weight"].T + (p["qkv.bias"] if qkv_bias else 0)


def _heads(projected, num_heads):
    return [each.unflatten(2, (num_heads, -1)) for each in projected.chunk(3, -1)]


def _nearest(length, window_size, dilation):
    """For each pair of pixels of an axis: whether the second is in the first's window, and their row of the table."""
    is_seen = torch.zeros(length, length, dtype=torch.bool)
    for query in range(length):
        lattice = range(query % dilation, length, dilation)
        is_seen[query, sorted(lattice, key=lambda key: abs(key - query))[:window_size]] = True
    steps = torch.arange(length) // dilation
    return is_seen, (steps[:, None] - steps + window_size - 1) * is_seen


def sliding_attention(p, x, num_heads, window_size, dilation, qkv_bias):
    q, k, v = _heads(_projected(p, x, qkv_bias), num_heads)
    (in_rows, dy), (in_columns, dx) = (_nearest(length, window_size, dilation) for length in x.shape[2:])
    rows = torch.kron(dy * (2 * window_size - 1), torch.ones_like(dx)) + torch.kron(torch.ones_like(dy), dx)
    bias = p["bias_table"][rows].permute(2, 0, 1).where(torch.kron(in_rows, in_columns), -torch.inf)
    return like(linear(p, "proj", dot_product(q, k, v, q.shape[-1] ** -0.5, bias).flatten(2)), x)


def transposed_attention(p, x, num_heads, depthwise, qkv_bias):
    projected = _projected(p, x, qkv_bias)
    if depthwise:
        weight, bias = p["depthwise.weight"], p["depthwise.bias"] if qkv_bias else None
        projected = tokens(F.conv2d(like(projected, x), weight, bias, padding=1, groups=len(weight)))
    q, k, v = (each.permute(0, 2, 3, 1) for each in _heads(projected, num_heads))  # (B, heads, d, pixels)
    out = (p["temperature"] * unit(q) @ unit(k).mT).softmax(-1) @ v
    return like(linear(p, "proj", out.flatten(1, 2).mT), x)
