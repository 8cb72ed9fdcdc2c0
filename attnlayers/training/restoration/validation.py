"""The validation images of a run, and a model's score on them."""

import hashlib
import math
from collections.abc import Callable
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from ...analysis.evaluation import alike
from ...analysis.metrics import psnr
from ...devices import float32_precision
from ...imaging.pixels import to_float, with_channels
from ..checkpoint import PERFECT_PSNR
from ..degradation_schemas import RealMix
from .sources.folder.degradation import degrade_image
from .sources.folder.images import Images

VALIDATION_SIDE = 512


class Validation:
    """``pairs`` holds the input and the original of each validation image's centre, at most 512 pixels a side."""

    def __init__(self, images: Images, channels: int, scale: int, mix: RealMix | None = None) -> None:
        self.scale = scale
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for index, (path, inputs) in enumerate(images.held_out.items()):
            original = images.store.pixels(path)
            rows, columns = (_centre(length // scale, VALIDATION_SIDE // scale) for length in original.shape[:2])
            crop = original[rows.start * scale : rows.stop * scale, columns.start * scale : columns.stop * scale]
            truth = to_float(crop)
            if scale in inputs and mix is None:
                image = with_channels(to_float(images.store.pixels(inputs[scale])[rows, columns]), channels)
            else:
                image = degrade_image(with_channels(truth, channels), scale, mix, np.random.default_rng(index))
            self.pairs.append((image, truth))

    @property
    def has_grey_scores(self) -> bool:
        return any(len(image) == len(truth) == 1 for image, truth in self.pairs)

    def fingerprint(self) -> str:
        """It changes with whatever changes the scores. Version 0.4.0 scored one grey channel as if it were colour."""
        inputs = b"".join(image.numpy().tobytes() for image, _ in self.pairs)
        return hashlib.sha256(inputs + (b"grey" if self.has_grey_scores else b"")).hexdigest()

    @torch.no_grad()
    def score(self, upscaler: Callable[[Tensor], Tensor], device: torch.device) -> float:
        """The mean PSNR, or NaN if an output holds one."""

        def score_pair(image: Tensor, truth: Tensor) -> float:
            output = upscaler(image[None].to(device))[0].clamp(0, 1)
            return math.nan if output.isnan().any() else min(psnr(*alike(output, truth), self.scale), PERFECT_PSNR)

        with float32_precision(tf32=False):
            return mean(score_pair(image, truth) for image, truth in self.pairs)


def _centre(length: int, most: int) -> slice:
    start = max(length - most, 0) // 2
    return slice(start, min(start + most, length))
