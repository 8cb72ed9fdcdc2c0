"""The table of architectures and their named variants."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..checks import check_choice

if TYPE_CHECKING:
    from .base import Model

ARCHITECTURES = ["MLAAN", "HAT", "ATD", "CARN", "LAGAN"]

_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "mlaan": ("MLAAN", {}),
    "mlaan-softmax": ("MLAAN", {"kernel": "softmax"}),
    "hat-s": ("HAT", {"dim": 144, "compress_ratio": 24, "squeeze_factor": 24}),
    "hat": ("HAT", {}),
    "hat-l": ("HAT", {"depths": [6] * 12}),
    "atd-light": (
        "ATD",
        {
            "dim": 48,
            "depths": [6] * 4,
            "num_tokens": 64,
            "reduced_dim": 8,
            "category_size": 128,
            "kernel_size": 7,
            "mlp_ratio": 1.0,
            "upsampler": "direct",
        },
    ),
    "atd": ("ATD", {}),
    "carn": ("CARN", {}),
    "carn-m": ("CARN", {"efficient": True, "groups": 4, "shared": True}),
}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    f"{family}-x{scale}": (architecture, {**settings, "scale": scale})
    for family, (architecture, settings) in _FAMILIES.items()
    for scale in (2, 3, 4)
}
VARIANTS["lagan"] = ("LAGAN", {})


def model_class(architecture: str) -> "type[Model]":
    """The class of that name. It is imported only now, since some families bring timm along."""
    check_choice("architecture", architecture, ARCHITECTURES)
    return getattr(import_module(f".{architecture.lower()}", __package__), architecture)


def create_model(name: str, /, **overrides: Any) -> Any:
    """A named variant with random weights. Keywords override its settings.

    Examples:
        >>> create_model("mlaan-x2", depth=12).scale
        2
    """
    check_choice("model", name, VARIANTS)
    architecture, settings = VARIANTS[name]
    kind = model_class(architecture)
    for key in overrides:
        check_choice(f"{architecture} setting", key, [*kind.setting_names(), "device", "dtype"])
    return kind(**{**settings, **overrides})
