"""The maths of attention between channels."""

from torch import Tensor

from .masks import zero_masked
from .precision import widen, without_autocast
from .tracing import fx_leaf, rearrange


@fx_leaf
def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Compute ``softmax(t Q^T K) V^T`` in each head, with each channel of Q and K at unit length over the pixels.

    Args:
        q: The queries, (B, H, W, heads, d).
        k: The keys, of the same shape.
        v: The values, of the same shape.
        temperature: The factor t, one for each head.
        mask: Booleans, (B, H, W). Pixels where it is False take no part in the scores.

    Returns:
        A map of the values' shape.

    Raises:
        ValueError: If the mask does not fit.
    """
    pattern = "b h w heads d -> b heads (h w) d"
    with without_autocast(q):  # the sums run over all pixels
        q, k = (widen(zero_masked(x, mask)) for x in (q, k))
        query_factors, key_factors = (x.square().sum((1, 2)).clamp_min(1e-24).rsqrt() for x in (q, k))
        products = rearrange(q, pattern).transpose(-1, -2) @ rearrange(k, pattern)
        cosines = products * query_factors[..., None] * key_factors[..., None, :]
        weights = (cosines * temperature.reshape(-1, 1, 1)).softmax(-1)
    out = rearrange(v, pattern) @ weights.to(v.dtype).transpose(-1, -2)
    return rearrange(out, "b heads (h w) d -> b h w heads d", h=v.shape[1], w=v.shape[2])
