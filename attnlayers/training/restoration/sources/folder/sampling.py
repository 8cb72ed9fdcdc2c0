"""The random choices of a training batch: where its patches lie, how they are flipped, and how they are degraded."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ....degradation_schemas import RealMix
from ....schemas import Data
from .degradation import Faults
from .image_table import ImageTable, Squares
from .images import Images
from .labels import Labels

MARGIN = 2  # input pixels around a patch that the bicubic filter reaches
_FAINT_CONTRAST = 0.1  # the most that a flattened patch keeps


class Source(NamedTuple):
    """Images that supply this share of the patches. Without ``inputs``, the targets are degraded to make them."""

    share: float
    targets: ImageTable
    inputs: ImageTable | None


class Augmentation(NamedTuple):
    """What happens to each sample of a batch, to its input and its target alike."""

    flips: np.ndarray  # (samples, 3): whether to flip vertically, to flip horizontally, and to transpose
    colours: np.ndarray  # (samples, 3): the order of the channels
    is_grey: np.ndarray
    contrast: np.ndarray  # below 1, the patch fades into its backdrop
    backdrop: np.ndarray  # (samples, 3): an 8-bit colour, in [0, 1]

    @classmethod
    def draw(cls, settings: Data, random: np.random.Generator) -> "Augmentation":
        count = settings.batch
        flips, colours = random.random((count, 3)) < 0.5, np.tile(np.arange(3), (count, 1))
        if not settings.augment:
            flips, settings = flips & False, replace(settings, permute_colours=False, grey=0, flat=0)
        if settings.permute_colours:
            colours = random.permuted(colours, axis=1)
        (random,) = random.spawn(1)  # so that stored runs, which lack the other settings, keep their faults
        is_grey, is_flat = random.random(count) < settings.grey, random.random(count) < settings.flat
        # Half of the flattened patches keep no contrast at all, and a third of the backdrops' channels are 0 or 1.
        faint = random.uniform(-_FAINT_CONTRAST, _FAINT_CONTRAST, count).clip(min=0)
        backdrop = random.integers(-64, 320, (count, 3)).clip(0, 255) / 255
        return cls(flips, colours, is_grey, np.where(is_flat, faint, 1).astype(np.float32), backdrop.astype(np.float32))

    def of(self, samples: np.ndarray) -> "Augmentation":
        """The choices for the samples that this mask selects."""
        return Augmentation(*(field[samples] for field in self))


class Group(NamedTuple):
    """The samples of a batch that are made in the same way. Each has several draws, of which the best is kept."""

    targets: Squares  # all draws of the first sample, then all of the second, and so on
    inputs: Squares | None  # if None, the targets have a margin, and are degraded to make the inputs
    augmentation: Augmentation
    faults: Faults
    clips: bool  # whether the inputs that are made are clipped and rounded to their originals' depth


class Sampler:
    """A sample depends on the seed, its step and its place in the batch alone, and not on the number of processes."""

    def __init__(self, images: Images, seed: int, mix: RealMix | None = None, labels: Labels | None = None) -> None:
        self.seed, self.mix = seed, mix
        self.sources = {scale: _sources(images, scale, mix, labels) for scale in images.scales}

    def tables(self) -> list[ImageTable]:
        sources = (source for each in self.sources.values() for source in each)
        tables = (table for source in sources for table in (source.targets, source.inputs) if table is not None)
        return list({table.key: table for table in tables}.values())

    def draw(self, settings: Data, step: int, samples: range) -> tuple[int, list[Group]]:
        """Return the step's scale, and the groups for these places in its batch."""
        random, count = np.random.default_rng([self.seed, step]), settings.batch
        scale = int(random.choice(list(self.sources)))
        sources = self.sources[scale]
        source_of = random.choice(len(sources), count, p=[source.share for source in sources])
        places = random.random((count, settings.draws, 3))
        augmentation = Augmentation.draw(settings, random)
        faults = Faults.draw(self.mix, count, random)

        clips = self.mix is None or self.mix.clips
        groups, is_wanted = [], np.isin(np.arange(count), samples)
        for index, source in enumerate(sources):
            needs_host = (faults.webp_quality > 0) & (source.inputs is None)
            for part in (~needs_host, needs_host):
                if (members := is_wanted & (source_of == index) & part).any():
                    squares = _squares(source, places[members].reshape(-1, 3), settings, scale)
                    groups.append(Group(*squares, augmentation.of(members), faults.of(members), clips))
        return scale, groups


def _sources(images: Images, scale: int, mix: RealMix | None, labels: Labels | None) -> list[Source]:
    """The teacher's labels have the recipe's share. The originals divide the rest by their areas."""
    labelled = [] if labels is None else [Source(labels.recipe.distillation.share, *labels.tables())]
    rest = 1 - sum(source.share for source in labelled)
    if rest == 0:
        return labelled
    supplied = {path: inputs[scale] for path, inputs in images.training.items() if scale in inputs and mix is None}
    alone = [path for path in images.training if path not in supplied]
    pairs: list[tuple[ImageTable, ImageTable | None]] = []
    if supplied:
        pairs.append((images.store.table(supplied), images.store.table(supplied.values())))
    if alone:
        pairs.append((images.store.table(alone), None))
    area = sum(targets.area for targets, _ in pairs)
    return labelled + [Source(rest * targets.area / area, targets, inputs) for targets, inputs in pairs]


def _squares(source: Source, places: np.ndarray, settings: Data, scale: int) -> tuple[Squares, Squares | None]:
    """The targets' and the inputs' squares. Each row of ``places`` is three numbers in [0, 1)."""
    which, down, across = places.T
    image, patch, align = source.targets.image_at(which), settings.patch, settings.align
    if source.inputs is None:  # unless aligned, at any pixel offset, which gives scale^2 times as many inputs
        top, left = _corners(
            source.targets.rows[image], down, across, patch * scale, 1 if align == 1 else align * scale
        )
        margin = MARGIN * scale
        return Squares(source.targets, image, top - margin, left - margin, patch * scale + 2 * margin), None
    top, left = _corners(source.inputs.rows[image], down, across, patch, align)
    targets = Squares(source.targets, image, top * scale, left * scale, patch * scale)
    return targets, Squares(source.inputs, image, top, left, patch)


def _corners(
    images: np.ndarray, down: np.ndarray, across: np.ndarray, side: int, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """The top and the left of squares of this side, at multiples of ``step``."""
    top, left = down * ((images["height"] - side) // step + 1), across * ((images["width"] - side) // step + 1)
    return top.astype(np.int64) * step, left.astype(np.int64) * step
