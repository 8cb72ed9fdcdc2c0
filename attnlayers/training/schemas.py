"""The recipes' keys: everything that decides a training run."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
BelowOne = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Loss = Literal["l1", "l2"]
Resampling = Literal["bicubic", "box", "bilinear", "lanczos", "aliased"]
Quality = Annotated[int, Meta(ge=1, le=100)]
Sigma = Annotated[float, Meta(ge=0.01, le=4)]
Level = Annotated[float, Meta(ge=0, le=255)]
MACHINE_KEYS = ("compile", "checkpointing", "accumulate", "workers")  # they change only rounding, so a resume may


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Data(Table, frozen=True):
    patch: Count = 48
    batch: Count = 16
    draws: Count = 1
    prefer: Literal["detail", "edges"] = "detail"
    permute_colours: bool = False
    degradation: Literal["bicubic", "real"] | None = None  # left open, the run settles it
    scales: tuple[Count, ...] = ()
    skip_small: bool = False


class RealMix(Table, frozen=True):
    """The ``real`` degradation: the share of inputs that get each fault, and the range that its strength is from."""

    resampling: dict[Resampling, Annotated[int, Meta(ge=0, le=1000)]] = msgspec.field(
        default_factory=lambda: {"bicubic": 7, "box": 5, "bilinear": 3, "lanczos": 4, "aliased": 1}
    )
    blur: Fraction = 0.12
    blur_sigma: tuple[Sigma, Sigma] = (0.1, 0.6)  # in input pixels
    noise: Fraction = 0.12
    noise_level: tuple[Level, Level] = (1.0, 10.0)  # the deviation, of 255
    grain: Fraction = 0.4  # of the noisy inputs
    jpeg: Fraction = 0.38
    jpeg_quality: Annotated[tuple[tuple[Quality, Quality], ...], Meta(min_length=1)] = ((40, 90), (80, 100))
    jpeg_subsampling: Fraction = 0.67  # of the JPEG inputs
    webp: Fraction = 0.07
    webp_quality: tuple[Quality, Quality] = (50, 95)

    def __post_init__(self) -> None:
        if not any(self.resampling.values()):
            raise ValueError("resampling needs a weight above 0")
        if self.jpeg + self.webp > 1:
            raise ValueError("jpeg and webp are shares of the same inputs, so their sum cannot be above 1")
        for lowest, highest in (self.blur_sigma, self.noise_level, *self.jpeg_quality, self.webp_quality):
            if lowest > highest:
                raise ValueError(f"the range [{lowest}, {highest}] must name its lower end first")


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
    loss: Loss


class SuperresRecipe(Table, frozen=True):
    """Of a super-resolution network."""

    model: str | None = None
    settings: dict[str, Any] = {}
    init: str | None = None
    teacher: str | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    seed: Seed = 0
    loss: Loss = "l1"
    ema: BelowOne = 0.999
    precision: Literal["float32", "bf16"] = "float32"
    compile: bool = False
    checkpointing: bool = False
    accumulate: Count = 1
    workers: Annotated[int, Meta(ge=0, le=256)] | None = None
    validate_every: Count = 1000
    data: Data = Data()
    real: RealMix | None = None
    distillation: Distillation = Distillation()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    finish: Finish = Finish()

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.minutes is None):
            raise ValueError("give either steps or minutes")
        if not self.model and not self.init:
            raise ValueError("give a model, or init to start from")
        if self.teacher is None and self.distillation != Distillation():
            raise ValueError("the table 'distillation' needs a teacher")
        if self.data.degradation != "real" and self.real is not None:
            raise ValueError("the table 'real' needs data.degradation = \"real\"")
        if (self.distillation.crop or math.inf) < self.largest_patch:
            raise ValueError(f"distillation.crop is smaller than a patch of {self.largest_patch} pixels")

    @property
    def largest_patch(self) -> int:
        return max(phase.data.patch for _, phase in self.phases())

    @property
    def mix(self) -> RealMix | None:
        """The mix of faults in the inputs, or None for the plain bicubic reduction."""
        return (self.real or RealMix()) if self.data.degradation == "real" else None

    def settled(self, mix: RealMix | None, inherit: bool = True) -> "SuperresRecipe":
        """This recipe, with whatever it leaves open about its degradation taken from an earlier training's ``mix``.

        Without ``inherit``, the mix applies only where the recipe itself asks for the real degradation.
        """
        name = self.data.degradation or ("real" if mix and inherit else "bicubic")
        real = (self.real or mix or RealMix()) if name == "real" else None
        return msgspec.structs.replace(self, data=msgspec.structs.replace(self.data, degradation=name), real=real)

    def phases(self) -> list[tuple[float, Phase]]:
        """Each phase that takes place, in order, with its fraction of the steps."""
        end = self.finish
        data = msgspec.structs.replace(
            self.data, patch=end.patch or self.data.patch, batch=end.batch or self.data.batch
        )
        both = [
            (1 - end.fraction, Phase(data=self.data, loss=self.loss)),
            (end.fraction, Phase(data=data, loss=end.loss or self.loss)),
        ]
        return [(fraction, phase) for fraction, phase in both if fraction > 0]

    def phase(self, step: int, steps: int) -> Phase:
        return self.phases()[-1 if step >= steps - math.floor(self.finish.fraction * steps) else 0][1]


class Pyramid(Table, frozen=True):
    stages: Annotated[int, Meta(ge=1, le=16)] = 3
    min_side: Annotated[int, Meta(ge=11, le=1024)] = 25
    max_side: Annotated[int, Meta(ge=11, le=2048)] = 250

    def __post_init__(self) -> None:
        if self.max_side < self.min_side:
            raise ValueError(f"max_side={self.max_side} is below min_side={self.min_side}")


class GanLoss(Table, frozen=True):
    kind: Literal["wgan-gp", "hinge"] = "wgan-gp"
    penalty: Weight = 0.1
    reconstruction: Weight = 10.0
    noise: Weight = 0.1


class GanOptimizer(Table, frozen=True):
    lr: Positive = 5e-4
    betas: tuple[BelowOne, BelowOne] = (0.5, 0.999)
    discriminator_steps: Count = 1
    trained_stages: Count = 3
    stage_factor: Fraction = 0.1
    drop_at: Fraction = 0.8


class GanRecipe(Table, frozen=True):
    """Of the single-image GAN. ``steps`` counts those of one stage."""

    model: Literal["lagan"] = "lagan"
    settings: dict[str, Any] = {}
    steps: Count = 2000
    seed: Seed = 0
    ema: BelowOne = 0.0
    pyramid: Pyramid = Pyramid()
    loss: GanLoss = GanLoss()
    optimizer: GanOptimizer = GanOptimizer()

    def __post_init__(self) -> None:
        for key in self.settings.keys() & {"sizes", "in_chans"}:
            raise ValueError(f"settings.{key} comes from the image and the table 'pyramid'")


def schema_of(table: Mapping[str, Any]) -> type[SuperresRecipe] | type[GanRecipe]:
    return GanRecipe if table.get("model") == "lagan" else SuperresRecipe
