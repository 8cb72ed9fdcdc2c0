"""The attention patterns in plain PyTorch, as fast as we can write them. Every index is prepared before the timing."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attnlayers import ops

Form = Callable[..., Tensor]  # of q, k and v, each (1, H, W, heads, d), and the table if there is one


def by_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, bias)


def by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if bias is None else scores.add_(bias)).softmax(-1) @ v


CORES = {"SDPA": by_sdpa, "products": by_products}


def relative_rows(*sides: int) -> Tensor:
    """The bias table's row for each pair of pixels of a window with these sides."""
    places = torch.cartesian_prod(*map(torch.arange, sides))
    rows = torch.tensor(0)
    for axis, side in enumerate(sides):
        rows = rows * (2 * side - 1) + places[:, None, axis] - places[:, axis] + side - 1
    return rows


def reshaped(tiles: ops.Tiles, side: int, mask: Tensor | None) -> Iterator[tuple[str, Form]]:
    """Swin's way, for unshifted tiles that divide the map."""
    height, width = (each or side // tiles.dilation for each in (tiles.height, tiles.width))
    lengths = {"y": height, "x": width, "dy": tiles.dilation, "dx": tiles.dilation}
    as_map, as_tiles = "1 (down y dy) (across x dx) heads d", "(down across dy dx) heads (y x) d"
    rows, cut = relative_rows(height, width), partial(rearrange, pattern=f"{as_map} -> {as_tiles}", **lengths)
    hidden = None if mask is None else cut(~mask[..., None, None]).mT

    def form(core: Form, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        bias = None if table is None else table.T[None, :, rows].to(q.dtype)
        bias = bias if hidden is None else bias.masked_fill(hidden, -torch.inf)
        out = core(cut(q), cut(k), cut(v), bias)
        return rearrange(out, f"{as_tiles} -> {as_map}", down=side // height // tiles.dilation, **lengths)

    return ((f"reshapes and {name}", partial(form, core)) for name, core in CORES.items())


def whole() -> Iterator[tuple[str, Form]]:
    def form(core: Form, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = core(*(x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)), None)
        return out.transpose(1, 2).unflatten(1, q.shape[1:3])

    return ((name, partial(form, core)) for name, core in CORES.items())


def gathered(groups: ops.Groups) -> Iterator[tuple[str, Form]]:
    """For groups without empty places. Those that have the same rows share one call and one bias."""
    patterns, pattern_of_group = groups.rows.expand(len(groups.keys), -1, -1).unique(dim=0, return_inverse=True)
    order, counts = pattern_of_group.argsort(), pattern_of_group.bincount().tolist()
    queries, keys = groups.queries[order], groups.keys[order]
    places = queries.flatten().argsort()

    def cut(x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        tokens = x.flatten(0, 2).index_select(0, positions.flatten())
        return tokens.unflatten(0, positions.shape).transpose(1, 2).split(counts)

    def form(core: Form, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        biases = F.pad(table.T, (0, 1), value=-torch.inf)[:, patterns].transpose(0, 1).to(q.dtype).contiguous().split(1)
        parts = zip(cut(q, queries), cut(k, keys), cut(v, keys), biases, strict=True)
        out = torch.cat([core(*part).transpose(1, 2) for part in parts])
        return out.flatten(0, 1).index_select(0, places).view(q.shape)

    return ((f"gathers and {name}", partial(form, core)) for name, core in CORES.items())


def sliding(window: ops.Sliding, side: int) -> Iterator[tuple[str, Form]]:
    """Tiles of queries with a halo of keys, in two sizes."""
    size, steps = window.size, side // window.dilation
    for tile in (4, 8):
        queries = torch.arange(steps).view(-1, tile)
        keys = (queries[:, :1] - size // 2).clamp(0, steps - tile - size + 1) + torch.arange(tile + size - 1)
        in_window = keys[:, None] - (queries - size // 2).clamp(0, steps - size)[..., None]
        offsets = (queries[..., None] - keys[:, None] + size - 1).where(
            (in_window >= 0) & (in_window < size), -(size**4)
        )
        offsets = offsets.repeat(window.dilation, 1, 1)
        rows = offsets[:, None, :, None, :, None] * (2 * size - 1) + offsets[:, None, :, None, :]
        lists = []
        for each in (queries, keys):
            pixels = torch.cat([each * window.dilation + lattice for lattice in range(window.dilation)])
            lists.append((pixels[:, None, :, None] * side + pixels[:, None, :]).flatten(2).flatten(0, 1))
        groups = ops.Groups(*lists, rows.clamp_min(-1).reshape(*lists[0].shape, -1))
        yield from ((f"{name}, tiles of {tile}", form) for name, form in gathered(groups))


def flex(size: int, side: int) -> Form:
    """Sliding windows by compiled ``flex_attention``, without the bias."""

    def is_seen(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        y, x = ((each - size // 2).clamp(0, side - size) for each in (query // side, query % side))
        return (key // side >= y) & (key // side < y + size) & (key % side >= x) & (key % side < x + size)

    blocks = create_block_mask(is_seen, None, None, side**2, side**2, device=torch.get_default_device())
    compiled = torch.compile(flex_attention, dynamic=False)

    def form(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = compiled(*(x.flatten(1, 2).transpose(1, 2).contiguous() for x in (q, k, v)), block_mask=blocks)
        return out.transpose(1, 2).unflatten(1, (side, side))

    return form
