"""``attnlayers compare``."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from ..extras import require
from ..terminal import console, plain, print_table
from .options import Device, Ensemble, Jpeg, Models, Noise, Overwrite, Range, Rgb, load_labelled, refuse_existing

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def compare(
    models: Models,
    image: Annotated[Path, Option(help="The original, from which the input is made as in eval.")],
    box: Annotated[str, Option(metavar="X,Y,W,H", help="The part to show, in the original's pixels.")],
    output: Annotated[Path, Option("--output", "-o", "--out", help="A PNG, PDF or SVG file.")] = Path("compare.png"),
    supplied: Annotated[Path | None, Option("--input", help="The original's own input, if it has one.")] = None,
    scale: Annotated[int | None, Option(help="Left out, the first model's.")] = None,
    rgb: Rgb = False,
    noise: Noise = None,
    jpeg: Jpeg = None,
    ensemble: Ensemble = False,
    value_range: Range = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Draw the papers' figure: a picture with a box, and each model's crop with its PSNR."""
    require("plot", "compare")
    left, top, width, height = parse_box(box)
    if output.suffix.lower() not in FIGURE_SUFFIXES:
        raise ValueError(f"{output}: the figure's name must end in one of {', '.join(FIGURE_SUFFIXES)}")
    refuse_existing([output], overwrite, [path for path in (image, supplied) if path and path.exists()])

    from ..analysis import figures
    from ..analysis.protocol import Protocol

    protocol = Protocol(rgb, noise, jpeg, ensemble, value_range)
    if supplied and protocol.degrades:
        raise ValueError("--noise and --jpeg make the input themselves; leave out either them or --input")
    networks = load_labelled(models, device, scale)
    first = next((network for _, network in networks if network is not None), None)
    scale = protocol.scale_of(first, scale)
    if scale == 1 and not supplied and not protocol.degrades:
        raise ValueError("at scale 1 the image would be its own input; add --noise, --jpeg or --input")
    for label, network in networks:
        if network is not None and network.scale != scale:
            raise ValueError(f"{label}: enlarges by {network.scale}, and the first model by {scale}")

    crops, rows, inside = [], [], (slice(None), slice(top, top + height), slice(left, left + width))
    for label, network in networks:
        model = first if network is None else network  # bicubic gets the first model's input
        degraded, reference = protocol.pair(image, supplied, scale, None if model is None else model.in_chans, 1)
        if reference.image[inside].shape[1:] != (height, width):
            size = f"{reference.image.shape[2]}x{reference.image.shape[1]}"
            raise ValueError(f"--box {box} reaches beyond {image}, of which {size} pixels are scored")
        result = protocol.restore(network, degraded, scale)
        whole = reference.psnr(result)
        part = reference._replace(image=reference.image[inside], border=0).psnr(result[inside])
        crops.append((f"{plain(label)}\n{whole:.2f} dB (crop {part:.2f})", result[inside]))
        rows.append([label, f"{whole:.3f}", f"{part:.3f}"])
    crops.insert(0, ("Original\nPSNR", reference.image[inside]))
    figure = figures.draw_crops(reference.image, plain(image.name), (left, top, width, height), crops)
    figures.save(figure, output, overwrite)
    print_table(["model", "PSNR", "PSNR of the crop"], rows)
    console().print(plain(f"Wrote {output}"))


def parse_box(text: str) -> tuple[int, int, int, int]:
    match = re.fullmatch(",".join([r"\s*(\d{1,9})\s*"] * 4), text)
    left, top, width, height = map(int, match.groups()) if match else (0, 0, 0, 0)
    if not width or not height:
        raise ValueError(f"--box takes the left, top, width and height in pixels, as in 40,60,64,48, not {text!r}")
    return left, top, width, height
