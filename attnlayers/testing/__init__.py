"""The layer contract as a function, for our layers and anyone's. It needs the ``testing`` extra."""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ModuleNotFoundError('attnlayers.testing needs hypothesis; run: pip install "attnlayers[testing]"')

from .contract import POINTS, check_layer

__all__ = ["POINTS", "check_layer"]
