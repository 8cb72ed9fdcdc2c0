"""``attnlayers explain``."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..checks import check_int
from ..extras import require
from ..terminal import console, plain, progress_bar
from .options import MODEL_HELP, Device, Overwrite, load_image_model, refuse_existing

MAX_CROP = 256


def explain(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    image: Annotated[Path, Argument(help="An input for the model.")],
    output: Annotated[Path, Option("--output", "-o", "--out", help="The folder to write to.")] = Path("explanation"),
    at: Annotated[str | None, Option(metavar="X,Y", help="The input pixel to explain. By default the middle.")] = None,
    crop: Annotated[int, Option(help="The side of the square around it that the model is shown.")] = 64,
    patch: Annotated[int, Option(help="The side of the patch to explain, in input pixels.")] = 4,
    steps: Annotated[int, Option(help="Points on the attribution's path.")] = 20,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Draw a model's local attribution map, the CKA between its blocks, and ATD's categories."""
    require("plot", "explain")
    check_int("--crop", crop, 2, MAX_CROP)
    check_int("--patch", patch, 2, crop)
    check_int("--steps", steps, 1, 1000)

    from ..analysis import figures
    from ..analysis.attribution import attribute
    from ..analysis.categories import category_map, has_categories
    from ..analysis.similarity import block_cka
    from ..imaging.pixels import to_float, with_channels
    from ..imaging.reading import read_colours
    from ..imaging.upscaling.in_memory import upscale

    pixels, network = read_colours(image), load_image_model(model, device)
    paths = [output / f"{name}.png" for name in ("attribution", "cka", "categories")[: 2 + has_categories(network)]]
    refuse_existing(paths, overwrite, [image])
    height, width = pixels.shape[:2]
    x, y = (width // 2, height // 2) if at is None else parse_point(at, width, height)
    top, left = (max(min(middle - crop // 2, length - crop), 0) for middle, length in ((y, height), (x, width)))
    shown = with_channels(to_float(pixels[top : top + crop, left : left + crop]), network.in_chans)
    with progress_bar(console()) as bar:
        task, centre = bar.add_task("attribution", total=steps), (y - top, x - left)
        result = attribute(network, shown, centre=centre, patch=patch, steps=steps, advance=lambda: bar.advance(task))
    drawn = [
        figures.draw_attribution(shown, upscale(network, shown), result),
        figures.draw_cka(block_cka(network, shown)),
    ]
    if has_categories(network):
        drawn.append(figures.draw_categories(shown, category_map(network, shown)))
    for figure, path in zip(drawn, paths, strict=True):
        figures.save(figure, path, overwrite)
    print(f"Diffusion index: {result.diffusion_index:.2f} (at {x},{y}, within {shown.shape[2]}x{shown.shape[1]})")
    console().print(plain(f"Wrote {', '.join(map(str, paths))}"))


def parse_point(text: str, width: int, height: int) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*,\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= width or int(match[2]) >= height:
        raise ValueError(f"--at takes a pixel from 0,0 to {width - 1},{height - 1}, not {text!r}")
    return int(match[1]), int(match[2])
