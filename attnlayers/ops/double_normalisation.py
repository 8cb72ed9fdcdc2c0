"""The maths of linear attention with double normalisation."""

from torch import Tensor

from .masks import check_mask
from .precision import forbidden_score, widen
from .tracing import fx_leaf, rearrange


@fx_leaf
def doubly_normalised_weights(x: Tensor, memory: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute the weights of linear attention: a softmax over the pixels, divided by its sum over the slots.

    Both steps are taken in logarithms, where nothing underflows and no epsilon is needed.

    Args:
        x: The queries, (B, H, W, heads, d).
        memory: The keys of S slots, (heads, S, d).
        mask: Booleans, (B, H, W). Pixels where it is False take no part in the softmax's sum.

    Returns:
        The weights, (B, heads, H W, S), in at least float32.

    Raises:
        ValueError: If the mask does not fit.
    """
    check_mask(mask, x)
    # The pixels are the last axis, because CUDA's softmax over a long inner axis runs on very few threads.
    scores = widen(memory @ rearrange(x, "b h w heads d -> b heads d (h w)"))
    if mask is None:
        return scores.log_softmax(-1).softmax(-2).transpose(-1, -2)
    log_sums = scores.masked_fill(~mask.flatten(1)[:, None, None], forbidden_score(scores)).logsumexp(-1, keepdim=True)
    return (scores - log_sums).softmax(-2).transpose(-1, -2)
