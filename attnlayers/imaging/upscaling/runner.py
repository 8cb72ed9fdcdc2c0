"""Running a network over a large image in tiles, within the memory of the host and of the device."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, product
from statistics import mode
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from ...acceleration import HALF_PRECISIONS, Say, Sides, autocast, compiled_for_job
from ...checks import check_choice, check_int
from ...devices import CPU, float32_precision, free_memory, has_fast_bf16, has_own_memory, is_out_of_memory
from ...fused.fuse import fused_view
from ...models.adapter import as_image_model
from ...models.image_model import Tiling
from ...modules import for_inference
from ..pixels import from_float, to_float
from .tiles import blended_bands, enlarge_channels, self_ensemble, tile_spans, with_border, with_tile

if TYPE_CHECKING:
    from ..reading import Header

Precision = Literal["auto", "float32", "bf16", "fp16"]
Shape = tuple[int, ...]  # height, width and channels
Write = Callable[[int, np.ndarray], object]
Advance = Callable[[float], object]

_SMALLEST_TILE = 32
_ROWS_AT_ONCE = 32  # on the CPU, this bounds the temporaries of turning floats into integers
_BATCH_PIXELS = 8 * 256 * 256  # the most input pixels in a GPU's batch of tiles
_SMALLEST_COMPILED_TILE = 128  # compiled tiles run one at a time, and smaller ones leave a GPU idle
_FLOAT_BYTES = 4


class _Needs(NamedTuple):
    """The bytes that enlarging an image takes."""

    tile: int  # on the device, for each tile of a batch
    band: int  # on the device, for the row of tiles that is being blended
    host: int  # for the results that wait to be written, if the device has its own memory


class Upscaler:
    """A network and how to run it. The arguments are those of `upscale`. No state is kept between images."""

    def __init__(
        self,
        model: nn.Module,
        tile: int | None = None,
        memory: int | None = None,
        ensemble: bool = False,
        precision: Precision = "auto",
        keep_hidden_colour: bool = False,
        report: Callable[[str], object] = warnings.warn,
        adds_border: bool = True,
    ) -> None:
        check_choice("precision", precision, get_args(Precision))
        if tile is not None:
            check_int("tile", tile)
        self.model = as_image_model(for_inference(model))
        self.tile, self.memory, self.ensemble = tile, memory, ensemble
        self.precision, self.keep_hidden_colour, self.report = precision, keep_hidden_colour, report
        weight = next(self.model.parameters(), torch.zeros(()))
        self.device, self.dtype = weight.device, weight.dtype
        self.on_gpu = has_own_memory(self.device)
        self.adds_border = adds_border  # the one that the model's tiling asks for
        self.compiled_tile: Sides | None = None

    def precision_for(self, dtype: np.dtype) -> str:
        """The error of bfloat16 is smaller than an 8-bit level, so ``"auto"`` chooses it for 8-bit images alone."""
        if self.dtype != torch.float32:  # the caller has chosen already
            return str(self.dtype).removeprefix("torch.")
        if self.precision != "auto":
            return self.precision
        return "bf16" if dtype == np.uint8 and self.model.tolerates_bf16 and _bf16_is_faster(self.device) else "float32"

    @contextmanager
    def compiled_for(self, images: "Sequence[Header]", wanted: bool | None, say: Say) -> Iterator[None]:
        """Inside the block, these images' main size of tile runs compiled. See `compiled_for_job`."""
        tiling, tiles = self._wanted_tiling(), Counter[Sides]()
        for image in images if wanted or tiling.tile >= _SMALLEST_COMPILED_TILE else ():
            heights, widths = (Counter(x.stop - x.start for x in tile_spans(tiling, side)) for side in image[:2])
            for height, width in product(heights, widths):
                tiles[height, width] += heights[height] * widths[width] * (8 if self.ensemble else 1)

        def trial(sides: Sides) -> None:
            noise = np.random.default_rng(0).integers(2, size=(*sides, self.model.in_chans))
            self.run(noise.astype(mode(image.dtype for image in images)), write=lambda row, band: None, range=1)

        with compiled_for_job(self.model, tiles, wanted, trial, say) as self.compiled_tile:
            yield

    def run(
        self,
        image: np.ndarray,
        write: Write,
        advance: Advance = lambda done: None,
        tiling: Tiling | None = None,
        range: float | None = None,
    ) -> None:
        """Enlarge an (H, W, C) image. After running out of memory, start again with smaller batches or tiles.

        Args:
            image: The input.
            write: Receives the index of a row of the result, and the pixels from there on, in the image's dtype.
            advance: Receives the fraction of the work that is done.
            tiling: The result of `plan`, for a caller that has planned before it read the image.
            range: The value that stands for 1. With it, the result is limited by its dtype alone.
        """
        tiling = tiling or self.plan(image.shape, image.nbytes)
        batch = self._batch_size(tiling, image.shape)
        while True:
            try:
                with torch.no_grad(), float32_precision(tf32=False):
                    bands = self._bands(image, range, tiling, batch, advance)
                    return self._write_bands(bands, partial(from_float, dtype=image.dtype, range=range), write)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if batch > 1:
                batch //= 2
            else:
                tiling = self._smaller(tiling, image.shape, "the device ran out of memory")
                self.report(f"ran out of memory; starting again with tiles of {tiling.tile} pixels")

    def _bands(
        self, image: np.ndarray, range: float | None, tiling: Tiling, batch: int, advance: Advance
    ) -> Iterator[tuple[int, Tensor]]:
        (height, width), model = image.shape[:2], fused_view(self.model)
        network = partial(self_ensemble, model) if self.ensemble else model
        if tiling.border and self.adds_border:
            network = partial(with_border, network, tiling.border, model.scale)
        products = HALF_PRECISIONS.get(self.precision_for(image.dtype), torch.float32)
        dtype = torch.promote_types(self.dtype, torch.float32)

        def forward(tiles: Tensor) -> Tensor:
            with autocast(self.device, products):
                return network(tiles).to(dtype)

        def enlarge_row(rows: slice, spans: list[slice]) -> Iterator[Tensor]:
            is_compiled = self.compiled_tile == (rows.stop - rows.start, spans[0].stop)
            for group in _batches(spans, 1 if is_compiled else batch):
                tiles = to_float(np.stack([image[rows, columns] for columns in group]), dtype, self.device, range)
                enlarged = enlarge_channels(forward, model.in_chans, model.scale, tiles, self.keep_hidden_colour)
                advance((rows.start + (rows.stop - rows.start) * group[-1].stop / width) / height)
                yield from enlarged

        return blended_bands(enlarge_row, height, width, model.scale, tiling)

    def _write_bands(
        self, bands: Iterator[tuple[int, Tensor]], to_samples: Callable[[Tensor], np.ndarray], write: Write
    ) -> None:
        """A GPU's band is written once the next band's work is queued, so that the host and the GPU work at once."""
        waiting: list[tuple[int, np.ndarray]] = []
        for top, band in bands:
            if waiting:
                write(*waiting.pop())
            if not band.sum().isfinite():
                raise ValueError("the model's output is not finite; check its weights and precision")
            if self.on_gpu:
                waiting.append((top, to_samples(band)))
            else:
                for offset in range(0, band.shape[1], _ROWS_AT_ONCE):
                    write(top + offset, to_samples(band[:, offset : offset + _ROWS_AT_ONCE]))
        if waiting:
            write(*waiting.pop())

    def plan(self, shape: Shape, held: int, allocated: bool = True) -> Tiling:
        """Return the largest tiles that fit in memory.

        The caller holds ``held`` bytes of the host's memory, which are either ``allocated`` already or not yet.
        """
        tiling = wanted = self._wanted_tiling()
        free = free_memory(CPU) - (0 if allocated else held)
        host_budget = free if self.memory is None else min(free, self.memory - held)
        while shortage := self._shortage(self._needs(tiling, shape), host_budget):
            tiling = self._smaller(tiling, shape, shortage)
        if tiling != wanted:
            self.report(f"using tiles of {tiling.tile} pixels, not {wanted.tile}, to fit in memory")
        return tiling

    def _wanted_tiling(self) -> Tiling:
        advised = self.model.tiling()
        return with_tile(advised, self.tile or advised.tile)

    def _shortage(self, needs: _Needs, host_budget: int) -> str | None:
        """Say how much memory is lacking, if any is. A GPU's memory and the host's each have their own budget."""
        on_device = needs.tile + needs.band
        if self.on_gpu and (lacking := on_device - free_memory(self.device)) > 0:
            return f"{lacking / 1e6:,.0f} MB more are needed on {self.device}"
        if (lacking := (needs.host if self.on_gpu else on_device) - host_budget) > 0:
            return f"{lacking / 1e6:,.0f} MB more are needed"
        return None

    def _needs(self, tiling: Tiling, shape: Shape) -> _Needs:
        (height, width, channels), scale = shape, self.model.scale
        rows, columns = min(tiling.tile, height), min(tiling.tile, width)
        area = (rows + 2 * tiling.border) * (columns + 2 * tiling.border)
        tile = _FLOAT_BYTES * area * (tiling.floats_per_pixel + 6 * channels * scale**2)
        row_bytes = _FLOAT_BYTES * width * scale * channels
        converted_rows = rows * scale if self.on_gpu else _ROWS_AT_ONCE
        return _Needs(tile, (rows * scale + 4 * converted_rows) * row_bytes, host=2 * rows * scale * row_bytes)

    def _batch_size(self, tiling: Tiling, shape: Shape) -> int:
        """How many tiles to run at once. The CPU is no faster with several."""
        if not self.on_gpu:
            return 1
        needs = self._needs(tiling, shape)
        return max(1, min((free_memory(self.device) - needs.band) // needs.tile, _BATCH_PIXELS // tiling.tile**2))

    def _smaller(self, tiling: Tiling, shape: Shape, cause: str) -> Tiling:
        side = min(tiling.tile, max(shape[:2]))
        smaller = with_tile(self.model.tiling(), max(side * 3 // 4, _SMALLEST_TILE))
        if smaller.tile >= side:
            raise MemoryError(f"not enough memory even for the smallest tiles: {cause}")
        return smaller


def _batches(spans: list[slice], size: int) -> Iterator[list[slice]]:
    """Split the spans into runs of one length, with at most ``size`` in each."""
    for _, alike in groupby(spans, lambda span: span.stop - span.start):
        run = list(alike)
        yield from (run[start : start + size] for start in range(0, len(run), size))


def _bf16_is_faster(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # every CPU with AMX has this too
    return has_fast_bf16(device)
