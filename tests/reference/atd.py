import math

import torch

from .basics import conv, dot_product, gelu, layer_norm, like, linear, part, pointwise, scaled, split_qkv, tokens, unit
from .hat import window_attention


def tdca(p, x, dictionary, reduced_dim=-1, num_tokens=64):
    cosine = unit(linear(p, "query", tokens(x), reduced_dim)) @ unit(linear(p, "key", dictionary)).mT
    similarity = (cosine * (1 + p["sharpness"].clamp(0, 1) * math.log(num_tokens))).softmax(-1)
    return like(similarity @ linear(p, "value", dictionary), x), similarity


def adr(p, dictionary, similarity, x, num_tokens=64):
    a = similarity.transpose(1, 2)
    normal = (a - a.mean(2, keepdim=True)) / (a.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
    weights = (normal * p["norm_weight"].reshape(num_tokens, 1) + p["norm_bias"][:, None]).softmax(2)
    return p["inertia"].sigmoid() * dictionary + (1 - p["inertia"].sigmoid()) * (weights @ tokens(x))


def acmsa(p, x, similarity, num_heads, category_size, projected=False):
    q, k, v = split_qkv(p, x, num_heads, projected)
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


def atd_layer(
    p,
    x,
    dictionary,
    num_heads,
    window_size,
    shift,
    category_size,
    num_tokens=64,
    reduced_dim=8,
    mlp_ratio=1,
    kernel_size=7,
    use_tdca=True,
    use_adr=True,
    use_acmsa=True,
):
    n = layer_norm(p, "norm", x)
    qkv = pointwise(p, "qkv", n)
    x = x + window_attention(part(p, "window"), qkv, num_heads, window_size, shift, projected=True)
    if use_tdca:
        retrieved, similarity = tdca(part(p, "tdca"), n, dictionary, reduced_dim, num_tokens)
        x = x + retrieved
    if use_tdca and use_acmsa:
        x = x + acmsa(part(p, "acmsa"), qkv, similarity, num_heads, category_size, projected=True)
    h = gelu(pointwise(p, "feed_forward.fc1", layer_norm(p, "feed_forward.norm", x), scaled(x, mlp_ratio)))
    local = conv(p, "feed_forward.depthwise", h, size=kernel_size, groups=h.shape[1])
    x = x + pointwise(p, "feed_forward.fc2", h + gelu(local))
    return x, adr(part(p, "adr"), dictionary, similarity, x, num_tokens) if use_tdca and use_adr else dictionary


def atd_block(p, x, depth, shift=True, use_adr=True, **layer):
    h, dictionary = x, p.get("dictionary")
    for index in range(depth):
        own = {"shift": shift and index % 2 == 1, "use_adr": use_adr and index < depth - 1}
        h, dictionary = atd_layer(part(p, f"blocks.{index}"), h, dictionary, **own, **layer)
    return x + conv(p, "conv", h)
