"""``attnlayers info``, and the options that come before any command."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from .. import __version__
from ..terminal import print_table


def info() -> None:
    """Show the version, the backend and instruction set in use, and why the others are not."""
    import torch

    from ..devices import resolve_device
    from ..ops.backends import triton
    from ..ops.backends.native import library

    print(_summary())
    print(f"torch {torch.__version__}, CPU threads: {torch.get_num_threads()}, CUDA GPUs: {torch.cuda.device_count()}")
    print(f"The commands use the device {resolve_device()}.")
    if torch.accelerator.current_accelerator() is None:
        print("This build of torch has no GPU support. To use a GPU, see https://pytorch.org/get-started/locally/")
    print()
    no_native, no_gpu = library.unavailable(), None if torch.cuda.is_available() else "it needs a CUDA GPU"
    no_triton = no_gpu or triton.unavailable() or "it runs only when forced, as by --backend triton"
    backends = [
        ["native", f"not used: {no_native}" if no_native else "in use on the CPU, for float32 and bfloat16"],
        ["sdpa", "in use for softmax attention wherever native is not"],
        ["triton", f"not used: {no_triton}"],
        ["eager", "in use for additive attention and the shift wherever native is not"],
        ["reference", "in use under tracers and torch.func"],
    ]
    print_table(["backend", "status"], backends)
    print()
    print_table(
        ["instruction set", "status"], [[each.title, _status(name)] for name, each in library.INSTRUCTION_SETS.items()]
    )


def _status(instruction_set: str) -> str:
    from ..ops.backends.native import library

    if library.active is not None and library.active.name == instruction_set:
        return "in use"
    try:
        library.Library(instruction_set)
    except OSError as error:
        return f"not used: {error}"
    return "not used: a faster one is"


def _summary() -> str:
    from ..ops.backends.native import library

    if library.active is None:
        return f"attnlayers {__version__} (CPU backend: sdpa, without native kernels; {library.unavailable()})"
    return f"attnlayers {__version__} (CPU backend: native, {library.active.instruction_set.title})"


def _show_version(asked: bool) -> None:
    if asked:
        print(_summary())
        raise Exit


def global_options(
    version: Annotated[
        bool, Option("--version", help="Show the version and the CPU backend.", callback=_show_version, is_eager=True)
    ] = False,
    plugins: Annotated[
        list[Path] | None,
        Option("--plugin", metavar="FILE", help="Run a Python file that registers your models or layers."),
    ] = None,
) -> None:
    """The options that come before a command."""
    for path in plugins or []:
        _import_plugin(path)


def _import_plugin(path: Path) -> None:
    """As a module of its own name, which can import the files beside it."""
    if not path.is_file() or path.suffix != ".py":
        raise FileNotFoundError(f"{path}: no such Python file")
    sys.path.append(str(path.resolve().parent))
    spec: Any = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
