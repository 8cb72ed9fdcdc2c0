"""Scoring a model on a set of images or on a Dataset, and scoring saved results."""

import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..acceleration import Say, Sides, compiled_for_job
from ..devices import float32_precision
from ..fused.fuse import fused_view
from ..imaging.bands import header_for
from ..imaging.bicubic import crop_to_multiple, resize
from ..imaging.datasets import NO_INPUTS, ImageSet, find_set
from ..imaging.items import in_order, is_dataset
from ..imaging.pixels import with_channels
from ..imaging.upscaling.tiles import self_ensemble
from ..models.adapter import as_image_model
from ..models.image_model import ImageModel
from ..modules import for_inference
from ..randomness import keeping_generators
from .metrics import SSIM_WINDOW
from .protocol import Protocol, check_same_bands
from .scoring import Metrics, Reference, Scores, Tally, output_for


def evaluate(
    model: nn.Module | Literal["bicubic"],
    folder: str | os.PathLike[str] | Dataset,
    *,
    inputs: str | os.PathLike[str] | None = None,
    scale: int | None = None,
    rgb: bool = False,
    noise: float | None = None,
    jpeg: int | None = None,
    ensemble: bool = False,
    range: float | None = None,
    metrics: Metrics | None = None,
) -> Scores:
    """Score a model by PSNR and SSIM, as the papers do. The model is left as it is.

    Args:
        model: Any image-to-image module, or ``"bicubic"``.
        folder: A folder of high-resolution originals, with or without their low-resolution inputs. Or a Dataset of
            ``(input, target)`` float tensors, which are scored as they are: on all channels, with a peak of 1, and
            with no rounding, clamping or border.
        inputs: The folder of those inputs, if they are not found by themselves. With ``"none"``, every image of
            ``folder`` is an original.
        scale: The upscaling factor of ``"bicubic"``: 4 by default, or 1 with ``noise`` or ``jpeg``.
        rgb: Score the three colours, as denoising papers do, and not luma (Y).
        noise: Make the inputs by adding seeded Gaussian noise of this deviation, on a scale of 0 to 255. They are
            neither clipped nor rounded.
        jpeg: Make the inputs by JPEG compression at this quality.
        ensemble: Average the outputs for the eight flips and rotations.
        range: The sample value that stands for 1, such as 4095 for 12-bit data.
        metrics: Functions of ``(output, target)``, both (1, C, H, W), that return one number, by their names.

    Returns:
        The means, and the scores of each image.

    Raises:
        ValueError: If an image is unreadable, lacks its partner, or has the wrong size or bands, or if an item of the
            Dataset is not a pair of finite float images.
        TypeError: If ``folder`` is neither a path nor a Dataset.
    """
    protocol = Protocol(rgb, noise, jpeg, ensemble, range)
    is_bicubic = isinstance(model, str) and model == "bicubic"
    if not is_bicubic and not isinstance(model, nn.Module):
        raise TypeError(f'expected a torch.nn.Module or "bicubic", not {type(model).__name__}')
    module = for_inference(model) if isinstance(model, nn.Module) else None
    if is_dataset(folder, "evaluate"):
        for name, value in {"inputs": inputs, "scale": scale, "noise": noise, "jpeg": jpeg, "range": range}.items():
            if value is not None:
                raise ValueError(f"{name} has no effect on a Dataset, whose items are used as they are")
        return _score_dataset(module, folder, ensemble, metrics)
    network = None if module is None else as_image_model(module)
    scale = protocol.scale_of(network, scale)
    named = None if inputs is None else Path(inputs).expanduser()
    found = checked_set(Path(folder).expanduser(), scale, protocol, named)  # type: ignore[arg-type]
    return score_set(network, found, scale, protocol, metrics)


def checked_set(folder: Path, scale: int, protocol: Protocol, inputs: Path | None = None) -> ImageSet:
    if protocol.degrades and inputs not in (None, NO_INPUTS):
        raise ValueError("--noise and --jpeg make the inputs themselves; leave out either them or --inputs")
    found = find_set(folder, scale, inputs)
    if protocol.degrades:
        unused = [path for path in found.supplied.values() if path]
        return ImageSet(folder, dict.fromkeys(found.supplied), found.left_out + unused, [])
    if found.problems:
        raise ValueError(found.problems[0])
    if scale == 1 and not all(found.supplied.values()):
        advice = "add --noise or --jpeg, or name the degraded ones with --inputs"
        raise ValueError(f"{folder}: at scale 1 each image would be its own input; {advice}")
    return found


