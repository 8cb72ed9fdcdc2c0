"""The plain form of each operation. It works under every transform, and it is what tracers and exporters record.

Nothing here branches on the size of a map, so one recorded graph serves every size. The groups are gathered by index,
and the attention scores are built in full.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..double_normalisation import doubly_normalised_weights
from ..groups import Groups
from ..lists import EMPTY, Lists, as_lists, gather, pick, scatter, visible_keys
from ..masks import zero_masked
from ..neighbourhoods import COLUMNS, ROWS, Neighbourhood, Overlapping, Tiles
from ..precision import forbidden_score, widen
from ..tracing import rearrange
from .derivatives import with_second_derivatives


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> Tensor:
    """Compute `ops.attention`, building all scores."""
    lists = as_lists(neighbourhood, q, k, table is not None)
    queries = gather(q * scale, lists.queries).transpose(2, 3)  # (B, G, heads, M, d)
    keys, values = (gather_keys(x, neighbourhood, lists, mask).transpose(2, 3) for x in (k, v))
    scores = queries @ keys.transpose(-1, -2)
    forbidden = forbidden_score(scores)
    if lists.rows is not None:  # looked up in the graph, or the file would hold the bias of every pair of pixels
        scores = scores + look_up_bias(table, lists.rows, scores, forbidden)
    if mask is not None or not isinstance(neighbourhood, Overlapping):
        scores = scores.masked_fill(~visible_keys(neighbourhood, lists, mask)[:, :, None, None], forbidden)
    out = scores.softmax(-1) @ values
    if lists.rows is not None or mask is not None or isinstance(neighbourhood, Groups):
        out = out.masked_fill(scores.amax(-1, keepdim=True) < forbidden / 2, 0)  # these queries have no key
    return scatter(out.transpose(2, 3), lists)


def gather_keys(x: Tensor, neighbourhood: Neighbourhood, lists: Lists, mask: Tensor | None) -> Tensor:
    """Gather keys or values, (B, G, K, heads, d). Those that are masked or beyond the map are zero."""
    x = zero_masked(x, mask)
    if isinstance(neighbourhood, Overlapping):
        return gather(x, lists.keys).masked_fill((lists.keys == EMPTY)[..., None, None], 0)
    if isinstance(neighbourhood, Groups) and x.requires_grad:  # a key's gradient may be a sum over all groups
        return gather(widen(x), lists.keys).to(x.dtype)
    return gather(x, lists.keys)


def look_up_bias(table: Tensor | None, rows: Tensor, like: Tensor, forbidden: float) -> Tensor:
    """Return the bias of each pair, (G, heads, M, K), in the dtype of ``like``. None of it is below ``forbidden``."""
    if table is None:
        return like.new_zeros(()).masked_fill(rows[:, None] == EMPTY, forbidden)
    # A row's gradient is a long sum, so the lookup is in full precision. EMPTY gets a new first row.
    table = F.pad(widen(table).clamp_min(forbidden), (0, 0, 1, 0), value=forbidden)
    return F.embedding(rows + 1, table).to(like.dtype).permute(0, 3, 1, 2)


def differentiable_twice(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    neighbourhood: Neighbourhood,
    table: Tensor | None,
    scale: float,
    mask: Tensor | None,
) -> Tensor:
    """Pass on a kernel's result for these arguments of `attention`, with the reference's second derivatives."""

    def plain(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None) -> Tensor:
        return attention(widen(q), widen(k), widen(v), neighbourhood, table, scale, mask)

    return with_second_derivatives(out, plain, q, k, v, table)


def additive_context(q: Tensor, k: Tensor, logits: Tensor, neighbourhood: Tiles) -> Tensor:
    """Compute `ops.additive_context`."""
    if neighbourhood in (ROWS, COLUMNS):
        along = 2 if neighbourhood == ROWS else 1
        return k * (widen(logits).softmax(along) * q).sum(along, keepdim=True).to(k.dtype)
    lists, logits = as_lists(neighbourhood, q, k, with_table=False), widen(logits)
    is_empty = (lists.keys == EMPTY)[..., None, None]
    weights = gather(logits, lists.keys).masked_fill(is_empty, torch.finfo(logits.dtype).min).softmax(2)
    summaries = (weights * gather(q, lists.keys)).sum(2)
    return k * pick(summaries, lists.places // lists.queries.shape[1]).to(k.dtype)


def linear_attention(x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Compute `ops.linear_attention`."""
    retrieved = doubly_normalised_weights(x, keys, mask).to(values.dtype) @ values
    return rearrange(retrieved.to(x.dtype), "b heads (h w) d -> b h w heads d", h=x.shape[1], w=x.shape[2])


def shift_channels(x: Tensor) -> Tensor:
    """Compute `ops.shift_channels`, by slices of the padded map."""
    group = int(x.shape[-1]) // 5
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    left = padded[:, 1:-1, 2:, :group]
    right = padded[:, 1:-1, :-2, group : 2 * group]
    up = padded[:, 2:, 1:-1, 2 * group : 3 * group]
    down = padded[:, :-2, 1:-1, 3 * group : 4 * group]
    return torch.cat([left, right, up, down, x[..., 4 * group :]], -1)
