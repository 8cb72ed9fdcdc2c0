"""``attnlayers upscale``."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from .options import MODEL_HELP, AsJson, Backend, Compile, Device, Ensemble, Overwrite, Range, load_image_model, warn

DEFAULTS = {2: "mlaan-x2-real", 4: "mlaan-x4-real"}  # by scale
_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_LIBRARY_GROWTH = 150 * 10**6  # what torch and libvips take once they start working


def upscale(
    sources: Annotated[list[Path], Argument(metavar="INPUT...", help="Images, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="A file for one image, and otherwise a folder.")],
    model: Annotated[
        str | None, Option(help=f"{MODEL_HELP} Left out, {DEFAULTS[4]}, or {DEFAULTS[2]} where x2 is enough.")
    ] = None,
    scale: Annotated[float | None, Option(help="Enlarge by this factor, not the model's own.")] = None,
    width: Annotated[int | None, Option(help="Enlarge to this width in pixels.")] = None,
    file_format: Annotated[
        Literal["png", "jpg", "jpeg", "webp", "tif", "tiff", "npy"] | None,
        Option("--format", help="The format of the results in a folder. Left out, PNG, or an array's own."),
    ] = None,
    overwrite: Overwrite = False,
    compare: Annotated[bool, Option("--compare", help="Also write a crop beside bicubic.")] = False,
    keep_location: Annotated[bool, Option("--keep-location", help="Keep where a photo was taken.")] = False,
    keep_hidden_colour: Annotated[
        bool, Option("--keep-hidden-colour", help="Keep the colour under an alpha of 0, as game textures need.")
    ] = False,
    ensemble: Ensemble = False,
    value_range: Range = None,
    tile: Annotated[int | None, Option(help="A tile's side in input pixels.")] = None,
    memory: Annotated[str | None, Option(help="The most that the whole process may take, as in 3GB.")] = None,
    device: Device = "auto",
    precision: Annotated[
        Literal["auto", "float32", "bf16", "fp16"], Option(help="auto is bf16 for 8-bit images where that is faster.")
    ] = "auto",
    backend: Backend = "auto",
    compile: Compile = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only errors, and what a result lacks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Enlarge images, or every image under a folder."""
    limit = None if memory is None else parse_bytes(memory)
    for source in sources:
        if not source.exists():
            raise FileNotFoundError(f"{source}: no such file or folder")

    import psutil
    import pyvips

    from ..acceleration import chosen_backend
    from ..imaging.pixels import check_range
    from ..imaging.reading import Header
    from ..imaging.upscaling.file_to_file import Size
    from ..imaging.upscaling.runner import Upscaler
    from .batch import Choice, Options, UpscaleRun
    from .destinations import plan_outputs

    pyvips.cache_set_max(0)  # each image is seen once
    size = Size(scale, width)
    check_range(value_range)

    @cache
    def load(name: str) -> Choice:
        network = load_image_model(name, device)
        budget = None if limit is None else limit - psutil.Process().memory_info().rss - _LIBRARY_GROWTH
        return Choice(name, Upscaler(network, tile, budget, ensemble, precision, keep_hidden_colour, warn))

    def default_name(factor: float) -> str:
        """The smaller default model that is enough."""
        return next((name for native, name in DEFAULTS.items() if factor <= native), DEFAULTS[4])

    def choose(header: Header) -> Choice:
        return load(model or default_name(size.factor(header, max(DEFAULTS))))

    channels = load(model or default_name(scale or max(DEFAULTS))).upscaler.model.in_chans
    options = Options(size, overwrite, compare, keep_location, value_range, channels, compile)
    run = UpscaleRun(plan_outputs(sources, output, file_format, channels), options, quiet)
    with chosen_backend(backend):
        succeeded = run.run(choose)
    if as_json:
        print(run.as_json())
    if not succeeded:
        raise Exit(1)


def parse_bytes(text: str) -> int:
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([mgt]i?)b?\s*", text.lower()):
        return int(float(match[1]) * _UNITS[match[2]])
    raise ValueError(f"--memory takes a size such as 3GB, 2.5GiB or 800MB, not {text!r}")
