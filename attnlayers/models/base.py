"""What every model that can be saved has in common."""

import hashlib
import inspect
from typing import Any, ClassVar

from torch import nn

from ..checks import check_int


class Model(nn.Module):
    """``settings`` holds every constructor argument but the device and the dtype, and is what gets saved."""

    added_settings: ClassVar[dict[str, Any]] = {}
    """The settings that older saved models lack, each with the value that keeps their results."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        check_int("in_chans", settings["in_chans"])
        self.settings = settings

    @property
    def in_chans(self) -> int:
        return self.settings["in_chans"]

    @classmethod
    def setting_names(cls) -> list[str]:
        return [name for name in inspect.signature(cls).parameters if name not in ("device", "dtype")]


def fingerprint(model: Model, *context: object) -> str:
    """A hash of a model's settings and weights, and of whatever else decides a result."""
    settings = sorted((name, value) for name, value in model.settings.items() if value is not None)
    digest = hashlib.sha256(repr((settings, *context)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()
