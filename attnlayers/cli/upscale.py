"""``attnlayers upscale``."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from .options import MODEL_HELP, Device, Overwrite, load_network

DEFAULT, DEFAULT_FOR_JPEG = "mlaan-x4", "mlaan-x4-real"
_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_LIBRARY_GROWTH = 150 * 10**6  # what torch and libvips take once they start working


def upscale(
    source: Annotated[Path, Argument(metavar="INPUT", help="An image, or a folder of them.")],
    output: Annotated[Path, Option("--output", "-o", help="A file for an image, a folder for a folder.")],
    model: Annotated[
        str | None, Option(help=f"{MODEL_HELP} Left out, {DEFAULT}, or {DEFAULT_FOR_JPEG} for JPEG.")
    ] = None,
    scale: Annotated[float | None, Option(help="Enlarge by this factor, not the model's own.")] = None,
    width: Annotated[int | None, Option(help="Enlarge to this width in pixels.")] = None,
    file_format: Annotated[
        Literal["png", "jpg", "jpeg", "webp", "tif", "tiff"] | None,
        Option("--format", help="The format of a folder's results. PNG if left out."),
    ] = None,
    overwrite: Overwrite = False,
    compare: Annotated[bool, Option("--compare", help="Also write a crop beside bicubic.")] = False,
    ensemble: Annotated[bool, Option("--ensemble", help="Average 8 flips and rotations; 8x slower.")] = False,
    tile: Annotated[int | None, Option(help="A tile's side in input pixels.")] = None,
    memory: Annotated[str | None, Option(help="The most that the whole process may take, as in 3GB.")] = None,
    device: Device = "auto",
    precision: Annotated[
        Literal["auto", "float32", "bf16"], Option(help="auto is bf16 for 8-bit images where that is faster.")
    ] = "auto",
) -> None:
    """Enlarge an image, or every image under a folder."""
    limit = None if memory is None else parse_bytes(memory)
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such file or folder")

    import psutil
    import pyvips

    from ..imaging.batch import Batch, Choice
    from ..imaging.photo import Size
    from ..imaging.upscaler import Upscaler

    pyvips.cache_set_max(0)  # each image is seen once
    batch = Batch(source, output, file_format, Size(scale, width), overwrite=overwrite, compare=compare)
    names = (DEFAULT, DEFAULT_FOR_JPEG) if model is None else (model, model)
    networks = {name: load_network(name, device) for name in dict.fromkeys(names)}
    if limit is not None:
        limit -= psutil.Process().memory_info().rss + _LIBRARY_GROWTH
    choices = (Choice(name, Upscaler(networks[name], tile, limit, ensemble, precision, batch.say)) for name in names)
    if not batch.run(*choices):
        raise Exit(1)


def parse_bytes(text: str) -> int:
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([mgt]i?)b?\s*", text.lower()):
        return int(float(match[1]) * _UNITS[match[2]])
    raise ValueError(f"--memory takes a size such as 3GB, 2.5GiB or 800MB, not {text!r}")
