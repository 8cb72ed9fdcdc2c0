"""Images that are arrays and not pictures: ``.npy`` files, and TIFFs of floats or of any bands.

What a file is can depend on the model. So these functions take its number of ``channels``, or None for all bands.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from ..wording import counted
from .files import FORMATS
from .pixels import check_values
from .reading import Header, check_size, explained, read_header, read_pixels

ARRAY_SUFFIXES = (*FORMATS["TIFF"], *FORMATS["NPY"])
_COLOURS: dict[int, int] = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.RGB: 3}


class ArrayFile(NamedTuple):
    """An array as it lies in its file."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    band_axis: int | None  # 0 or -1, or None if it has only rows and columns
    is_rgb: bool = False  # whether the file says so
    tags: tuple[str, ...] = ()  # the kinds of metadata that it has

    @property
    def header(self) -> Header:
        height, width, bands = self.bands_last(np.broadcast_to(0, self.shape)).shape
        return Header(height, width, bands, self.dtype, "array", other_channels=0, streams=True, fields=None)

    def bands_last(self, array: np.ndarray) -> np.ndarray:
        """An (H, W, C) view of an array that has this file's order of axes."""
        return array[..., None] if self.band_axis is None else np.moveaxis(array, self.band_axis, -1)

    def read(self) -> np.ndarray:
        with explained(self.path, "read"):
            array = np.load(self.path) if _is_npy(self.path) else tifffile.imread(self.path)
        return self.bands_last(array.reshape(self.shape).astype(self.dtype, copy=False))

    def create(self, file: Path, suffix: str, scale: int) -> np.memmap:
        """Create a file for an array like this one, ``scale`` times as high and wide, and map it into memory."""
        header = self.header
        size = (header.height * scale, header.width * scale)
        shape = {None: size, 0: (header.channels, *size), -1: (*size, header.channels)}[self.band_axis]
        if suffix.lower() in FORMATS["NPY"]:
            return np.lib.format.open_memmap(file, "w+", self.dtype, shape)
        planar = None if header.channels == 1 else "separate" if self.band_axis == 0 else "contig"
        photometric = "rgb" if self.is_rgb else "minisblack"
        return tifffile.memmap(file, shape=shape, dtype=self.dtype, photometric=photometric, planarconfig=planar)


def find_array(path: Path, channels: int | None) -> ArrayFile | None:
    """Describe the file if it is an array, and return None if it is a picture."""
    if path.suffix.lower() not in ARRAY_SUFFIXES or not path.is_file():
        return None
    with explained(path, "read"):
        found = _npy(path, channels) if _is_npy(path) else _tiff(path, channels)
        if found is not None and found.dtype.kind not in "uif":
            raise ValueError(f"its samples are of type {found.dtype}, and not integers or floats")
    if found is not None:
        check_size(path, found.header)
    return found


def header_for(path: Path, channels: int | None) -> Header:
    array = find_array(path, channels)
    return read_header(path) if array is None else array.header


def read_bands(path: Path, channels: int | None, range: float | None = None) -> np.ndarray:
    """Return the (H, W, C) samples that training, scoring and the upscaling of arrays use.

    C is the model's ``channels``, except that grey and RGB stand in for each other. A picture's alpha is left out,
    unless the model has a channel for it. ``range`` is the value that stands for 1, if the user has given one.
    """
    if (array := find_array(path, channels)) is not None:
        check_bands(path, array.header.channels, channels)
        samples = array.read()
        check_values(samples, range, path)
        return samples
    header = read_header(path)
    if header.kind == "tiff" and header.other_channels:
        check_bands(path, header.channels + header.other_channels, channels)
    kept = header.channels if header.channels == channels else 3 if header.channels >= 3 else 1
    check_bands(path, kept, channels)
    return read_pixels(path)[..., :kept]


def check_bands(path: Path, bands: int, channels: int | None) -> None:
    if channels not in (None, bands) and not {bands, channels} <= {1, 3}:
        raise ValueError(f"{path}: has {counted(bands, 'band')}, and the model takes {channels}")


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() in FORMATS["NPY"]


def _npy(path: Path, channels: int | None) -> ArrayFile:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)  # np.load would take any other file for a pickle, and say so
    array = np.load(path, mmap_mode="r")
    return ArrayFile(path, array.shape, array.dtype.newbyteorder("="), _band_axis(array.shape, "", channels))


def _tiff(path: Path, channels: int | None) -> ArrayFile | None:
    with suppress(tifffile.TiffFileError, IndexError), tifffile.TiffFile(path) as file:  # `read_header` explains these
        series, page = file.series[0], file.series[0].keyframe
        if not _is_array(series, channels):
            return None
        if others := [each for each in file.series[1:] if not (each.keyframe.is_reduced or each.keyframe.is_mask)]:
            raise ValueError(f"it has {1 + len(others)} images; save each as a file of its own")
        tags = {"the georeferencing": file.is_geotiff, "the OME or ImageJ metadata": file.is_ome or file.is_imagej}
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB and page.samplesperpixel == 3
        axis = _band_axis(series.shape, series.axes, channels)
        return ArrayFile(path, series.shape, series.dtype, axis, is_rgb, tuple(name for name in tags if tags[name]))
    return None


def _is_array(series: tifffile.TiffPageSeries, channels: int | None) -> bool:
    page = series.keyframe
    if page.photometric not in _COLOURS:
        return False
    if series.dtype.name not in ("bool", "uint8", "uint16"):
        return True
    if len(series) > 1:  # pages are bands if the file says so, or if they cannot be those of a scanned document
        return series.axes in ("QYX", "CYX") or (series.axes == "IYX" and channels == len(series) > 3)
    has_other_bands = page.samplesperpixel - _COLOURS[page.photometric] > any(page.extrasamples)  # than one of alpha
    return has_other_bands and channels in (None, page.samplesperpixel)


def _band_axis(shape: tuple[int, ...], axes: str, channels: int | None) -> int | None:
    """The axis that the file names, or else the end that has the model's channels, or else the shorter end."""
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"its shape is {shape}, and not (H, W), (H, W, C) or (C, H, W)")
    if len(shape) == 2:
        return None
    if axes in ("YXS", "SYX", "CYX"):
        return -1 if axes == "YXS" else 0
    return min((-1, 0), key=lambda end: (shape[end] != channels, shape[end]))
