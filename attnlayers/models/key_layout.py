"""How another code base names and shapes a family's weights: its official key layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .registry import Settings, settings_of

State = Mapping[str, Tensor]
Rules = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class KeyLayout:
    """A class's ``official_layout``. Its renaming of our keys serves both reading and writing."""

    marker: str  # a key that this family has
    infer: Callable[[State], Settings]  # the settings, from the shapes
    rules: Callable[[Settings], Rules]  # substitutions, applied in order to each of our keys
    unless: tuple[str, ...] = ()  # keys of other families that have the marker too
    extras: Callable[[Any], dict[str, Tensor]] = lambda model: {}  # the official constants, which we do not store
    extra_keys: str = ""  # a pattern for the keys of those
    matrices: str = ""  # a pattern for our 1x1 convolutions that are linear maps there
    rearrange: Callable[[Any, str, Tensor], Tensor] = lambda model, key, value: value  # must be its own inverse
    from_recorded: Callable[[Mapping[str, Any], Settings], Settings] = lambda recorded, inferred: {}  # from a header
    unreadable: Callable[[Settings], list[str]] = lambda settings: []  # settings that other readers would mistake
    has_other_readers: bool = True  # if False, only we read these files, so they may carry any settings
    hint: str = ""  # added to the message about unknown keys

    def is_extra(self, key: str) -> bool:
        return bool(self.extra_keys and re.search(self.extra_keys, key))

    def lost_settings(self, settings: Settings, state: State) -> list[str]:
        """The settings that a reader would get wrong from these tensors alone."""
        if unreadable := self.unreadable(settings):
            return unreadable
        shown = self.infer(state)
        # The weights show a ratio only as far as it decides a width, and drop path is idle outside training.
        compared = (key for key in shown if not key.endswith(("_ratio", "_factor", "drop_path")))
        return [key for key in compared if settings[key] != shown[key]]

    def names(self, model: Any) -> dict[str, str]:
        """The official name of each of our keys."""
        names, rules = {}, self.rules(settings_of(model) or {})
        for key in model.state_dict():
            names[key] = key
            for pattern, replacement in rules:
                names[key] = re.sub(pattern, replacement, names[key])
        return names

    def weights(self, model: Any) -> dict[str, Tensor]:
        """The model's weights under their official names, in their official shapes."""
        names = self.names(model)
        return {
            names[key]: value.flatten(1)
            if self.matrices and re.search(self.matrices, key)
            else self.rearrange(model, key, value)
            for key, value in model.state_dict().items()
        }


OWN_KEYS = KeyLayout(marker="", infer=lambda state: {}, rules=lambda settings: (), has_other_readers=False)
"""For a model that has no official layout."""


def count(state: State, template: str, start: int = 0, step: int = 1) -> int:
    """How many consecutive indices, put into the template, give a key of the state."""
    found = 0
    while template.format(start + step * found) in state:
        found += 1
    return found


def ratio(numerator: int, denominator: int) -> float:
    return numerator // denominator if numerator % denominator == 0 else numerator / denominator
