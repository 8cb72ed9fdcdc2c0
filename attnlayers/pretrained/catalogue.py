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
        "3cbac79b231757676822e0a75838d1b5a6900ffaf8c061b4ce10b916389a8405",
        4, 748_336, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(32.16, 28.60),
    ),
    "mlaan-x4-real": Entry(
        Bundled("mlaan-x4-real"),
        "bdc55d15fd39e3692a8a77e4ae3dff380d7117f5d52544f1f78b6cdb7ba226ab",
        4, 748_336, "CC BY-SA 4.0", degradation="real pictures", measured=_sets(31.55, 28.34),
    ),
    "mlaan-x2-real": Entry(
        Bundled("mlaan-x2-real"),
        "3b48ffbaa7d879759f2daed6b866421441e6ea334304656f8ae6a5133b697f67",
        2, 727_564, "CC BY-SA 4.0", degradation="real pictures", measured=_sets(36.58, 33.23),
    ),
    "mlaan-x2": Entry(
        Bundled("mlaan-x2"),
        "80d7c2d0daf516b27e3e9c41d116d6ec8e3dc35774e6030eafe5ba63cd0c472e",
        2, 727_564, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(37.90, 33.52),
    ),
    "mlaan-x3": Entry(
        Bundled("mlaan-x3"),
        "4028cd225adb08328911fb4a234ae10e77fa4fc23d20faf376790a27e2a8ab8a",
        3, 736_219, "CC BY-SA 4.0; its card has its teacher's terms", measured=_sets(34.33, 30.33),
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
