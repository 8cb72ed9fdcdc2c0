"""The operations that have several backends. Each checks its arguments, and hands them to the chosen one."""

from torch import Tensor

from .backends import eager, native, reference, sdpa, triton
from .groups import Groups, checked_groups
from .masks import check_mask, zero_masked
from .neighbourhoods import WHOLE, Categories, Neighbourhood, Tiles, table_rows
from .precision import forbidden_score
from .seam import Backend, choose
from .tracing import fx_leaf

ATTENTION = (
    Backend("native", native.attention, native.attention_obstacle),
    Backend("triton", triton.attention, triton.obstacle, automatic=False),
    Backend("sdpa", sdpa.attention, sdpa.obstacle),
    Backend("reference", reference.attention),
)
ADDITIVE = (
    Backend("native", native.additive_context, native.additive_obstacle),
    Backend("eager", eager.additive_context, eager.additive_obstacle),
    Backend("reference", reference.additive_context),
)
LINEAR = (
    Backend("native", native.linear_attention, native.linear_obstacle),
    Backend("reference", reference.linear_attention),
)
SHIFT = (
    Backend("native", native.shift_channels, native.shift_obstacle),
    Backend("eager", eager.shift_channels, eager.shift_obstacle),
    Backend("reference", reference.shift_channels),
)


