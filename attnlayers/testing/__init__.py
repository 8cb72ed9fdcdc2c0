"""The layer contract as a function, for our layers and anyone's. It needs the ``testing`` extra."""

from ..extras import require

require("testing", "attnlayers.testing")

from .contract import POINTS, check_layer  # noqa: E402

__all__ = ["POINTS", "check_layer"]
