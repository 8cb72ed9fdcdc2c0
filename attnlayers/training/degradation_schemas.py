"""The recipes' keys for each degradation."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from .schema_types import Fraction, Table

Resampling = Literal["bicubic", "box", "bilinear", "lanczos", "aliased"]
Quality = Annotated[int, Meta(ge=1, le=100)]
Sigma = Annotated[float, Meta(ge=0.01, le=4)]
Level = Annotated[float, Meta(ge=0, le=255)]


def _check_range(lowest: float, highest: float) -> None:
    if lowest > highest:
        raise ValueError(f"the range [{lowest}, {highest}] must name its lower end first")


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
    grey_noise: Fraction = 0.5  # of the noisy inputs
    jpeg: Fraction = 0.38
    jpeg_quality: Annotated[tuple[tuple[Quality, Quality], ...], Meta(min_length=1)] = ((40, 90), (80, 100))
    jpeg_subsampling: Fraction = 0.67  # of the JPEG inputs
    webp: Fraction = 0.07
    webp_quality: tuple[Quality, Quality] = (50, 95)
    clips: ClassVar[bool] = True  # whether the inputs are clipped and rounded, as a file is

    def __post_init__(self) -> None:
        if not any(self.resampling.values()):
            raise ValueError("resampling needs a weight above 0")
        if self.jpeg + self.webp > 1:
            raise ValueError("jpeg and webp are shares of the same inputs, so their sum cannot be above 1")
        for lowest, highest in (self.blur_sigma, self.noise_level, *self.jpeg_quality, self.webp_quality):
            _check_range(lowest, highest)

    def as_mix(self) -> "RealMix":
        return self


class UnclippedMix(RealMix, frozen=True):
    clips: ClassVar[bool] = False


NO_FAULT = RealMix(resampling={"bicubic": 1}, blur=0, noise=0, grain=0, grey_noise=0, jpeg=0, webp=0)


class Noise(Table, frozen=True):
    """The ``noise`` degradation: white Gaussian noise, with a deviation from this range, of 255."""

    level: tuple[Level, Level] = (25.0, 25.0)
    clip: bool = True

    def __post_init__(self) -> None:
        _check_range(*self.level)

    def as_mix(self) -> RealMix:
        mix = msgspec.structs.replace(NO_FAULT, noise=1, noise_level=self.level)
        return mix if self.clip else UnclippedMix(**msgspec.structs.asdict(mix))


class Jpeg(Table, frozen=True):
    """The ``jpeg`` degradation: compression with 4:2:0 chroma, at a quality from this range."""

    quality: tuple[Quality, Quality] = (10, 90)

    def __post_init__(self) -> None:
        _check_range(*self.quality)

    def as_mix(self) -> RealMix:
        return msgspec.structs.replace(NO_FAULT, jpeg=1, jpeg_quality=(self.quality,), jpeg_subsampling=1)


DEGRADATIONS: dict[str, type[RealMix] | type[Noise] | type[Jpeg]] = {"real": RealMix, "noise": Noise, "jpeg": Jpeg}
"""Those that have a table, which has the same name in a recipe."""
