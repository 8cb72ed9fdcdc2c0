"""``attnlayers export``."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..terminal import console, plain
from .options import MODEL_HELP


def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    file_format: Annotated[
        Literal["official"],
        Option("--format", help="official: the key layout of the HAT and ATD repositories."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="A .pth or .safetensors file.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Write a model in a form that other programs open."""
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output}: exists; pass --overwrite to replace it")

    from ..pretrained.loading import from_pretrained
    from ..pretrained.official.checkpoints import export_official

    export_official(from_pretrained(model), output)
    console().print(plain(f"Wrote {output}"))
