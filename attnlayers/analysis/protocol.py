"""The papers' protocols: how an input is made from an original, and how the model is run on it."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..checks import check_flags, check_int, check_number
from ..imaging.bands import read_bands
from ..imaging.bicubic import crop_to_multiple, enlarge, reduce
from ..imaging.pixels import Depth, check_range, from_float, to_float, with_channels
from ..imaging.upscaling.in_memory import upscale_tensor
from ..imaging.upscaling.runner import Upscaler
from ..models.image_model import ImageModel
from ..wording import counted
from .metrics import SSIM_WINDOW
from .scoring import Reference, describe_scoring

BICUBIC_SCALE = 4


@dataclass(frozen=True)
class Protocol:
    """The fields are the arguments of `evaluate`. A ``network`` of None stands for bicubic enlargement."""

    rgb: bool = False
    noise: float | None = None
    jpeg: int | None = None
    ensemble: bool = False
    range: float | None = None

    def __post_init__(self) -> None:
        check_flags(rgb=self.rgb, ensemble=self.ensemble)
        check_range(self.range)
        if self.noise is not None:
            check_number("noise", self.noise, 0, 256)
        if self.jpeg is not None:
            check_int("jpeg", self.jpeg, 1, 100)

    @property
    def degrades(self) -> bool:
        return self.noise is not None or self.jpeg is not None

    def scale_of(self, network: ImageModel | None, asked: int | None) -> int:
        if asked is not None:
            check_int("scale", asked)
        if network is None:
            return asked or (1 if self.degrades else BICUBIC_SCALE)
        if asked not in (None, network.scale):
            raise ValueError(f"the model enlarges by {network.scale}, not by {asked}")
        return network.scale

    def border(self, scale: int) -> int:
        """Super-resolution papers crop ``scale`` pixels from each side, and denoising papers crop nothing."""
        return 0 if scale == 1 and (self.rgb or self.degrades) else scale

    def made_by(self, scale: int) -> str:
        steps = ["MATLAB's bicubic"] if scale > 1 else []
        steps += [] if self.noise is None else [f"Gaussian noise of {self.noise:g}"]
        steps += [] if self.jpeg is None else [f"JPEG at quality {self.jpeg}"]
        return " and ".join(steps)

    def describe(self, scale: int) -> str:
        parts = [describe_scoring(self.border(scale), self.rgb), "float32"]
        parts += ["self-ensemble of 8"] if self.ensemble else []
        parts += [] if self.range is None else [f"{self.range:g} stands for 1"]
        return ", ".join([*parts, "mean over images"])

    def read(self, path: Path, channels: int | None) -> tuple[Tensor, Depth]:
        samples = read_bands(path, channels, self.range)
        return to_float(samples, torch.float64, range=self.range), Depth.of(samples.dtype, self.range)

    def pair(
        self, original: Path, supplied: Path | None, scale: int, channels: int | None, grey_as: int
    ) -> tuple[Tensor, Reference]:
        """Return the input for a model of these ``channels``. Without any, a grey one gets ``grey_as`` channels."""
        truth, depth = self.read(original, channels)
        truth = crop_to_multiple(truth, scale)
        bands, height, width = truth.shape
        if min(height, width) < SSIM_WINDOW + 2 * self.border(scale):
            raise ValueError(f"{original}: too small to score at x{scale}")
        image = depth.rounded(reduce(truth, scale)) if supplied is None else self.read(supplied, channels)[0]
        if image.shape[1:] != (height // scale, width // scale):
            sizes = f"{image.shape[2]}x{image.shape[1]}, not {width // scale}x{height // scale}"
            raise ValueError(f"{supplied}: is {sizes}, which is its original reduced by {scale}")
        check_same_bands(supplied, image, truth)
        image = with_channels(image, channels or (grey_as if bands == 1 else bands))
        if self.noise is not None:
            image = _with_noise(image, self.noise)
        if self.jpeg is not None:
            image = _through_jpeg(image, self.jpeg, original)
        return image, Reference(str(original), truth, depth, self.border(scale), self.rgb)

    def restore(self, network: ImageModel | None, image: Tensor, scale: int) -> Tensor:
        """Run the network on a (C, H, W) input, whole if memory allows. The result is not clamped."""
        if network is None:
            return enlarge(image, scale)
        whole = max(image.shape[1:]) + network.tiling().multiple
        upscaler = Upscaler(network, whole, ensemble=self.ensemble, precision="float32", adds_border=False)
        return upscale_tensor(upscaler, image, range=1)


def check_same_bands(path: Path | None, image: Tensor, truth: Tensor) -> None:
    if len(image) != len(truth) and {len(image), len(truth)} != {1, 3}:
        raise ValueError(f"{path}: has {counted(len(image), 'band')}, and its original has {len(truth)}")


def _with_noise(image: Tensor, level: float) -> Tensor:
    """Each image has the same seed, so its score does not depend on the rest of its set. NumPy keeps this stream."""
    noise = np.random.RandomState(0).normal(0, level / 255, (*image.shape[1:], len(image)))
    return image + to_float(noise, image.dtype)


def _through_jpeg(image: Tensor, quality: int, path: Path) -> Tensor:
    if len(image) not in (1, 3):
        raise ValueError(f"{path}: has {len(image)} bands, and JPEG holds grey or RGB alone")
    picture = Image.fromarray(from_float(image, np.dtype(np.uint8)).squeeze())
    picture.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling="4:2:0" if len(image) == 3 else -1)
    return to_float(np.atleast_3d(np.asarray(Image.open(file, formats=["JPEG"]))), image.dtype)
