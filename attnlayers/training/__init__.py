"""Training from recipes. It needs the ``train`` extra."""
