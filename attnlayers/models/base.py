"""The base class of our own models, and what identifies a model: its class's name and a hash."""

import hashlib
from typing import Any, ClassVar

from torch import nn

from ..checks import check_int


class ModelWithSettings(nn.Module):
    """A model that knows its ``settings``. `register_model` fills them in before the constructor runs.

    A constructor replaces each setting that it derives, such as a head count of None, by the value that it chose.
    """

    settings: dict[str, Any]
    added_settings: ClassVar[dict[str, Any]] = {}
    """The settings that older saved models lack, each with the value that keeps their results. A class that has
    this attribute takes no other missing setting from its constructor's defaults."""

    def __init__(self, in_chans: int) -> None:
        super().__init__()
        check_int("in_chans", in_chans)
        self.in_chans = in_chans


def class_name(kind: type) -> str:
    """Classes are compared by this name, since a notebook's cell defines its class again each time that it runs."""
    return f"{kind.__module__}.{kind.__qualname__}"


def fingerprint(model: ModelWithSettings, *context: object) -> str:
    """A hash of a model's settings and weights, and of whatever else decides a result."""
    settings = sorted((name, value) for name, value in model.settings.items() if value is not None)
    digest = hashlib.sha256(repr((settings, *context)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()
