"""The operations that have several backends. Each checks its arguments, and hands them to the chosen one."""

from torch import Tensor

from .backends import eager, native, reference, sdpa, triton
from .neighbourhoods import Categories, Neighbourhood, Tiles, table_side
from .seam import Backend, choose
from .tracing import fx_leaf

ATTENTION = (
    Backend("native", native.attention, native.attention_obstacle),
    Backend("triton", triton.attention, triton.obstacle, automatic=False),
    Backend("sdpa", sdpa.attention, sdpa.obstacle),
    Backend("reference", reference.attention),
)
ADDITIVE = (Backend("eager", eager.additive_context), Backend("reference", reference.additive_context))
SHIFT = (Backend("eager", eager.shift_channels, eager.shift_obstacle), Backend("reference", reference.shift_channels))


@fx_leaf
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None = None,
    scale: Tensor | float | None = None,
) -> Tensor:
    """``softmax(scale q k^T + bias) v`` within each neighbourhood.

    Args:
        q: Queries, (B, H, W, heads, d), as are the keys, the values and the result.
        k: Keys.
        v: Values.
        neighbourhood: Which keys each query sees.
        table: The relative position bias of square windows, (S * S, heads). For windows of M queries and
            K keys a side, S = M + K - 1, and the row is ``(yq - yk + K - 1) S + (xq - xk + K - 1)``.
        scale: ``1 / sqrt(d)`` if left out. A tensor, of one value or one for each head, gets its gradient.

    Raises:
        ValueError: If the shapes do not fit, or there is a table and the neighbourhood is not square windows.
    """
    if q.ndim != 5 or not q.shape == k.shape == v.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"expected q, k and v of one shape, (B, H, W, heads, d), not {shapes}")
    if table is not None and table.shape != (shape := (table_side(neighbourhood) ** 2, q.shape[3])):
        raise ValueError(f"{neighbourhood} needs a bias table of shape {shape}, not {tuple(table.shape)}")
    if isinstance(neighbourhood, Categories) and neighbourhood.labels.shape != (q.shape[0], q.shape[1] * q.shape[2]):
        raise ValueError(f"expected labels of shape (B, H W), not {tuple(neighbourhood.labels.shape)}")
    if isinstance(scale, Tensor):
        if scale.numel() not in (1, q.shape[3]):
            raise ValueError(f"expected one scale, or one for each of {q.shape[3]} heads, not {tuple(scale.shape)}")
        q, scale = (q * scale.reshape(-1, 1).to(q.device)).to(q.dtype), 1.0
    arguments = (q, k, v, neighbourhood, table, int(q.shape[-1]) ** -0.5 if scale is None else scale)
    return choose(ATTENTION, *arguments).compute(*arguments)


@fx_leaf
def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """``k * sum_i softmax(logits)_i q_i``, the softmax and the sum running over each neighbourhood.

    Args:
        q: Queries, (B, H, W, heads, d), as are the keys and the result.
        k: Keys.
        logits: One for each query, (B, H, W, heads, 1).
        neighbourhood: The tiles to sum over.

    Raises:
        ValueError: If the neighbourhood is not a grid of tiles.
    """
    if not isinstance(neighbourhood, Tiles):
        raise ValueError(f"additive attention sums over Tiles, not over {type(neighbourhood).__name__}")
    return choose(ADDITIVE, q, k, logits, neighbourhood).compute(q, k, logits, neighbourhood)


@fx_leaf
def shift_channels(x: Tensor) -> Tensor:
    """Move four fifths of a (B, H, W, C) map's channels one pixel left, right, up and down."""
    return choose(SHIFT, x).compute(x)
