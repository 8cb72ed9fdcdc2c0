"""Recording the calls that would be slow or wrong on a GPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "masked_select", "__bool__", "__float__", "__int__"}


class Calls(TorchDispatchMode):
    """Each operator's name and arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.overloadpacket.__name__, args))
        return operator(*args, **(kwargs or {}))

    def of(self, *names):
        return [args for name, args in self.calls if name in names]


class Waits(TorchFunctionMode):
    """The calls for which a host must wait for its GPU: reads of a value, and blocking copies of Python's values."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in READS or name == "new_tensor" or (function is torch.tensor and "device" in kwargs):
            self.names.append(name)
        return function(*args, **kwargs)
