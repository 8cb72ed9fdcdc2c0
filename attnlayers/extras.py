"""The optional dependencies, as ``pyproject.toml`` groups them."""

from importlib.util import find_spec

EXTRAS = {
    "export": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "plot": ("matplotlib",),
    "spandrel": ("spandrel",),
    "testing": ("hypothesis",),
    "train": ("accelerate", "filelock", "matplotlib", "msgspec", "tensorboard"),
}


def require(extra: str, purpose: str) -> None:
    if missing := [package for package in EXTRAS[extra] if find_spec(package) is None]:
        raise ModuleNotFoundError(f'{purpose} needs {", ".join(missing)}; run: pip install "attnlayers[{extra}]"')
