"""The catalogue of trained weights. It imports no torch, so that listing it is instant."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from .sources import Bundled, HubFile, HubModel, ManualFile, WebFile

SHARE_ALIKE = "CC BY-SA 4.0"
LICENCES = (SHARE_ALIKE, "CC BY 4.0", "Apache-2.0", "MIT")  # the one that asks most of derived weights comes first


@dataclass(frozen=True)
class Entry:
    """Scores are PSNR in dB by set: ``measured`` with ``attnlayers eval``, ``published`` by the authors."""

    source: Bundled | HubFile | HubModel | ManualFile | WebFile
    sha256: str
    scale: int
    parameters: int
    author: str
    licence: str
    teacher_terms: str = ""
    degradation: str = "bicubic"
    measured: dict[str, float] = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)

    @property
    def downloaded_by_us(self) -> bool:
        """We have scored every file that we have had. For the others, the hash comes from public records."""
        return bool(self.measured)


def _sets(*scores: float) -> dict[str, float]:
    return dict(zip(("Set5", "Set14", "B100", "Urban100", "Manga109"), scores, strict=False))


# Each is an author and a licence.
_OURS = ("The attnlayers developers", SHARE_ALIKE)
_CHEN = ("Xiangyu Chen et al.", "Apache-2.0")
_LIANG = ("Jingyun Liang et al.", "Apache-2.0")
_AHN = ("Namhyuk Ahn et al.", "MIT")
_DCTLSA = "Their teacher, DCTLSA, was probably trained on DIV2K, whose terms allow academic research alone."

_SWINIR = "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0/"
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
        4, 748_336, *_OURS, teacher_terms=_DCTLSA, measured=_sets(32.31, 28.69),
    ),
    "mlaan-x4-real": Entry(
        Bundled("mlaan-x4-real"),
        "30372315779a3f46a175f8dcc0ed04371f654ec1a4ac5f01d52f8efe399c53a1",
        4, 748_336, *_OURS, degradation="real pictures", measured=_sets(31.78, 28.59),
    ),
    "mlaan-x2-real": Entry(
        Bundled("mlaan-x2-real"),
        "baf29d94e9c60ccfca137ba31887e58374921600f1db6835e6f2f190ec6aac07",
        2, 727_564, *_OURS, degradation="real pictures", measured=_sets(37.40, 33.60),
    ),
    "mlaan-x2": Entry(
        Bundled("mlaan-x2"),
        "e3663760deb58a7d1fa591146ab039f7b36657443d23331f7fbcad7a20852469",
        2, 727_564, *_OURS, teacher_terms=_DCTLSA, measured=_sets(38.00, 33.70),
    ),
    "mlaan-x3": Entry(
        Bundled("mlaan-x3"),
        "d6b9f95b1f1cad30454749d5a184708d6ce9e0ec7b56cd1b7f353c5a84b065be",
        3, 736_219, *_OURS, teacher_terms=_DCTLSA, measured=_sets(34.48, 30.44),
    ),
    "hat-s-x4": Entry(
        HubFile(*_SINGH, "HAT/HAT-S_SRx4.pth"),
        "a92f81bd2c0c1aaa371a6e4d6cac69e749fde2e36196885ee47a4a3667542c9a",
        4, 9_621_183, *_CHEN, published=_sets(32.92, 29.15, 27.97, 27.87, 32.35),
    ),
    "hat-x4": Entry(
        HubFile(*_ACLY, "HAT_SRx4_ImageNet-pretrain.pth"),
        "4ee053c42461187846dc0e93aa5abd34591c0725a8e044a59000e92ee215e833",
        4, 20_772_507, *_CHEN, published=_sets(33.18, 29.38, 28.05, 28.37, 32.87),
    ),
    "hat-l-x2": Entry(
        HubFile(*_SINGH, "HAT/HAT-L_SRx2_ImageNet-pretrain.pth"),
        "2818c7ca8d72ec4cc5f31c93203d55252a662dd35cda34ce1a69661f97dcd38f",
        2, 40_698_863, *_CHEN,
    ),
    "hat-l-x4": Entry(
        HubFile(*_SINGH, "HAT/HAT-L_SRx4_ImageNet-pretrain.pth"),
        "5992bd38522f2b8faf11ea4bd8ee08de92465bb66892166576999afc36d60043",
        4, 40_846_575, *_CHEN, published=_sets(33.30, 29.47, 28.09, 28.60, 33.09),
    ),
    "hat-x4-real": Entry(
        HubFile(*_ACLY, "Real_HAT_GAN_sharper.pth"),
        "5800b67136006eb8cab3b4ed7c8d73b6a195bb18e6cc709b674f9aa069c00271",
        4, 20_772_507, *_CHEN, degradation="real photos (GAN)",
    ),
    "swinir-light-x2": Entry(
        WebFile(_SWINIR + "002_lightweightSR_DIV2K_s64w8_SwinIR-S_x2.pth"),
        "193b229909ca89cd8b55de9c9e7fce146ae759d59dfcd78d8feb9dd1d6fa0fd7",
        2, 910_152, *_LIANG,
    ),
    "swinir-light-x3": Entry(
        WebFile(_SWINIR + "002_lightweightSR_DIV2K_s64w8_SwinIR-S_x3.pth"),
        "53af0cf0b15876752c1c2646a71444f739523b3d562e126d200521a817ab5d2c",
        3, 918_267, *_LIANG,
    ),
    "swinir-light-x4": Entry(
        WebFile(_SWINIR + "002_lightweightSR_DIV2K_s64w8_SwinIR-S_x4.pth"),
        "09fad24e32ae62722e1a055efde9921328f4137981bab0a42a4a3a806306c58e",
        4, 929_628, *_LIANG, published=_sets(32.44, 28.77, 27.69, 26.47, 30.92),
    ),
    "swinir-x2": Entry(
        WebFile(_SWINIR + "001_classicalSR_DF2K_s64w8_SwinIR-M_x2.pth"),
        "2032ebf8f401dd3ce2fae5f3852117cb72101ec6ed8358faa64c2a3fa09ed4ac",
        2, 11_752_487, *_LIANG,
    ),
    "swinir-x3": Entry(
        WebFile(_SWINIR + "001_classicalSR_DF2K_s64w8_SwinIR-M_x3.pth"),
        "6eca3aee41f53322cd2f5a13650e212b80be8f3c0439d6fe19aef13ab1f509c7",
        3, 11_937_127, *_LIANG,
    ),
    "swinir-x4": Entry(
        WebFile(_SWINIR + "001_classicalSR_DF2K_s64w8_SwinIR-M_x4.pth"),
        "4e78e33f22c1aa8a773db0cf4a7381bae97c2362c717f155439ebc690cbd9215",
        4, 11_900_199, *_LIANG,
    ),
    "swinir-x4-real": Entry(
        WebFile(_SWINIR + "003_realSR_BSRGAN_DFO_s64w8_SwinIR-M_x4_GAN.pth"),
        "b9afb61e65e04eb7f8aba5095d070bbe9af28df76acd0c9405aeb33b814bcfc6",
        4, 11_715_559, *_LIANG, degradation="real photos (GAN)",
    ),
    "atd-x4": Entry(
        ManualFile("https://drive.google.com/file/d/1J9kR9OyrOxtJ5Ygbr_W116BLBwnD4VNL/view", "atd-x4.pth"),
        "092bf6aa82f0ecb9f681a7da6a8e65e2c1280ae5b44f1608f60742d88547b833",
        4, 20_260_929, "Leheng Zhang et al.", "Apache-2.0", published=_sets(33.14, 29.25, 28.02, 28.22, 32.65),
    ),
    "atd-x4-real": Entry(
        WebFile("https://github.com/Phhofm/models/releases/download/4xNomosWebPhoto_atd/4xNomosWebPhoto_atd.pth"),
        "f1af8e13824e44dfaefd9954e4dd9a5abe916f40971ed323f63727735aa0983c",
        4, 20_260_929, "Philip Hofmann", "CC BY 4.0", degradation="real photos",
    ),
    "carn-m-x2": Entry(*_CARN_M, 2, 414_787, *_AHN, measured=_sets(37.68, 33.30), published=_sets(37.53)),
    "carn-m-x3": Entry(*_CARN_M, 3, 414_787, *_AHN, measured=_sets(34.06, 30.09), published=_sets(33.99)),
    "carn-m-x4": Entry(
        *_CARN_M, 4, 414_787, *_AHN, measured=_sets(31.88, 28.40), published=_sets(31.92, 28.42, 27.44, 25.62)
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
