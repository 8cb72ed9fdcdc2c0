"""The tiled upscaler behind both `attnlayers.upscale` and the command."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from ..checks import check_choice, check_int
from ..fused.twin import fuse
from ..models.network import Network, as_network
from .channels import enlarge_channels, self_ensemble
from .files import from_float, to_float
from .tiling import Grid, blended_bands

PRECISIONS = ("auto", "float32", "bf16")
_SMALLEST_TILE = 32
_ROWS_AT_ONCE = 32  # bounds the temporaries of turning floats into integers


@dataclass
class Upscaler:
    """A network and how to run it. The fields are `upscale`'s arguments; no state is kept between images."""

    model: Network
    tile: int | None = None
    memory: int | None = None
    ensemble: bool = False
    precision: str = "auto"
    report: Callable[[str], object] = warnings.warn

    def __post_init__(self) -> None:
        as_network(self.model)
        check_choice("precision", self.precision, PRECISIONS)
        if self.tile is not None:
            check_int("tile", self.tile)
        if any(
            part.training for part in self.model.modules()
        ):  # drop path would make the result random; the caller's model is left alone
            self.model = copy.deepcopy(self.model).eval()
        weight = next(self.model.parameters())
        self.device, self.dtype = weight.device, weight.dtype

    def precision_for(self, dtype: np.dtype) -> str:
        """bfloat16's error hides below an 8-bit level, so it is chosen for 8-bit images alone."""
        if self.dtype != torch.float32:  # the caller has chosen already
            return str(self.dtype).removeprefix("torch.")
        if self.precision != "auto":
            return self.precision
        return "bf16" if dtype == np.uint8 and self.model.tolerates_bf16 and _bf16_is_faster(self.device) else "float32"

    def run(
        self,
        image: np.ndarray,
        write: Callable[[int, np.ndarray], object],
        advance: Callable[[float], object] = lambda done: None,
    ) -> None:
        """Enlarge an (H, W, C) image. ``write(row, pixels)`` gets rows of the result, in the image's dtype.

        After running out of memory it starts again from row 0. ``advance`` is told the fraction done.
        """
        grid = self._affordable_grid(image)
        while True:
            try:
                return self._run_on(grid, image, write, advance)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            grid = self._smaller(grid, image, "the device ran out of memory")
            self.report(f"ran out of memory; starting again with tiles of {grid.tile} pixels")

    @torch.no_grad()
    def _run_on(self, grid: Grid, image: np.ndarray, write: Callable, advance: Callable) -> None:
        (height, width), model = image.shape[:2], fuse(self.model)
        forward = partial(self_ensemble, model) if self.ensemble else model
        bf16 = self.precision_for(image.dtype) == "bf16"
        dtype = torch.promote_types(self.dtype, torch.float32)

        def enlarge(rows: slice, columns: slice) -> Tensor:
            tile = to_float(image[rows, columns], dtype)[None].to(self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=bf16):
                out = enlarge_channels(lambda x: forward(x).to(dtype), model.in_chans, model.scale, tile)
            if not out.sum().isfinite():
                raise ValueError("the model's output is not finite; check its weights and precision")
            advance((rows.start + (rows.stop - rows.start) * columns.stop / width) / height)
            return out[0].cpu()

        for top, band in blended_bands(enlarge, height, width, model.scale, grid):
            for offset in range(0, band.shape[1], _ROWS_AT_ONCE):
                write(top + offset, from_float(band[:, offset : offset + _ROWS_AT_ONCE], image.dtype))

    def _affordable_grid(self, image: np.ndarray) -> Grid:
        tiling = self.model.tiling()
        grid = wanted = Grid.of(tiling, self.tile or tiling.tile)
        free = psutil.virtual_memory().available
        budget = free if self.memory is None else min(free, self.memory - image.nbytes)
        while (needed := self._bytes_needed(grid, image)) > budget:
            grid = self._smaller(grid, image, f"{(needed - budget) / 1e6:,.0f} MB more are needed")
        if grid != wanted:
            self.report(f"using tiles of {grid.tile} pixels, not {wanted.tile}, to fit in memory")
        return grid

    def _bytes_needed(self, grid: Grid, image: np.ndarray) -> int:
        (height, width, channels), scale = image.shape, self.model.scale
        rows, columns = min(grid.tile, height), min(grid.tile, width)
        tile = rows * columns * (self.model.tiling().floats_per_pixel + 6 * channels * scale**2)
        return 4 * (tile + (rows * scale + 4 * _ROWS_AT_ONCE) * width * scale * channels)

    def _smaller(self, grid: Grid, image: np.ndarray, cause: str) -> Grid:
        side = min(grid.tile, max(image.shape[:2]))
        smaller = Grid.of(self.model.tiling(), max(side * 3 // 4, _SMALLEST_TILE))
        if smaller.tile >= side:
            raise MemoryError(f"not enough memory even for the smallest tiles: {cause}")
        return smaller


def _bf16_is_faster(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has it too


def _is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it; the CPU and MPS allocators raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)
