"""Enlarging an image in memory, in tiles and within a memory budget: `upscale`, and the `Upscaler` behind it."""

import copy
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from ..checks import check_choice, check_int
from ..fused.twin import fuse
from ..models.adapter import as_network
from .pixels import check_unit_range, from_float, to_float
from .tiles import Grid, blended_bands, enlarge_channels, self_ensemble

if TYPE_CHECKING:
    from PIL.Image import Image

Picture = TypeVar("Picture", Tensor, np.ndarray, "Image")
Shape = tuple[int, ...]  # height, width and channels

Precision = Literal["auto", "float32", "bf16"]

_SMALLEST_TILE = 32
_ROWS_AT_ONCE = 32  # bounds the temporaries of turning floats into integers


def upscale(
    model: nn.Module,
    image: Picture,
    *,
    tile: int | None = None,
    memory: int | None = None,
    ensemble: bool = False,
    precision: Precision = "auto",
    keep_hidden_colour: bool = False,
) -> Picture:
    """Enlarge an image of any size by the model's scale, in tiles, on the model's device.

    Args:
        model: Any image-to-image module, for example from `from_pretrained`.
        image: A tensor of shape (C, H, W) or (B, C, H, W), an array of shape (H, W) or (H, W, C), or a PIL
            image. Values are floats in [0, 1], ``uint8`` or ``uint16``. The channels are grey or RGB, with or
            without a last one of alpha.
        tile: The side of a tile in input pixels, in place of the model's default.
        memory: Bytes that the work may take, the input included and the result not. If they, or the free
            memory, demand smaller tiles, a warning says so.
        ensemble: Average over the eight flips and rotations: slightly better, eight times slower.
        precision: ``"float32"`` or ``"bf16"``. ``"auto"`` is bfloat16 for 8-bit images on hardware that is
            faster with it, and otherwise float32.
        keep_hidden_colour: Keep the colour of pixels whose alpha is 0, as a texture whose alpha is data needs. By
            default they take their visible neighbours' colour, so that edges get no rim.

    Returns:
        The same kind of image, with the same dtype and channels. Floats are clamped to [0, 1].

    Examples:
        >>> from attnlayers import create_model
        >>> upscale(create_model("mlaan-x2", depth=1), np.zeros((10, 20, 3), np.uint8)).shape
        (20, 40, 3)
    """
    upscaler = Upscaler(model, tile, memory, ensemble, precision, keep_hidden_colour)
    if isinstance(image, Tensor):
        return _upscale_tensor(upscaler, image)
    if isinstance(image, np.ndarray):
        if image.ndim not in (2, 3):
            raise ValueError(f"expected an array of shape (H, W) or (H, W, C), not {image.shape}")
        result = _upscale_batch(upscaler, np.atleast_3d(image)[None])[0]
        return result if image.ndim == 3 else result[..., 0]
    if not hasattr(image, "getbands"):
        raise TypeError(f"expected a tensor, a NumPy array or a PIL image, not {type(image).__name__}")
    return _upscale_pil(upscaler, image)


