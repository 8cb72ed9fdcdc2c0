"""What several commands share."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from typer import Argument, Option

from ..terminal import console, plain

if TYPE_CHECKING:
    from torch import nn

    from ..models.base import ModelWithSettings
    from ..models.image_model import ImageModel

MODEL_HELP = "A catalogue name, a Hub id, a saved model's folder, or a checkpoint file."
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")]
Backend = Annotated[
    Literal["auto", "native", "sdpa", "triton", "reference"], Option(help="Force this backend of the attention.")
]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="Compile the blocks. Left out, only for a long job on a GPU.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Range = Annotated[float | None, Option("--range", help="The sample value that stands for 1, as 4095 for 12 bits.")]
Ensemble = Annotated[bool, Option("--ensemble", help="Average 8 flips and rotations; 8x slower.")]
Rgb = Annotated[bool, Option("--rgb", help="Score the three colours, as denoising papers do, and not luma.")]
Noise = Annotated[float | None, Option(help="Make the inputs with seeded, unclipped Gaussian noise of this level.")]
Jpeg = Annotated[int | None, Option(help="Make the inputs by JPEG compression at this quality.")]
Models = Annotated[list[str], Argument(metavar="MODEL...", help=f"{MODEL_HELP} Or bicubic. NAME=MODEL labels it.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

AnyModel = TypeVar("AnyModel", bound="ModelWithSettings")


def warn(text: str) -> None:
    console().print(plain(text))


def load_image_model(name: str, device: str, scale: int | None = None) -> "ImageModel":
    from ..models.adapter import as_image_model
    from ..pretrained.loading import from_pretrained

    return on_device(as_image_model(from_pretrained(name, scale=scale), name), device)


def load_labelled(models: list[str], device: str, scale: int | None) -> "list[tuple[str, ImageModel | None]]":
    """Each model with its label, and None for bicubic. A path that exists, such as ``lr=0.1/model``, is not split."""
    loaded = []
    for text in models:
        label, name = text.split("=", 1) if "=" in text and not Path(text).exists() else (text, text)
        if not label or not name:
            raise ValueError(f"expected MODEL or NAME=MODEL, not {text!r}")
        loaded.append((label, None if name == "bicubic" else load_image_model(name, device, scale)))
    return loaded


def load_model(name: str, scale: int | None = None) -> "nn.Module":
    """An image-to-image model as its own class, and on the CPU."""
    from ..models.adapter import as_image_model
    from ..pretrained.loading import from_pretrained

    as_image_model(model := from_pretrained(name, scale=scale), name)
    return model


def on_device(model: AnyModel, device: str) -> AnyModel:
    from ..devices import resolve_device

    return model.to(resolve_device(device))


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    """Turn PyTorch's out-of-memory errors into a MemoryError of one line."""
    try:
        yield
    except RuntimeError as error:
        import torch

        from ..devices import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        which = "the GPU" if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error) else "this machine"
        raise MemoryError(f"{which} is out of memory; {advice}") from None


def refuse_existing(outputs: Iterable[Path], overwrite: bool, inputs: Collection[Path] = ()) -> None:
    for path in outputs:
        if path.is_dir():
            raise IsADirectoryError(f"{path}: is a folder; name the output file")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path}: is an input, and is never overwritten")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path}: exists; pass --overwrite to replace it")
