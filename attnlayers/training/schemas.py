"""The recipes' keys: everything that decides a training run."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from .degradation_schemas import DEGRADATIONS, Jpeg, Noise, RealMix
from .schema_types import BelowOne, Count, Fraction, Positive, Seed, Table, Weight

LossName = Literal["l1", "l2", "charbonnier", "fourier", "amplitude", "chroma", "perceptual", "adversarial"]
Loss = LossName | dict[LossName, Weight]
IdleKeys = dict[str, tuple[str, str]]  # for each key that the run ignores: the key that decides so, and what it needs
# These change only the rounding, so they may differ when a run is resumed.
MACHINE_KEYS = ("precision", "backend", "compile", "checkpointing", "accumulate", "workers", "find_unused_parameters")


class Data(Table, frozen=True):
    patch: Count = 48
    batch: Count = 16
    draws: Count = 1
    prefer: Literal["detail", "edges"] = "detail"
    permute_colours: bool = False
    grey: Fraction = 0.0
    flat: Fraction = 0.0
    degradation: Literal["bicubic", "real", "noise", "jpeg"] | None = None  # left open, the run settles it
    scales: tuple[Count, ...] = ()
    skip_small: bool = False
    augment: bool = True
    align: Annotated[int, Meta(ge=1, le=256)] = 1
    range: Annotated[float, Meta(gt=0, le=1e30)] | None = None


class PerceptualLoss(Table, frozen=True):
    model: str = "vgg16.tv_in1k"  # of timm


class DiscriminatorSettings(Table, frozen=True):
    width: Annotated[int, Meta(ge=1, le=512)] = 64
    lr: Positive = 1e-4


class Distillation(Table, frozen=True):
    """What the ``teacher`` labels, and how much of the training is on its labels."""

    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    reductions: tuple[Annotated[int, Meta(ge=1, le=16)], ...] = ()
    crop: Count | None = None


class Optimizer(Table, frozen=True):
    kind: Literal["adam", "muon"] = "adam"
    lr: Positive = 2e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    weight_decay: Fraction = 0.0
    clip: Positive | None = None


class Schedule(Table, frozen=True):
    """Each value is a fraction of the run, so that a schedule fits any number of steps."""

    warmup: Fraction = 0.0
    milestones: tuple[Fraction, ...] = ()
    decay: Fraction = 0.0

    def factor(self, step: int, steps: int) -> float:
        """The multiple of the learning rate for the step of this index."""
        rise = min(1, (step + 1) / max(self.warmup * steps, 1))
        fall = min(1, (steps - step) / max(self.decay * steps, 1))
        return min(rise, fall) * 0.5 ** sum(step >= round(at * steps) for at in self.milestones)


class Finish(Table, frozen=True):
    """What changes for the last part of the run."""

    fraction: Fraction = 0.0
    patch: Count | None = None
    batch: Count | None = None
    loss: Loss | None = None


class Phase(Table, frozen=True):
    data: Data
    loss: dict[str, float]  # the weight of each loss that counts


def _weights(loss: Loss) -> dict[str, float]:
    """Return the losses' weights in a fixed order, so that the rounding of their sum never depends on the recipe."""
    table = {loss: 1.0} if isinstance(loss, str) else loss
    return {name: table[name] for name in get_args(LossName) if table.get(name)}


def _idle(*rules: tuple[str, object, str, str]) -> IdleKeys:
    """Each rule has some keys, whether they have an effect, the key that decides this, and what they need."""
    return {key: (switch, need) for keys, has_effect, switch, need in rules if not has_effect for key in keys.split()}


