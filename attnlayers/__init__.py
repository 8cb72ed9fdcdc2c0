"""The attention layers of image restoration, as drop-in PyTorch modules.

``__init__.pyi`` lists the public names. Each is imported on first use, so that a layer never loads the image or
training libraries.
"""

import lazy_loader

__version__ = "0.5.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
