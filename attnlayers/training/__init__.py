"""Training from recipes. It needs the ``train`` extra."""

from ..extras import require

require("train", "training")
