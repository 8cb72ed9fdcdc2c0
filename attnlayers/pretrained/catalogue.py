"""The catalogue of trained weights. It imports no torch, so that listing it is instant."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from .sources import Bundled, HubFile, HubModel, WebFile


@dataclass(frozen=True)
class Entry:
    """Scores are PSNR in dB by set: ``measured`` with ``attnlayers eval``, ``published`` by the authors."""

    source: Bundled | HubFile | HubModel | WebFile
    sha256: str
    scale: int
    parameters: int
    licence: str
    degradation: str = "bicubic"
    measured: dict[str, float] = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)


def _sets(*scores: float) -> dict[str, float]:
    return dict(zip(("Set5", "Set14", "B100", "Urban100", "Manga109"), scores, strict=False))


# The authors of HAT publish on Google Drive. These two mirrors are third parties'.
_ACLY = ("Acly/hat", "8403819bcbf5959d54c72383f0725f2525472d30")
_SINGH = ("jaideepsingh/upscale_models", "867e7c0ad519aba5d36b5bb4ef4a4a91781914c4")
_CARN_M = (
    WebFile(
        "https://raw.githubusercontent.com/nmhkahn/CARN-pytorch/"
        "40d3514f81cccd680d846cd5ab07af35f2c8e0e2/checkpoint/carn_m.pth"
    ),
    "d48a759a84509351facb6b7c6d5bd6edec98b98519b8c464ee4ab44d2ba964ff",
)

CATALOGUE = {
    "mlaan-x4": Entry(
        Bundled("mlaan-x4"),
        "92165e51807046b5410f9799c69f0eb15252adde0279e43e2c5cfe5228dea90f",
        4, 748_336, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(32.31, 28.69),
    ),
    "mlaan-x4-real": Entry(
        Bundled("mlaan-x4-real"),
        "d81af4e77d0b7d445e7c5455cfe3f95b1eab705a1aae63b06ea1aac10a70a4c3",
        4, 748_336, "CC BY-SA 4.0", degradation="real pictures", measured=_sets(31.78, 28.59),
    ),
    "mlaan-x2-real": Entry(
        Bundled("mlaan-x2-real"),
        "d068b8c17190d82a623958031b36f5fbcdf8570e33283550f7e0062bb5653091",
        2, 727_564, "CC BY-SA 4.0", degradation="real pictures", measured=_sets(37.40, 33.60),
    ),
    "mlaan-x2": Entry(
        Bundled("mlaan-x2"),
        "e3663760deb58a7d1fa591146ab039f7b36657443d23331f7fbcad7a20852469",
        2, 727_564, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(38.00, 33.70),
    ),
    "mlaan-x3": Entry(
        Bundled("mlaan-x3"),
        "d6b9f95b1f1cad30454749d5a184708d6ce9e0ec7b56cd1b7f353c5a84b065be",
        3, 736_219, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(34.48, 30.44),
    ),
    "hat-s-x4": Entry(
        HubFile(*_SINGH, "HAT/HAT-S_SRx4.pth"),
        "a92f81bd2c0c1aaa371a6e4d6cac69e749fde2e36196885ee47a4a3667542c9a",
        4, 9_621_183, "Apache-2.0", published=_sets(32.92, 29.15, 27.97, 27.87, 32.35),
    ),
    "hat-x4": Entry(
        HubFile(*_ACLY, "HAT_SRx4_ImageNet-pretrain.pth"),
        "4ee053c42461187846dc0e93aa5abd34591c0725a8e044a59000e92ee215e833",
        4, 20_772_507, "Apache-2.0", published=_sets(33.18, 29.38, 28.05, 28.37, 32.87),
    ),
    "hat-l-x2": Entry(
        HubFile(*_SINGH, "HAT/HAT-L_SRx2_ImageNet-pretrain.pth"),
        "2818c7ca8d72ec4cc5f31c93203d55252a662dd35cda34ce1a69661f97dcd38f",
        2, 40_698_863, "Apache-2.0",
    ),
    "hat-l-x4": Entry(
        HubFile(*_SINGH, "HAT/HAT-L_SRx4_ImageNet-pretrain.pth"),
        "5992bd38522f2b8faf11ea4bd8ee08de92465bb66892166576999afc36d60043",
        4, 40_846_575, "Apache-2.0", published=_sets(33.30, 29.47, 28.09, 28.60, 33.09),
    ),
    "hat-x4-real": Entry(
        HubFile(*_ACLY, "Real_HAT_GAN_sharper.pth"),
        "5800b67136006eb8cab3b4ed7c8d73b6a195bb18e6cc709b674f9aa069c00271",
        4, 20_772_507, "Apache-2.0", degradation="real photos (GAN)",
    ),
    "carn-m-x2": Entry(*_CARN_M, 2, 414_787, "MIT", measured=_sets(37.68, 33.30), published=_sets(37.53)),
    "carn-m-x3": Entry(*_CARN_M, 3, 414_787, "MIT", measured=_sets(34.06, 30.09), published=_sets(33.99)),
    "carn-m-x4": Entry(
        *_CARN_M, 4, 414_787, "MIT", measured=_sets(31.88, 28.40), published=_sets(31.92, 28.42, 27.44, 25.62)
    ),
}  # fmt: skip

_BICUBIC_X4 = _sets(28.42, 26.00, 25.96, 23.14, 24.89)


def list_models(pattern: str = "*", *, pretrained: bool = False) -> list[str]:
    """List the names that `create_model` takes or, with ``pretrained``, those that `from_pretrained` takes.

    Args:
        pattern: A shell-style pattern, such as ``"hat-*"``.
        pretrained: Whether to list trained weights, and not architectures.

    Returns:
        The names that match. The list is empty if none does.

    Raises:
        TypeError: If ``pattern`` is not a string.

    Examples:
        >>> list_models("atd-light-*")
        ['atd-light-x2', 'atd-light-x3', 'atd-light-x4']
    """
    if pretrained:
        return [name for name in CATALOGUE if fnmatchcase(name, pattern)]
    from ..models.registry import variant_names

    return variant_names(pattern)


def published_psnr(model: str, scale: int, set_name: str) -> float | None:
    """The paper's figure for a catalogue name, or for bicubic, on the set of that name."""
    scores = CATALOGUE[model].published if model in CATALOGUE else {}
    if (model, scale) == ("bicubic", 4):
        scores = _BICUBIC_X4
    wanted = set_name.lower().replace("bsds", "b").replace("bsd", "b")
    return next((score for name, score in scores.items() if name.lower() == wanted), None)
