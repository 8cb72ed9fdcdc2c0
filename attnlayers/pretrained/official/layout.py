"""What the three official layouts have in common."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...models.network import Network

State = Mapping[str, Tensor]
Settings = dict[str, Any]
Rules = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Layout:
    """One family's official layout. Its renaming of our keys serves both reading and writing."""

    architecture: str
    marker: str  # a key that only this family has
    infer: Callable[[State], Settings]  # the settings, from the shapes
    rules: Callable[[Settings], Rules]  # substitutions, applied in order to each of our keys
    hidden: tuple[str, ...]  # settings that leave no trace in the shapes
    extras: Callable[[Network], dict[str, Tensor]]  # the official constants, which we do not store
    rearrange: Callable[[Network, str, Tensor], Tensor] = lambda model, key, value: value  # its own inverse
    hint: str = ""  # for unknown keys

    def names(self, model: Network) -> dict[str, str]:
        """The official name of each of our keys."""
        names, rules = {}, self.rules(model.settings)
        for key in model.state_dict():
            names[key] = key
            for pattern, replacement in rules:
                names[key] = re.sub(pattern, replacement, names[key])
        return names

    def weights(self, model: Network) -> dict[str, Tensor]:
        """The model's weights under their official names, in their official shapes."""
        names = self.names(model)
        return {
            names[key]: value.flatten(1) if re.search(r"mlp\.fc\d\.weight", key) else self.rearrange(model, key, value)
            for key, value in model.state_dict().items()
        }


def count(state: State, template: str, start: int = 0, step: int = 1) -> int:
    """How many consecutive indices, put into the template, give a key of the state."""
    found = 0
    while template.format(start + step * found) in state:
        found += 1
    return found


def ratio(numerator: int, denominator: int) -> float:
    return numerator // denominator if numerator % denominator == 0 else numerator / denominator
