"""Training from recipes. It needs the ``train`` extra."""

from importlib.util import find_spec

for _package in ("accelerate", "matplotlib", "msgspec", "tensorboard"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(f"training needs {_package}; in your clone, run: pip install '.[train]'")
