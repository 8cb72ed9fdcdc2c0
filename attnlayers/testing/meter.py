"""Watching the operators that a forward pass runs."""

from typing import Any

import torch
from torch import Tensor

from ..torch_private import OperatorMode


class Meter(OperatorMode):
    """Counts operators and the values that they create, and notes the dtypes of those values.

    ``largest_real`` is the size of the largest tensor that is not on the meta device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.values = self.largest_real = 0
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operators += 1
        for each in result if isinstance(result, tuple | list) else [result]:
            if not isinstance(each, Tensor):
                continue
            if not each.is_meta:
                self.largest_real = max(self.largest_real, each.numel())
            is_in_place = any(each is given for given in args)
            if not is_in_place and not getattr(operator, "is_view", False):
                self.values += each.numel()
                self.dtypes.add(each.dtype)
        return result

    __torch_function__ = __torch_dispatch__