@fx_leaf
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None = None,
    scale: Tensor | float | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute ``softmax(scale q k^T + bias) v`` for each query, over the keys of its neighbourhood.

    A query that is left with no key gives zeros, and zero gradients.

    Args:
        q: The queries, (B, H, W, heads, d).
        k: The keys, of the same shape. With `WHOLE`, their map may have another height and width.
        v: The values, one for each key. Their width may differ from d.
        neighbourhood: Which keys each query sees: `Tiles`, `Sliding`, `Overlapping`, `Categories` or `Groups`.
        table: The bias, (rows, heads). The neighbourhood says which row a pair has. It may be a parameter or a
            computed tensor, and gets its gradient. A bias of minus infinity forbids a pair.
        scale: The default is ``1 / sqrt(d)``. A tensor, of one value or one for each head, gets its gradient.
        mask: Booleans over the keys, (B, H, W). Keys where it is False take no part.

    Returns:
        The result for each query, (B, H, W, heads, width of the values).

    Raises:
        ValueError: If the shapes do not fit one another or the neighbourhood, or an index of `Groups` is wrong.

    Examples:
        >>> import torch
        >>> q, k, v = torch.randn(3, 1, 30, 21, 4, 16)
        >>> attention(q, k, v, Tiles(4, 16), table=torch.zeros(7 * 31, 4)).shape
        torch.Size([1, 30, 21, 4, 16])
    """
    _check_maps(q, k, v, neighbourhood)
    check_mask(mask, k)
    batch, height, width, heads, head_width = q.shape
    if table is not None:
        _check_table(table, neighbourhood, heads)
    if isinstance(neighbourhood, Groups):
        neighbourhood = checked_groups(
            neighbourhood, height * width, None if table is None else table.shape[0], q.device
        )
    if isinstance(neighbourhood, Categories) and neighbourhood.labels.shape != (batch, height * width):
        raise ValueError(f"expected labels of shape (B, H W), not {tuple(neighbourhood.labels.shape)}")
    if isinstance(scale, Tensor):
        if scale.numel() not in (1, heads):
            raise ValueError(f"expected one scale, or one for each of {heads} heads, not {tuple(scale.shape)}")
        q, scale = (q * scale.reshape(-1, 1).to(q.device)).to(q.dtype), 1.0
    arguments = (q, k, v, neighbourhood, table, int(head_width) ** -0.5 if scale is None else scale, mask)
    return choose(ATTENTION, *arguments).compute(*arguments)


def _check_maps(q: Tensor, k: Tensor, v: Tensor, neighbourhood: Neighbourhood) -> None:
    if not isinstance(neighbourhood, Neighbourhood):
        raise ValueError(f"expected a neighbourhood such as ops.Tiles(8, 8), not {neighbourhood!r}")
    have_five_axes = q.ndim == k.ndim == v.ndim == 5
    if not have_five_axes or k.shape[:4] != v.shape[:4] or q.shape[0] != k.shape[0] or q.shape[3:] != k.shape[3:]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"expected q and k of shape (B, H, W, heads, d), and a value for each key, not {shapes}")
    if neighbourhood != WHOLE and q.shape[1:3] != k.shape[1:3]:
        sizes = f"{tuple(q.shape[1:3])} and {tuple(k.shape[1:3])}"
        raise ValueError(f"the maps of queries and keys are {sizes}, and only ops.WHOLE takes two sizes")


def _check_table(table: Tensor, neighbourhood: Neighbourhood, heads: int) -> None:
    has_any_length = isinstance(neighbourhood, Groups) and neighbourhood.rows is not None
    if (
        table.ndim != 2
        or table.shape[1] != heads
        or not (has_any_length or table.shape[0] == table_rows(neighbourhood))
    ):
        rows = "rows" if has_any_length else table_rows(neighbourhood)
        name = "Groups" if has_any_length else neighbourhood
        raise ValueError(f"{name} needs a bias table of shape ({rows}, {heads}), not {tuple(table.shape)}")


@fx_leaf
def additive_context(
    q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles, *, mask: Tensor | None = None
) -> Tensor:
    """Compute ``k * sum_i softmax(logits)_i q_i``, where the softmax and the sum run over each tile.

    Args:
        q: The queries, (B, H, W, heads, d).
        k: The keys, of the same shape.
        logits: One for each query, (B, H, W, heads, 1).
        neighbourhood: The tiles to sum over.
        mask: Booleans, (B, H, W). Pixels where it is False take no part in the sum.

    Returns:
        A map of the keys' shape.

    Raises:
        ValueError: If the neighbourhood is not `Tiles`, or the shapes do not fit one another.
    """
    if not isinstance(neighbourhood, Tiles):
        raise ValueError(f"additive attention sums over Tiles, not over {type(neighbourhood).__name__}")
    if q.ndim != 5 or k.shape != q.shape or logits.shape != (*q.shape[:4], 1):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, logits))
        raise ValueError(f"expected q and k of shape (B, H, W, heads, d), and logits with a d of 1, not {shapes}")
    if mask is not None:
        q, logits = zero_masked(q, mask), logits.masked_fill(~mask[..., None, None], forbidden_score(logits))
    return choose(ADDITIVE, q, k, logits, neighbourhood).compute(q, k, logits, neighbourhood)


@fx_leaf
def linear_attention(x: Tensor, keys: Tensor, values: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Compute ``doubly_normalised_weights(x, keys) values`` in each head.

    Args:
        x: The queries, (B, H, W, heads, d).
        keys: The keys of S slots, (heads, S, d).
        values: Their values, of the same shape.
        mask: Booleans, (B, H, W). Pixels where it is False have no effect on the others.

    Returns:
        A map of the queries' shape and dtype.

    Raises:
        ValueError: If the shapes do not fit one another.
    """
    if x.ndim != 5 or keys.ndim != 3 or keys.shape[::2] != x.shape[3:] or values.shape != keys.shape:
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, keys, values))
        raise ValueError(f"expected x of shape (B, H, W, heads, d), and keys and values of (heads, S, d), not {shapes}")
    check_mask(mask, x)
    return choose(LINEAR, x, keys, values, mask).compute(x, keys, values, mask)


@fx_leaf
def shift_channels(x: Tensor) -> Tensor:
    """Move four fifths of a (B, H, W, C) map's channels one pixel left, right, up and down."""
    if x.ndim != 4:
        raise ValueError(f"expected tokens of shape (B, H, W, C), not {tuple(x.shape)}")
    return choose(SHIFT, x).compute(x)