class RestorationRecipe(Table, frozen=True):
    """The recipe of an image-to-image model."""

    model: str | None = None
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    init: str | None = None
    teacher: str | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    seed: Seed = 0
    loss: Loss = "l1"
    ema: BelowOne = 0.999
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    backend: Literal["auto", "native", "sdpa", "triton", "reference"] = "auto"
    compile: bool | Literal["auto", "cuda-graphs"] = "auto"
    checkpointing: bool = False
    accumulate: Count = 1
    workers: Annotated[int, Meta(ge=0, le=256)] | None = None
    find_unused_parameters: bool = False
    validate_every: Count = 1000
    keep: Literal["best", "last"] | None = None
    data: Data = Data()
    real: RealMix | None = None
    noise: Noise | None = None
    jpeg: Jpeg | None = None
    distillation: Distillation = Distillation()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    finish: Finish = Finish()
    perceptual: PerceptualLoss = PerceptualLoss()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.minutes is None):
            raise ValueError("give either steps or minutes")
        if not all(phase.loss for _, phase in self.phases()):
            raise ValueError("the loss needs a weight above 0")
        if self.compile == "cuda-graphs" and (self.accumulate > 1 or self.checkpointing):
            raise ValueError('compile = "cuda-graphs" works with neither accumulate nor checkpointing')
        if self.teacher is None and self.distillation != Distillation():
            raise ValueError("the table 'distillation' needs a teacher")
        for name in DEGRADATIONS:
            if getattr(self, name) is not None and self.data.degradation != name:
                raise ValueError(f'the table {name!r} needs data.degradation = "{name}"')
        if (self.distillation.crop or math.inf) < self.largest_patch:
            raise ValueError(f"distillation.crop is smaller than a patch of {self.largest_patch} pixels")

    @property
    def largest_patch(self) -> int:
        return max(phase.data.patch for _, phase in self.phases())

    @property
    def mix(self) -> RealMix | None:
        """The mix of faults in the inputs, or None for the plain bicubic reduction."""
        return None if self._table is None else self._table.as_mix()

    @property
    def degradation(self) -> dict[str, Any] | None:
        """The degradation's name and settings, in the form that a saved model records."""
        table = self._table
        return None if table is None else {"name": self.data.degradation, "settings": msgspec.to_builtins(table)}

    @property
    def _table(self) -> RealMix | Noise | Jpeg | None:
        name = str(self.data.degradation)
        return (getattr(self, name) or DEGRADATIONS[name]()) if name in DEGRADATIONS else None

    def settled(self, earlier: Mapping[str, Any] | None, inherit: bool = True) -> "RestorationRecipe":
        """This recipe, with whatever it leaves open about its `degradation` taken from an earlier training's.

        Without ``inherit``, the earlier settings apply only if the recipe itself names that degradation.
        """
        name = self.data.degradation or (earlier["name"] if earlier and inherit else "bicubic")
        changes: dict[str, Any] = {"data": msgspec.structs.replace(self.data, degradation=name)}
        if name in DEGRADATIONS and getattr(self, name) is None:
            settings = earlier["settings"] if earlier and earlier["name"] == name else {}
            changes[name] = msgspec.convert(settings, DEGRADATIONS[name])
        return msgspec.structs.replace(self, **changes)

    def idle_keys(self) -> IdleKeys:
        finish, real = self.finish, self.real or RealMix()
        changes_at_end = bool(finish.patch or finish.batch or finish.loss)
        return _idle(
            ("finish.patch finish.batch finish.loss", finish.fraction, "finish.fraction", "a finish.fraction above 0"),
            ("data.prefer", self.data.draws > 1, "data.draws", "data.draws above 1"),
            ("data.permute_colours data.grey data.flat", self.data.augment, "data.augment", "data.augment"),
            ("perceptual", self.uses("perceptual"), "loss", "the perceptual loss"),
            ("discriminator", self.uses("adversarial"), "loss", "the adversarial loss"),
            ("real.blur_sigma", real.blur, "real.blur", "a real.blur above 0"),
            ("real.noise_level real.grain real.grey_noise", real.noise, "real.noise", "a real.noise above 0"),
            ("real.jpeg_quality real.jpeg_subsampling", real.jpeg, "real.jpeg", "a real.jpeg above 0"),
            ("real.webp_quality", real.webp, "real.webp", "a real.webp above 0"),
            ("finish.fraction", changes_at_end or not finish.fraction, "finish", "a finish.patch, batch or loss"),
        )

    def uses(self, loss: LossName) -> bool:
        return any(loss in phase.loss for _, phase in self.phases())

    @property
    def keeps_last(self) -> bool:
        """Whether to keep the last weights. The losses for texture lower PSNR, so the best is the start."""
        if self.keep:
            return self.keep == "last"
        return self.uses("amplitude") or self.uses("perceptual") or self.uses("adversarial")

    def phases(self) -> list[tuple[float, Phase]]:
        """Each phase that takes place, in order, with its fraction of the steps."""
        end = self.finish
        data = msgspec.structs.replace(
            self.data, patch=end.patch or self.data.patch, batch=end.batch or self.data.batch
        )
        both = [
            (1 - end.fraction, Phase(data=self.data, loss=_weights(self.loss))),
            (end.fraction, Phase(data=data, loss=_weights(end.loss or self.loss))),
        ]
        return [(fraction, phase) for fraction, phase in both if fraction > 0]

    def phase(self, step: int, steps: int) -> Phase:
        return next(phase for span, phase in self.spans(steps) if step < span.stop)

    def spans(self, steps: int) -> list[tuple[range, Phase]]:
        """Each phase with its steps, in a run of this many."""
        phases, change = self.phases(), steps - math.floor(self.finish.fraction * steps)
        return [(range(change), phases[0][1]), (range(change, steps), phases[-1][1])]


