"""spandrel in both directions: it builds other families' networks for us, and we build ours for it."""

import inspect
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..extras import require
from ..models.adapter import ForeignModel, as_image_model
from ..models.image_model import Tiling, check_image
from ..models.key_layout import State
from ..models.registry import Architecture
from .checkpoint_files import Checkpoint
from .official import CONFIG_KEY, layout_of, load_described, load_official, official_architectures

_SPANDREL_ID = "attnlayers"
_RARELY_TILED = 2048  # for networks whose results spandrel knows to depend on the whole image
_MAX_PREFIXES = 200
_TRAINING_ONLY = re.compile("drop|checkpoint|img_size")


class SpandrelModel(ForeignModel):
    """A network of spandrel's, with the interface of ours. Its results are spandrel's, and so clamped to [0, 1]."""

    def __init__(self, descriptor: Any) -> None:
        needs = descriptor.size_requirements
        super().__init__(
            descriptor.model, descriptor.scale, descriptor.input_channels, needs.multiple_of, needs.minimum
        )
        self.descriptor, self.settings = descriptor, {"name": descriptor.architecture.name}

    def forward(self, image: Tensor) -> Tensor:
        check_image(image, self.in_chans)
        # The descriptor pads the image and adapts its range. Its decorator only turns gradients off.
        call = inspect.unwrap(type(self.descriptor).__call__)
        return torch.cat([call(self.descriptor, each) for each in image.split(1)])

    def tiling(self) -> Tiling:
        usual = super().tiling()
        return usual if self.descriptor.tiling.name == "SUPPORTED" else usual._replace(tile=_RARELY_TILED)


def register_with_spandrel() -> None:
    """Teach spandrel, and so ComfyUI, to open the files that ``attnlayers export --format official`` writes.

    This adds MLAAN, CARN and each model from `register_model`. spandrel knows our other families by itself.
    Calling it again does nothing.

    Returns:
        None. spandrel's main registry now knows these files.

    Raises:
        ModuleNotFoundError: Without the ``spandrel`` extra.
    """
    require("spandrel", "register_with_spandrel")
    import spandrel

    def official(state: State) -> Architecture | None:
        unknown_there = (each for each in official_architectures() if not layout_of(each.kind).has_other_readers)
        return next((each for each in unknown_there if layout_of(each.kind).marker in state), None)

    class Ours(spandrel.Architecture):
        def load(self, state_dict: State) -> Any:
            if CONFIG_KEY not in state_dict and (architecture := official(state_dict)):
                model = load_official("the file", architecture, state_dict, {}, {})
            else:
                model = load_described("the file", state_dict, {})
            network = as_image_model(model)
            return spandrel.ImageModelDescriptor(
                model,
                model.state_dict(),
                architecture=self,
                purpose="SR" if network.scale > 1 else "Restoration",
                tags=[type(model).__name__],
                supports_half=False,
                supports_bfloat16=False,  # as weights, it bands smooth gradients
                scale=network.scale,
                input_channels=network.in_chans,
                output_channels=network.in_chans,
                size_requirements=spandrel.SizeRequirements(
                    getattr(network, "smallest", 0), getattr(network, "multiple", 1)
                ),
            )

    if _SPANDREL_ID not in spandrel.MAIN_REGISTRY:
        ours = Ours(id=_SPANDREL_ID, detect=lambda state: CONFIG_KEY in state or official(state) is not None)
        earlier = tuple(each.architecture.id for each in spandrel.MAIN_REGISTRY)  # some of which claim common keys
        spandrel.MAIN_REGISTRY.add(spandrel.ArchSupport.from_architecture(ours, before=earlier))


def rebuild_with_spandrel(weights: Mapping[str, Tensor], overrides: Mapping[str, Any]) -> SpandrelModel:
    """Build the network again from the ``state_dict`` of a `SpandrelModel`."""
    require("spandrel", "loading a network of spandrel's")
    tensors = {key.removeprefix("network."): x for key, x in weights.items()}
    with torch.random.fork_rng([]):
        return load_with_spandrel(Path("its weights"), Checkpoint(tensors, {}), overrides)


def load_with_spandrel(path: Path, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> SpandrelModel:
    """Spandrel never opens the file, because its own reader would also run a TorchScript program."""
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
    return SpandrelModel(descriptor).float().eval()
