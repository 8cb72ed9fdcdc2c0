"""Enlarging an image in memory: a tensor, an array or a PIL image."""

import io
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..pixels import check_range, check_unit_range, check_values
from .runner import Precision, Upscaler

if TYPE_CHECKING:
    from PIL.Image import Image

Picture = TypeVar("Picture", Tensor, np.ndarray, "Image")


def upscale(
    model: nn.Module,
    image: Picture,
    *,
    tile: int | None = None,
    memory: int | None = None,
    ensemble: bool = False,
    precision: Precision = "auto",
    keep_hidden_colour: bool = False,
    range: float | None = None,
) -> Picture:
    """Enlarge an image of any size by the model's scale, in tiles, on the model's device.

    Args:
        model: Any image-to-image module, for example from `from_pretrained`.
        image: A tensor of shape (C, H, W) or (B, C, H, W), an array of shape (H, W) or (H, W, C), or a PIL
            image. Values are floats in [0, 1], ``uint8`` or ``uint16``. The channels are grey or RGB, with or
            without a last one of alpha, or any bands if the model has that many channels.
        tile: The side of a tile in input pixels, in place of the model's default.
        memory: The bytes of host memory that the work may take, including the input but not the result. A GPU's
            work is limited by its own free memory. If either needs smaller tiles, a warning says so.
        ensemble: Average over the eight flips and rotations: slightly better, eight times slower.
        precision: ``"float32"``, ``"bf16"`` or ``"fp16"``. ``"auto"`` is bfloat16 for 8-bit images on hardware that
            is faster with it, and otherwise float32.
        keep_hidden_colour: Keep the colour of pixels whose alpha is 0, as a texture whose alpha is data needs. By
            default they take their visible neighbours' colour, so that edges get no rim.
        range: The value that stands for 1, such as 4095 for 12-bit data. The image may then hold any integers or
            floats, also beyond that value.

    Returns:
        The same kind of image, with the same dtype and channels. Without a ``range``, floats are clamped to [0, 1].

    Raises:
        ValueError: If the image's shape, dtype or range is not one of those above, or the model's output is not finite.
        MemoryError: If even the smallest tiles do not fit in memory.

    Examples:
        >>> from attnlayers import create_model
        >>> upscale(create_model("mlaan-x2", depth=1), np.zeros((10, 20, 3), np.uint8)).shape
        (20, 40, 3)
    """
    check_range(range)
    upscaler = Upscaler(model, tile, memory, ensemble, precision, keep_hidden_colour)
    if isinstance(image, Tensor):
        return upscale_tensor(upscaler, image, range)
    if isinstance(image, np.ndarray):
        if image.ndim not in (2, 3):
            raise ValueError(f"expected an array of shape (H, W) or (H, W, C), not {image.shape}")
        result = _upscale_batch(upscaler, np.atleast_3d(image)[None], range)[0]
        return result if image.ndim == 3 else result[..., 0]
    if not hasattr(image, "getbands"):
        raise TypeError(f"expected a tensor, a NumPy array or a PIL image, not {type(image).__name__}")
    return _upscale_pil(upscaler, image, range)


def _upscale_batch(upscaler: Upscaler, images: np.ndarray, range: float | None) -> np.ndarray:
    """(B, H, W, C) to the same."""
    count, height, width, channels = images.shape
    if images.dtype.kind not in ("f" if range is None else "uif") and images.dtype.name not in ("uint8", "uint16"):
        raise ValueError(f"expected floats in [0, 1], uint8 or uint16, not {images.dtype}")
    if 0 in (height, width, channels):
        raise ValueError(f"the image is empty: {width}x{height} with {channels} channels")
    if range is not None:
        check_values(images, range, "the image")
    elif images.dtype.kind == "f":
        check_unit_range(images)
    scale = upscaler.model.scale
    results = np.empty((count, height * scale, width * scale, channels), images.dtype)
    for image, result in zip(images, results, strict=True):

        def write(row: int, band: np.ndarray, result: np.ndarray = result) -> None:
            result[row : row + len(band)] = band

        upscaler.run(image, write, range=range)
    return results


def upscale_tensor(upscaler: Upscaler, image: Tensor, range: float | None) -> Tensor:
    if image.ndim not in (3, 4):
        raise ValueError(f"expected a tensor of shape (C, H, W) or (B, C, H, W), not {tuple(image.shape)}")
    batch = (image if image.ndim == 4 else image[None]).permute(0, 2, 3, 1)
    arrays = (batch.float() if batch.dtype == torch.bfloat16 else batch).numpy(force=True)
    result = torch.from_numpy(_upscale_batch(upscaler, arrays, range)).permute(0, 3, 1, 2).to(image)
    return result if image.ndim == 4 else result[0]


def _upscale_pil(upscaler: Upscaler, image: "Image", range: float | None) -> "Image":
    from PIL import Image, ImageCms

    if image.mode == "CMYK" and image.info.get("icc_profile"):
        source, target = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    if image.mode == "I":
        raise ValueError('a PIL image of mode "I" does not say which level is white; convert it to "L" or to "I;16"')
    if image.mode != "F" and not image.mode.startswith("I;16"):
        grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert(("L" if grey else "RGB") + ("A" if image.has_transparency_data else ""))
    array = _upscale_batch(upscaler, np.atleast_3d(np.asarray(image))[None], range)[0]
    result = Image.fromarray(array if array.shape[-1] > 1 else array[..., 0])
    result.info = {key: image.info[key] for key in ("icc_profile", "exif", "dpi") if key in image.info}
    return result
