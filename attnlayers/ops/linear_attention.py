"""The maths of linear attention with double normalisation."""

from torch import Tensor

from .precision import widen
from .tracing import fx_leaf


@fx_leaf
def doubly_normalised_weights(x: Tensor, keys: Tensor) -> Tensor:
    """Doubly normalised weights of the (B, heads, N, d) tokens for the (heads, S, d) ``keys``: (B, heads, N, S).

    A softmax over the tokens and then a division by the sum over the slots, taken in logarithms, where
    nothing underflows and no epsilon is needed.
    """
    # The tokens are the last axis, because CUDA's softmax over a long inner axis runs on very few threads.
    scores = widen(keys @ x.transpose(-1, -2))
    return scores.log_softmax(-1).softmax(-2).transpose(-1, -2)
