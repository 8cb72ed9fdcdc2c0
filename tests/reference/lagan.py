import torch

from .basics import dot_product, like, tokens


def double_normalised(scores):
    """For (B, pixels, slots), in the paper's two steps."""
    a = scores.exp() / scores.exp().sum(1, keepdim=True)
    return a / a.sum(2, keepdim=True)


def linear_attention(p, x, num_heads=1, num_slots=64):
    assert p["key_memory"].shape[1] == num_slots
    heads = zip(tokens(x).chunk(num_heads, -1), p["key_memory"], p["value_memory"], strict=True)
    return x + like(torch.cat([double_normalised(f @ l1.T) @ l2 for f, l1, l2 in heads], -1), x)


def self_attention(p, x, num_heads=1, simplified=False):
    f = tokens(x)
    parts = [f, f, f] if simplified else [f @ weight.T for weight in p["qkv.weight"].chunk(3)]
    q, k, v = (part.reshape(*f.shape[:2], num_heads, -1) for part in parts)
    return x + like(dot_product(q, k, v, scale=1).flatten(2), x)