class Upscaler:
    """A network and how to run it. The arguments are `upscale`'s; no state is kept between images."""

    def __init__(
        self,
        model: nn.Module,
        tile: int | None = None,
        memory: int | None = None,
        ensemble: bool = False,
        precision: Precision = "auto",
        keep_hidden_colour: bool = False,
        report: Callable[[str], object] = warnings.warn,
    ) -> None:
        check_choice("precision", precision, get_args(Precision))
        if tile is not None:
            check_int("tile", tile)
        self.model, self.tile, self.memory, self.ensemble = as_network(model), tile, memory, ensemble
        self.precision, self.keep_hidden_colour, self.report = precision, keep_hidden_colour, report
        # Drop path would make the result random, and the caller's model must stay as it is.
        if any(part.training for part in self.model.modules()):
            self.model = copy.deepcopy(self.model).eval()
        weight = next(self.model.parameters(), torch.zeros(()))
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
        grid: Grid | None = None,
    ) -> None:
        """Enlarge an (H, W, C) image. ``write(row, pixels)`` gets rows of the result, in the image's dtype.

        After running out of memory it starts again from row 0. ``advance`` is told the fraction done.
        ``grid`` is one from `plan`, for a caller that has planned before it read the image.
        """
        grid = grid or self.plan(image.shape, image.nbytes)
        while True:
            try:
                return self._run_on(grid, image, write, advance)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            grid = self._smaller(grid, image.shape, "the device ran out of memory")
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
                out = enlarge_channels(
                    lambda x: forward(x).to(dtype), model.in_chans, model.scale, tile, self.keep_hidden_colour
                )
            if not out.sum().isfinite():
                raise ValueError("the model's output is not finite; check its weights and precision")
            advance((rows.start + (rows.stop - rows.start) * columns.stop / width) / height)
            return out[0].cpu()

        for top, band in blended_bands(enlarge, height, width, model.scale, grid):
            for offset in range(0, band.shape[1], _ROWS_AT_ONCE):
                write(top + offset, from_float(band[:, offset : offset + _ROWS_AT_ONCE], image.dtype))

    def plan(self, shape: Shape, held: int, allocated: bool = True) -> Grid:
        """The largest tiles that fit in memory beside ``held`` bytes, which are ``allocated`` already or not yet."""
        tiling = self.model.tiling()
        grid = wanted = Grid.of(tiling, self.tile or tiling.tile)
        free = psutil.virtual_memory().available - (0 if allocated else held)
        budget = free if self.memory is None else min(free, self.memory - held)
        while (needed := self._bytes_needed(grid, shape)) > budget:
            grid = self._smaller(grid, shape, f"{(needed - budget) / 1e6:,.0f} MB more are needed")
        if grid != wanted:
            self.report(f"using tiles of {grid.tile} pixels, not {wanted.tile}, to fit in memory")
        return grid

    def _bytes_needed(self, grid: Grid, shape: Shape) -> int:
        (height, width, channels), scale = shape, self.model.scale
        rows, columns = min(grid.tile, height), min(grid.tile, width)
        tile = rows * columns * (self.model.tiling().floats_per_pixel + 6 * channels * scale**2)
        return 4 * (tile + (rows * scale + 4 * _ROWS_AT_ONCE) * width * scale * channels)

    def _smaller(self, grid: Grid, shape: Shape, cause: str) -> Grid:
        side = min(grid.tile, max(shape[:2]))
        smaller = Grid.of(self.model.tiling(), max(side * 3 // 4, _SMALLEST_TILE))
        if smaller.tile >= side:
            raise MemoryError(f"not enough memory even for the smallest tiles: {cause}")
        return smaller


def _upscale_batch(upscaler: Upscaler, images: np.ndarray) -> np.ndarray:
    """(B, H, W, C) to the same."""
    count, height, width, channels = images.shape
    if images.dtype.kind != "f" and images.dtype.name not in ("uint8", "uint16"):
        raise ValueError(f"expected floats in [0, 1], uint8 or uint16, not {images.dtype}")
    if 0 in (height, width, channels):
        raise ValueError(f"the image is empty: {width}x{height} with {channels} channels")
    if images.dtype.kind == "f":
        check_unit_range(images)
    scale = upscaler.model.scale
    results = np.empty((count, height * scale, width * scale, channels), images.dtype)
    for image, result in zip(images, results, strict=True):

        def write(row: int, band: np.ndarray, result: np.ndarray = result) -> None:
            result[row : row + len(band)] = band

        upscaler.run(image, write)
    return results


def _upscale_tensor(upscaler: Upscaler, image: Tensor) -> Tensor:
    if image.ndim not in (3, 4):
        raise ValueError(f"expected a tensor of shape (C, H, W) or (B, C, H, W), not {tuple(image.shape)}")
    batch = (image if image.ndim == 4 else image[None]).permute(0, 2, 3, 1)
    arrays = (batch.float() if batch.dtype == torch.bfloat16 else batch).numpy(force=True)
    result = torch.from_numpy(_upscale_batch(upscaler, arrays)).permute(0, 3, 1, 2).to(image)
    return result if image.ndim == 4 else result[0]


def _upscale_pil(upscaler: Upscaler, image: "Image") -> "Image":
    from PIL import Image, ImageCms

    if image.mode == "CMYK" and image.info.get("icc_profile"):
        source, target = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert(("L" if grey else "RGB") + ("A" if image.has_transparency_data else ""))
    array = _upscale_batch(upscaler, np.atleast_3d(np.asarray(image))[None])[0]
    result = Image.fromarray(array if array.shape[-1] > 1 else array[..., 0])
    result.info = {key: image.info[key] for key in ("icc_profile", "exif", "dpi") if key in image.info}
    return result


def _bf16_is_faster(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has it too


def _is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it; the CPU and MPS allocators raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)
