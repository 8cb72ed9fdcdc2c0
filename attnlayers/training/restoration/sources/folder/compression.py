"""What JPEG and WebP do to a (B, C, H, W) batch of 8-bit images in [0, 1]."""

import io
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from .....devices import send
from .....imaging.pixels import from_float, to_float

JPEG_BLOCK = 16  # the side of a block with 4:2:0 chroma
_DCT_SIDE = 8
_RGB_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


def through_jpeg(images: Tensor, quality: np.ndarray, is_subsampled: np.ndarray, offset: np.ndarray) -> Tensor:
    """Compute the lossy steps of libjpeg, on the images' device.

    Args:
        images: Grey or RGB.
        quality: For each image, 1 to 100.
        is_subsampled: For each image, whether its chroma is 4:2:0.
        offset: For each image, how far the first block starts above and left of it, below `JPEG_BLOCK`.
    """
    device, (height, width) = images.device, images.shape[2:]
    constants, (top, left) = _constants(device), send(offset, device).T
    luma_steps, chroma_steps = constants.quantisation[send(quality - 1, device)].unbind(1)
    padded_size = [math.ceil((length + JPEG_BLOCK - 1) / JPEG_BLOCK) * JPEG_BLOCK for length in (height, width)]
    levels = 255 * _window(images, -top, -left, *padded_size) - 128
    if images.shape[1] == 1:
        levels = _quantised(levels, luma_steps, constants.dct)
    else:
        luma, chroma = torch.einsum("oc,bchw->bohw", constants.to_ycbcr, levels).round().split([1, 2], 1)
        whole = _quantised(chroma, chroma_steps, constants.dct)
        halved = _quantised(F.avg_pool2d(chroma, 2), chroma_steps, constants.dct)
        restored = F.interpolate(halved, scale_factor=2, mode="bilinear").round()
        chroma = torch.where(send(is_subsampled, device)[:, None, None, None], restored, whole)
        ycbcr = torch.cat([_quantised(luma, luma_steps, constants.dct), chroma], 1)
        levels = torch.einsum("oc,bchw->bohw", constants.to_rgb, ycbcr).round()
    return (_window(levels, top, left, height, width) + 128).clamp(0, 255) / 255


def through_webp(images: Tensor, quality: np.ndarray) -> Tensor:
    """Encode and decode each image with libwebp, on the CPU."""
    results = []
    for image, each in zip(images, quality, strict=True):
        picture = Image.fromarray(from_float(image.expand(3, -1, -1), np.dtype(np.uint8)))
        picture.save(file := io.BytesIO(), "WEBP", quality=int(each), method=2)
        results.append(to_float(np.asarray(Image.open(file, formats=["WEBP"])))[: len(image)])
    return torch.stack(results)


def _quantised(planes: Tensor, steps: Tensor, dct: Tensor) -> Tensor:
    """Round the DCT of each 8x8 block to multiples of its image's ``steps``, (B, 64). Levels are centred on 0."""
    blocks = rearrange(planes, "b c (down y) (across x) -> b c down across (y x)", y=_DCT_SIDE, x=_DCT_SIDE)
    steps = steps[:, None, None, None]
    blocks = ((blocks @ dct.T / steps).round() * steps) @ dct
    return rearrange(blocks, "b c down across (y x) -> b c (down y) (across x)", y=_DCT_SIDE).round().clamp(-128, 127)


def _window(images: Tensor, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
    """Cut a window from each image, at that image's own corner. Beyond the image, its edge is repeated."""
    rows = (top[:, None] + torch.arange(height, device=top.device)).clamp(0, images.shape[2] - 1)
    columns = (left[:, None] + torch.arange(width, device=left.device)).clamp(0, images.shape[3] - 1)
    return images.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


class _Constants(NamedTuple):
    to_ycbcr: Tensor
    to_rgb: Tensor
    dct: Tensor  # (64, 64), from a block's pixels to its frequencies
    quantisation: Tensor  # (quality - 1, luma or chroma, frequency)


@cache
def _constants(device: torch.device) -> _Constants:
    steps = np.arange(_DCT_SIDE)
    cosines = np.cos(np.outer(steps, steps + 0.5) * np.pi / _DCT_SIDE)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    tables = [_quantisation_tables(quality) for quality in range(1, 101)]
    arrays = (_RGB_TO_YCBCR, np.linalg.inv(_RGB_TO_YCBCR), np.kron(cosines, cosines), tables)
    return _Constants(*(send(np.asarray(array, np.float32), device) for array in arrays))


def _quantisation_tables(quality: int) -> list[list[int]]:
    """The two tables that libjpeg writes into a file of this quality."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return list(Image.open(file).quantization.values())  # type: ignore[attr-defined]