class Pyramid(Table, frozen=True):
    stages: Annotated[int, Meta(ge=1, le=16)] = 3
    min_side: Annotated[int, Meta(ge=11, le=1024)] = 25
    max_side: Annotated[int, Meta(ge=11, le=2048)] = 250
    spacing: Literal["consingan", "geometric"] = "consingan"

    def __post_init__(self) -> None:
        if self.max_side < self.min_side:
            raise ValueError(f"max_side={self.max_side} is below min_side={self.min_side}")


class GanLoss(Table, frozen=True):
    kind: Literal["wgan-gp", "hinge"] = "wgan-gp"
    penalty: Weight = 0.1
    penalty_every: Count = 1
    reconstruction: Weight = 10.0
    reconstruction_every: Count = 1
    reconstruction_noise: bool = True
    noise: Weight = 0.1
    statistics: Weight = 0.0
    bands: Annotated[int, Meta(ge=1, le=7)] = 1  # the smallest image has 7 rows of features
    patches: Weight = 0.0


class Crops(Table, frozen=True):
    """What the discriminator sees of an image."""

    size: Annotated[int, Meta(ge=11)] | None = None
    count: Annotated[int, Meta(ge=1, le=256)] = 2
    mirror: Annotated[int, Meta(ge=0, le=10)] = 0


class GanOptimizer(Table, frozen=True):
    kind: Literal["adam", "muon"] = "adam"
    lr: Positive = 5e-4
    betas: tuple[BelowOne, BelowOne] = (0.5, 0.999)
    discriminator_steps: Count = 1
    trained_stages: Count = 3
    stage_factor: Fraction = 0.1
    frozen_reuse: Count = 1
    drop_at: Fraction = 0.8


class GanRecipe(Table, frozen=True):
    """The recipe of the single-image GAN."""

    model: Literal["lagan"] = "lagan"
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    steps: Count | Annotated[tuple[Count, ...], Meta(min_length=1)] = 2000
    seed: Seed = 0
    ema: BelowOne = 0.0
    pyramid: Pyramid = Pyramid()
    loss: GanLoss = GanLoss()
    crops: Crops = Crops()
    optimizer: GanOptimizer = GanOptimizer()

    def __post_init__(self) -> None:
        for key in self.settings.keys() & {"sizes", "in_chans"}:
            raise ValueError(f"settings.{key} comes from the image and the table 'pyramid'")

    def stage_lengths(self) -> list[int]:
        """The steps of each stage. The last number that ``steps`` gives holds for all further stages."""
        given = (self.steps,) if isinstance(self.steps, int) else self.steps
        return [given[min(stage, len(given) - 1)] for stage in range(self.pyramid.stages)]

    def idle_keys(self) -> IdleKeys:
        return _idle(
            ("loss.penalty loss.penalty_every", self.loss.kind == "wgan-gp", "loss.kind", 'loss.kind = "wgan-gp"'),
            ("loss.bands", self.loss.statistics, "loss.statistics", "loss.statistics"),
            ("crops.count", self.crops.size, "crops.size", "crops.size"),
            (
                "optimizer.stage_factor",
                self.optimizer.trained_stages > 1,
                "optimizer.trained_stages",
                "several trained_stages",
            ),
        )


def schema_of(table: Mapping[str, Any]) -> type[RestorationRecipe] | type[GanRecipe]:
    return GanRecipe if table.get("model") == "lagan" else RestorationRecipe
