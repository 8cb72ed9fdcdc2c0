import math

import torch

from .basics import conv, dot_product, gelu, has, layer_norm, like, linear, part, pointwise, split_qkv, tokens, unit
from .hat import window_attention


def tdca(p, x, dictionary):
    cosine = unit(linear(p, "query", tokens(x))) @ unit(linear(p, "key", dictionary)).mT
    similarity = (cosine * (1 + p["sharpness"].clamp(0, 1) * math.log(dictionary.shape[-2]))).softmax(-1)
    return like(similarity @ linear(p, "value", dictionary), x), similarity


def adr(p, dictionary, similarity, x):
    a = similarity.transpose(1, 2)
    normal = (a - a.mean(2, keepdim=True)) / (a.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
    weights = (normal * p["norm_weight"][:, None] + p["norm_bias"][:, None]).softmax(2)
    return p["inertia"].sigmoid() * dictionary + (1 - p["inertia"].sigmoid()) * (weights @ tokens(x))


def acmsa(p, x, similarity, num_heads, category_size):
    q, k, v = split_qkv(p, x, num_heads)
    count = q.shape[1]
    size, temperature = min(count, category_size), p["log_temperature"].clamp(max=math.log(100)).exp()
    samples = []
    for sample, categories in enumerate(similarity.argmax(-1).tolist()):
        order = sorted(range(count), key=categories.__getitem__)  # Python's sort is stable
        filled = order + order[::-1][: -count % size]
        groups = [filled[start : start + size] for start in range(0, count, size)]
        results = [dot_product(*(t[sample : sample + 1, group] for t in (q, k, v)), temperature) for group in groups]
        samples.append(torch.cat(results, 1)[:, torch.tensor(order).argsort()])
    return like(linear(p, "proj", torch.cat(samples).flatten(2)), x)


def atd_layer(p, x, dictionary, num_heads, window_size, shift, category_size):
    n = layer_norm(p, "norm", x)
    qkv = pointwise(p, "qkv", n)
    x = x + window_attention(part(p, "window"), qkv, num_heads, window_size, shift)
    if has(p, "tdca"):
        retrieved, similarity = tdca(part(p, "tdca"), n, dictionary)
        x = x + retrieved
    if has(p, "acmsa"):
        x = x + acmsa(part(p, "acmsa"), qkv, similarity, num_heads, category_size)
    h = gelu(pointwise(p, "feed_forward.fc1", layer_norm(p, "feed_forward.norm", x)))
    x = x + pointwise(p, "feed_forward.fc2", h + gelu(conv(p, "feed_forward.depthwise", h)))
    return x, adr(part(p, "adr"), dictionary, similarity, x) if has(p, "adr") else dictionary


def atd_block(p, x, depth, **layer):
    h, dictionary = x, p.get("dictionary")
    for index in range(depth):
        h, dictionary = atd_layer(part(p, f"blocks.{index}"), h, dictionary, shift=index % 2 == 1, **layer)
    return x + conv(p, "conv", h)
