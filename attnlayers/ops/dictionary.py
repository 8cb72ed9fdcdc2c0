"""The maths of ATD's token dictionary. The similarity map is (B, tokens, entries), in float32 or better."""

import torch
from torch import Tensor

from .precision import unit_norm, widen, without_autocast
from .tracing import fx_leaf


@fx_leaf
def cosine_attention(q: Tensor, k: Tensor, temperature: Tensor) -> Tensor:
    """The softmax over entries of ``temperature * cos(q, k)``, for q (B, tokens, r) and k (B, entries, r)."""
    with without_autocast(q):  # bfloat16 would tie many entries for the argmax
        keys = unit_norm(widen(k)) * widen(temperature)[:, None]
        # MKL is several times as fast on the gradients if the short axis r is not the innermost one.
        return (unit_norm(widen(q)) @ keys.transpose(-1, -2).contiguous()).softmax(-1)


@fx_leaf
def pool_by_similarity(x: Tensor, similarity: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``softmax over tokens of InstanceNorm(similarity^T)`` times the tokens x, (B, tokens, C)."""
    # The tokens move to the last axis, because CUDA's softmax over a long inner axis runs on very few threads.
    scores = widen(similarity).transpose(1, 2).contiguous()
    # This is an instance norm. The functions in torch.nn.functional refuse a single token.
    scores = torch.group_norm(scores, weight.shape[0], weight.to(scores.dtype), bias.to(scores.dtype))
    return scores.softmax(-1).to(x.dtype) @ x
