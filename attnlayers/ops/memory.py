"""The maths of linear attention with double normalisation."""

from torch import Tensor

from .precision import widen
from .tracing import fx_leaf


@fx_leaf
def memory_weights(x: Tensor, keys: Tensor) -> Tensor:
    """Doubly normalised weights of the (B, heads, N, d) tokens for the (heads, S, d) ``keys``: (B, heads, N, S).

    A softmax over the tokens and then a division by the sum over the slots, taken in logarithms, where
    nothing underflows and no epsilon is needed.
    """
    return widen(x @ keys.transpose(-1, -2)).log_softmax(-2).softmax(-1)
