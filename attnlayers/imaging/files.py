"""Reading image files. Every command opens them here, through libvips."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyvips
import torch
from torch import Tensor

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")
MAX_PIXELS = 1_000_000_000


def find_files(folder: Path, unreadable: list[OSError] | None = None) -> list[Path]:
    """The files under a folder, sorted, through links too. Hidden ones, such as ``._*``, are left out.

    A subfolder that cannot be listed is an error, unless ``unreadable`` is there to collect it.
    """

    def walk(here: Path, above: set[Path]) -> list[Path]:
        if here.resolve() in above:  # a link back up
            return []
        try:
            visible = sorted((path, path.is_dir()) for path in here.iterdir() if not path.name.startswith("."))
        except OSError as error:
            if unreadable is None or here == folder:
                raise
            unreadable.append(error)
            return []
        return [
            file for path, is_dir in visible for file in (walk(path, above | {here.resolve()}) if is_dir else [path])
        ]

    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder")
    return walk(folder, set())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_images(folder: Path) -> list[Path]:
    if found := [path for path in find_files(folder) if is_image(path)]:
        return found
    raise ValueError(f"{folder}: no PNG, JPEG, WebP or TIFF images in this folder")


@contextmanager
def explained(path: Path, action: str) -> Iterator[None]:
    """Turn a libvips error into one line that names the file."""
    try:
        yield
    except pyvips.Error as error:
        cause = (error.detail.strip() or error.message).splitlines()[0]
        raise ValueError(f"{path}: cannot {action} this image ({cause})") from None


def open_header(path: Path) -> pyvips.Image:
    """The image as stored, with nothing decoded yet."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    with explained(path, "read"):
        # A source, because libvips reads square brackets in a file name as options.
        source = pyvips.Source.new_from_file(os.fsencode(path))
        image = pyvips.Image.new_from_source(source, "", fail_on="error")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{path}: {image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if (frames := _count_frames(path, image)) > 1:
        raise ValueError(f"{path}: has {frames} frames or pages; save each as a file of its own")
    if image.format not in ("uchar", "ushort"):
        raise ValueError(f"{path}: its samples are of type {image.format}; only 8 and 16 bits are supported")
    return image


def is_jpeg(image: pyvips.Image) -> bool:
    """By the file's content, whatever its name. Phones' photos with a gain map have a loader of their own."""
    return image.get("vips-loader").startswith(("jpeg", "uhdr"))


def _count_frames(path: Path, image: pyvips.Image) -> int:
    if image.get("vips-loader").startswith("png"):  # libvips would read an animated PNG's first frame alone
        with path.open("rb") as file:
            file.seek(8)
            while len(chunk := file.read(8)) == 8 and chunk[4:] != b"IDAT":
                if chunk[4:] == b"acTL":
                    return int.from_bytes(file.read(4))
                file.seek(int.from_bytes(chunk[:4]) + 4, os.SEEK_CUR)
    return image.get("n-pages") if image.get_typeof("n-pages") else 1


def open_image(path: Path) -> pyvips.Image:
    """The decoded image, upright, as grey or RGB of 8 or 16 bits, with its alpha and metadata."""
    image = open_header(path)
    with explained(path, "read"):
        image = image.autorot()
        if image.interpretation == "cmyk":
            depth = 16 if image.format == "ushort" else 8
            image = image.icc_transform("srgb", embedded=True, input_profile="cmyk", depth=depth)
        known = image.interpretation in ("b-w", "grey16", "srgb", "rgb", "rgb16")
        if not known or image.bands > 4:
            raise ValueError(f"{path}: {image.bands} channels of {image.interpretation} are not supported")
        return image.copy_memory()


def pixels(image: pyvips.Image) -> np.ndarray:
    """The image as an integer array of shape (H, W, channels)."""
    return image.numpy().reshape(image.height, image.width, image.bands)


def read_colours(path: Path) -> np.ndarray:
    """An image's (H, W, 1 or 3) integer pixels, without alpha: what training and scoring use."""
    array = pixels(open_image(path))
    return array[..., : 3 if array.shape[-1] >= 3 else 1]


def to_float(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    """From an (H, W, C) array, of integers or of floats in [0, 1], to (C, H, W) in [0, 1]."""
    return torch.from_numpy(array.astype(np.float64)).permute(2, 0, 1).to(dtype) / _peak(array.dtype)


def from_float(image: Tensor, dtype: np.dtype) -> np.ndarray:
    """The way back from `to_float`, clamped and rounded."""
    levels = image.clamp(0, 1)
    if dtype.kind == "u":
        levels.mul_(_peak(dtype)).add_(0.5)
    return levels.permute(1, 2, 0).numpy().astype(dtype, order="C")


def _peak(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind == "u" else 1


def with_channels(image: Tensor, channels: int) -> Tensor:
    """Turn (..., C, H, W) from grey to RGB or, by BT.601 luma, from RGB to grey."""
    if image.shape[-3] == channels:
        return image
    if (image.shape[-3], channels) == (1, 3):
        return image.repeat_interleave(3, -3)
    if (image.shape[-3], channels) == (3, 1):
        luma = image.new_tensor([65.481, 128.553, 24.966]) / 219
        return (image * luma[:, None, None]).sum(-3, keepdim=True)
    raise ValueError(f"cannot turn an image of {image.shape[-3]} channels into one of {channels}")
