"""Networks of other families, which the spandrel package builds from tensors that we have read."""

import inspect
import math
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models.footprint import peak_floats
from ..models.network import Network, Tiling, check_image
from .checkpoint_files import Checkpoint

_MAX_PREFIXES = 200
_TRAINING_ONLY = re.compile("drop|checkpoint|img_size")
_WINDOWS = 32  # a multiple of every common window size
_PROBE_SIDE = 64
_ALLOCATOR_WASTE = 3  # with the buffers inside PyTorch's operations, which a probe does not see


class SpandrelNetwork(Network):
    """A network of spandrel's, with the interface of ours. Its results are spandrel's, and so clamped to [0, 1]."""

    tolerates_bf16 = False

    def __init__(self, descriptor: Any) -> None:
        super().__init__(scale=descriptor.scale, in_chans=descriptor.input_channels, name=descriptor.architecture.name)
        self.descriptor = descriptor
        self.network = descriptor.model

    def forward(self, image: Tensor) -> Tensor:
        check_image(image, self.in_chans)
        # The descriptor pads the image and adapts its range. Its decorator only turns gradients off.
        call = inspect.unwrap(type(self.descriptor).__call__)
        return torch.cat([call(self.descriptor, each) for each in image.split(1)])

    def tiling(self) -> Tiling:
        needs = self.descriptor.size_requirements
        tile = 256 if self.descriptor.tiling.name == "SUPPORTED" else 2048
        multiple = math.lcm(_WINDOWS, needs.multiple_of)
        return Tiling(max(tile, needs.minimum), multiple, overlap=32, margin=8, floats_per_pixel=self._floats_per_pixel)

    @cached_property
    def _floats_per_pixel(self) -> int:
        side = max(_PROBE_SIDE, self.descriptor.size_requirements.minimum)
        image = next(self.parameters()).new_zeros(1, self.in_chans, side, side)
        return math.ceil(_ALLOCATOR_WASTE * peak_floats(self, image) / side**2)


def load_with_spandrel(path: Path, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> SpandrelNetwork:
    """spandrel never opens the file, because its own reader would also run a TorchScript program."""
    import spandrel

    known: list[str] = []
    for prefix in checkpoint.prefixes()[:_MAX_PREFIXES]:
        state = checkpoint.under(prefix)
        if not prefix.startswith(tuple(known)) and any(
            each.architecture.detect(state) for each in spandrel.MAIN_REGISTRY
        ):
            known.append(prefix)
    if not known:
        first = next(iter(checkpoint.tensors))
        raise ValueError(f"{path}: neither attnlayers nor spandrel knows this network (its first key is {first!r})")
    state = checkpoint.network(path, known)
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(state)
    except Exception as error:  # missing or misshapen tensors can raise nearly anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ValueError(f"{path}: spandrel cannot build a network from these tensors ({cause})") from None
    name = descriptor.architecture.name
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise ValueError(f"{path}: this {name} fills in a mask, and does not enlarge or restore a whole image")
    if descriptor.input_channels != descriptor.output_channels:
        channels = f"{descriptor.input_channels} channels into {descriptor.output_channels}"
        raise ValueError(f"{path}: this {name} turns {channels}; only networks that keep the channels are supported")
    for key, assumed in getattr(descriptor.model, "hyperparameters", {}).items():
        recorded = checkpoint.recorded.get(key, assumed)
        is_number = isinstance(assumed, int | float) and isinstance(recorded, int | float)
        if is_number and not math.isclose(recorded, assumed, rel_tol=0.02) and not _TRAINING_ONLY.search(key):
            raise ValueError(
                f"{path}: was trained with {key}={recorded}, but spandrel builds this {name} with {assumed}"
            )
    if overrides.get("scale", descriptor.scale) != descriptor.scale:
        raise ValueError(f"{path}: enlarges by {descriptor.scale}, not by {overrides['scale']}")
    if others := sorted(overrides.keys() - {"scale"}):
        raise ValueError(f"{path}: spandrel builds this {name} from its tensors alone, so {others[0]} cannot be set")
    return SpandrelNetwork(descriptor).float().eval()
