"""The adaptive token dictionary network."""

from collections.abc import Sequence

import torch

from ..layers.atd import ATDBlock
from ..layers.layout import Device, Factory
from .transformer import Transformer, per_group


class ATD(Transformer):
    """The network of "Transcending the Limit of Local Window" (arXiv 2401.08209), as released at CVPR 2024.

    The defaults are those of ``atd-x4``. ``depths`` counts the layers of each block. The other settings are
    `ATDBlock`'s, or else as for `HAT`.

    Examples:
        >>> ATD(scale=2, dim=24, depths=[2])(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 20, 26])
    """

    padding_repeats_edge = True

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 210,
        depths: Sequence[int] = (6,) * 6,
        num_heads: int | Sequence[int] | None = None,
        window_size: int = 16,
        shift: bool = True,
        num_tokens: int = 128,
        reduced_dim: int = 20,
        category_size: int = 256,
        mlp_ratio: float = 2.0,
        kernel_size: int = 5,
        use_tdca: bool = True,
        use_adr: bool = True,
        use_acmsa: bool = True,
        upsampler: str = "classical",
        subtract_mean: bool = True,
        mean: float | None = None,
        img_range: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory = Factory(device=device, dtype=dtype)
        layout = per_group(dim, depths, num_heads)
        block: dict = {
            "dim": dim,
            "window_size": window_size,
            "shift": shift,
            "num_tokens": num_tokens,
            "reduced_dim": reduced_dim,
            "category_size": category_size,
            "mlp_ratio": mlp_ratio,
            "kernel_size": kernel_size,
            "use_tdca": use_tdca,
            "use_adr": use_adr,
            "use_acmsa": use_acmsa,
        }
        blocks = [
            ATDBlock(depth=depth, num_heads=heads, **block, **factory)
            for depth, heads in zip(depths, layout["num_heads"], strict=True)
        ]
        frame = {"upsampler": upsampler, "subtract_mean": subtract_mean, "mean": mean, "img_range": img_range}
        super().__init__(blocks, factory, scale=scale, in_chans=in_chans, **layout, **block, **frame)