def compiled_for_sets(
    network: ImageModel | None, sets: list[ImageSet], protocol: Protocol, wanted: bool | None, say: Say
) -> AbstractContextManager:
    """Inside the block, the main size of these sets' inputs runs compiled. See `compiled_for_job`."""
    if network is None:
        return nullcontext()
    inputs, scale = Counter[Sides](), network.scale
    for header in (header_for(original, network.in_chans) for found in sets for original in found.supplied):
        inputs[header.height // scale, header.width // scale] += 8 if protocol.ensemble else 1

    def trial(sides: Sides) -> None:
        protocol.restore(network, torch.rand(network.in_chans, *sides, dtype=torch.float64), scale)

    return compiled_for_job(network, inputs, wanted, trial, say)


def score_set(
    network: ImageModel | None,
    found: ImageSet,
    scale: int,
    protocol: Protocol,
    metrics: Metrics | None = None,
    advance: Callable[[], object] = lambda: None,
) -> Scores:
    """A ``network`` of None stands for bicubic enlargement."""
    images, tally = {}, Tally(metrics, _weight(network).device)
    channels, grey_as = (None, _grey_as(found)) if network is None else (network.in_chans, network.in_chans)
    for original, name in found.names().items():
        image, reference = protocol.pair(original, found.supplied[original], scale, channels, grey_as)
        output = protocol.restore(network, image, scale)
        images[name] = reference.score(output)
        tally.add(output, reference)
        advance()
    return Scores.of(images, found.describe(protocol.made_by(scale)), tally.means())


def score_results(
    found: ImageSet, scale: int, border: int, protocol: Protocol, advance: Callable[[], object]
) -> Scores:
    """Score a set whose partners are results. An original may be larger by less than ``scale``, and is cropped."""
    images, grey_as = {}, _grey_as(found)
    for original, name in found.names().items():
        result = found.supplied[original] or original
        (truth, depth), (output, _) = protocol.read(original, None), protocol.read(result, None)
        height, width = truth.shape[1:]
        truth = truth if truth.shape[1:] == output.shape[1:] else crop_to_multiple(truth, scale)
        if truth.shape[1:] != output.shape[1:]:
            sizes = f"{output.shape[2]}x{output.shape[1]}, and its original is {width}x{height}"
            raise ValueError(f"{result}: is {sizes}; if that was cropped to a multiple of the scale, give --scale")
        if min(truth.shape[1:]) < SSIM_WINDOW + 2 * border:
            raise ValueError(f"{original}: too small to score with a border of {border}")
        check_same_bands(result, output, truth)
        if len(output) == len(truth) == 1:
            output = with_channels(output, grey_as)
        images[name] = Reference(name, truth, depth, border, protocol.rgb).score(output)
        advance()
    return Scores.of(images, [], {})


def _grey_as(found: ImageSet) -> int:
    """Without a model to tell, a grey file in a set that has colour is scored as RGB, like Set14's in the papers."""
    return 1 if all(header_for(path, None).channels < 3 for path in found.supplied) else 3


def _weight(module: nn.Module | None) -> Tensor:
    """A tensor of the module's device and dtype."""
    return next(iter(() if module is None else module.parameters()), torch.zeros(()))


def _score_dataset(module: nn.Module | None, dataset: Any, ensemble: bool, metrics: Metrics | None) -> Scores:
    weight = _weight(module)
    images, tally = {}, Tally(metrics, weight.device)
    with torch.no_grad(), float32_precision(tf32=False), keeping_generators():
        network: Any = None if module is None else fused_view(module)
        if network is not None and ensemble:
            network = partial(self_ensemble, network)
        for index, item in enumerate(in_order(dataset, "the Dataset")):
            _, height, width = item.target.shape
            forward = partial(resize, size=(height, width)) if network is None else network
            output = output_for(forward, item.input.to(weight, copy=True), item.target.shape, item.name)
            if not output.isfinite().all():
                raise ValueError(f"for {item.name} the model's output is not finite")
            images[str(index)] = (reference := Reference(item.name, item.target)).score(output)
            tally.add(output, reference)
    notes = ["The Dataset's items are scored as they are: on all channels, unrounded, with no border"]
    if any(math.isnan(score.ssim) for score in images.values()):
        notes.append(f"SSIM is NaN for an image with a side of under {SSIM_WINDOW} pixels")
    return Scores.of(images, notes, tally.means())
