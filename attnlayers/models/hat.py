"""The hybrid attention transformer."""

from collections.abc import Sequence

import torch

from ..checks import check_number
from ..layers.hat import RHAG
from ..layers.layout import Device, Factory
from .transformer import Transformer, per_group


class HAT(Transformer):
    """The network of "Activating More Pixels in Image Super-Resolution Transformer" (arXiv 2205.04437).

    The defaults are those of ``hat-x4``. Settings that are not listed here are `RHAG`'s.

    Args:
        scale: The enlargement; 1 restores without enlarging.
        in_chans: The image's channels.
        dim: The width of the features.
        depths: The number of HABs in each group.
        num_heads: One count, or one for each group.
        drop_path: The last HAB's rate; it rises linearly from zero.
        upsampler: ``"classical"``; ``"direct"``, one convolution and a pixel shuffle; or ``"residual"``, one
            convolution added to the input, for scale 1.
        subtract_mean: Centre RGB images on DIV2K's mean colour.
        mean: Centre on this value instead. neosr's networks use 0.5.
        img_range: A factor on the centred image, undone at the end.

    Examples:
        >>> HAT(scale=2, dim=24, depths=[2])(torch.rand(1, 3, 10, 13)).shape
        torch.Size([1, 3, 20, 26])
    """

    padding_repeats_edge = False

    def __init__(
        self,
        *,
        scale: int = 4,
        in_chans: int = 3,
        dim: int = 180,
        depths: Sequence[int] = (6,) * 6,
        num_heads: int | Sequence[int] | None = None,
        window_size: int = 16,
        shift: bool = True,
        overlap_ratio: float = 0.5,
        mlp_ratio: float = 2.0,
        compress_ratio: float = 3,
        squeeze_factor: float = 30,
        cab_weight: float = 0.01,
        use_cab: bool = True,
        use_gate: bool = True,
        use_ocab: bool = True,
        drop_path: float = 0.1,
        upsampler: str = "classical",
        subtract_mean: bool = True,
        mean: float | None = None,
        img_range: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_number("drop_path", drop_path, 0, 1)
        factory = Factory(device=device, dtype=dtype)
        layout = per_group(dim, depths, num_heads)
        group: dict = {
            "dim": dim,
            "window_size": window_size,
            "shift": shift,
            "overlap_ratio": overlap_ratio,
            "mlp_ratio": mlp_ratio,
            "compress_ratio": compress_ratio,
            "squeeze_factor": squeeze_factor,
            "cab_weight": cab_weight,
            "use_cab": use_cab,
            "use_gate": use_gate,
            "use_ocab": use_ocab,
        }
        rates = (drop_path * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))
        groups = [
            RHAG(
                depth=depth,
                num_heads=heads,
                drop_path=[next(rates) for _ in range(depth)],
                **group,
                **factory,
            )
            for depth, heads in zip(depths, layout["num_heads"], strict=True)
        ]
        frame = {"upsampler": upsampler, "subtract_mean": subtract_mean, "mean": mean, "img_range": img_range}
        super().__init__(
            groups, factory, scale=scale, in_chans=in_chans, **layout, **group, drop_path=drop_path, **frame
        )
