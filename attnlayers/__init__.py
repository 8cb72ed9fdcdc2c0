"""The attention layers of image restoration, as drop-in PyTorch modules.

Each name is imported on first use, so that a layer never loads the image or training libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.attribution import attribute as attribute
    from .analysis.categories import category_map as category_map
    from .analysis.cost import count_cost as count_cost
    from .analysis.metrics import psnr as psnr
    from .analysis.metrics import ssim as ssim
    from .analysis.sifid import diversity as diversity
    from .analysis.sifid import sifid as sifid
    from .analysis.similarity import block_cka as block_cka
    from .analysis.similarity import cka as cka
    from .fused.twin import fuse as fuse
    from .imaging.upscale import upscale as upscale
    from .layers.additive import EAA as EAA
    from .layers.atd import ATDBlock as ATDBlock
    from .layers.atd import ATDLayer as ATDLayer
    from .layers.cascade import CascadingBlock as CascadingBlock
    from .layers.cascade import EfficientResidualBlock as EfficientResidualBlock
    from .layers.cascade import ResidualBlock as ResidualBlock
    from .layers.dictionary import ACMSA as ACMSA
    from .layers.dictionary import ADR as ADR
    from .layers.dictionary import TDCA as TDCA
    from .layers.hat import CAB as CAB
    from .layers.hat import HAB as HAB
    from .layers.hat import OCAB as OCAB
    from .layers.hat import RHAG as RHAG
    from .layers.linear import LinearAttention as LinearAttention
    from .layers.linear import SelfAttention as SelfAttention
    from .layers.mlaw import MLAAB as MLAAB
    from .layers.mlaw import MLAW as MLAW
    from .layers.shift import FEM as FEM
    from .layers.shift import ShiftConv as ShiftConv
    from .layers.window import OCA as OCA
    from .layers.window import WindowAttention as WindowAttention
    from .models.atd import ATD as ATD
    from .models.carn import CARN as CARN
    from .models.hat import HAT as HAT
    from .models.lagan import LAGAN as LAGAN
    from .models.mlaan import MLAAN as MLAAN
    from .models.variants import create_model as create_model
    from .ops import attention_backend as attention_backend
    from .pretrained.catalogue import list_models as list_models
    from .pretrained.hub import push_to_hub as push_to_hub
    from .pretrained.loading import from_pretrained as from_pretrained
    from .pretrained.onnx.export import export_onnx as export_onnx
    from .pretrained.saved import save_pretrained as save_pretrained

__version__ = "0.4.0"

_EXPORTS = {
    "analysis.attribution": ["attribute"],
    "analysis.categories": ["category_map"],
    "analysis.cost": ["count_cost"],
    "analysis.metrics": ["psnr", "ssim"],
    "analysis.sifid": ["diversity", "sifid"],
    "analysis.similarity": ["block_cka", "cka"],
    "fused.twin": ["fuse"],
    "imaging.upscale": ["upscale"],
    "layers.additive": ["EAA"],
    "layers.atd": ["ATDBlock", "ATDLayer"],
    "layers.cascade": ["CascadingBlock", "EfficientResidualBlock", "ResidualBlock"],
    "layers.dictionary": ["ACMSA", "ADR", "TDCA"],
    "layers.hat": ["CAB", "HAB", "OCAB", "RHAG"],
    "layers.linear": ["LinearAttention", "SelfAttention"],
    "layers.mlaw": ["MLAAB", "MLAW"],
    "layers.shift": ["FEM", "ShiftConv"],
    "layers.window": ["OCA", "WindowAttention"],
    "models.atd": ["ATD"],
    "models.carn": ["CARN"],
    "models.hat": ["HAT"],
    "models.lagan": ["LAGAN"],
    "models.mlaan": ["MLAAN"],
    "models.variants": ["create_model"],
    "ops": ["attention_backend"],
    "pretrained.catalogue": ["list_models"],
    "pretrained.hub": ["push_to_hub"],
    "pretrained.loading": ["from_pretrained"],
    "pretrained.onnx.export": ["export_onnx"],
    "pretrained.saved": ["save_pretrained"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
