"""``attnlayers sample``."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..checks import check_int
from ..terminal import console, plain, progress_bar
from .options import Device, Overwrite, advising_on_memory, refuse_existing

MAX_COUNT = 100_000
MAX_PIXELS = 4096 * 4096
_FLOATS_PER_FEATURE = 8  # at the peak of drawing one image, for each pixel and channel of the last stage


def sample(
    model: Annotated[str, Argument(help="A GAN run's model or stage-N folder, or a Hub id.")],
    count: Annotated[int, Option("--count", "-n", help="How many images.")] = 16,
    size: Annotated[str | None, Option(metavar="WxH", help="Left out, the size that the model learned.")] = None,
    seed: Annotated[int, Option(help="The same seed draws the same images.")] = 0,
    output: Annotated[Path, Option("--output", "-o", "--out", help="The folder to write to.")] = Path("samples"),
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Draw new images from a single-image GAN, with a contact sheet."""
    check_int("--count", count, 1, MAX_COUNT)
    check_int("--seed", seed, 0, 2**32 - 1)
    shape = None if size is None else parse_size(size)

    import torch

    from ..devices import free_memory, resolve_device
    from ..imaging.sheets import MAX_ON_SHEET, SHEET, contact_sheet, thumbnail
    from ..imaging.writing import write_tensor
    from ..models.lagan import LAGAN
    from ..pretrained.loading import from_pretrained

    paths, sheet = [output / f"seed{seed}-{n:03}.png" for n in range(count)], output / f"{SHEET}-seed{seed}.png"
    refuse_existing([*paths, sheet], overwrite)
    generator = from_pretrained(model)
    if not isinstance(generator, LAGAN):
        raise ValueError(f"{model} enlarges images and does not draw them; train a GAN with the recipe lagan/cpu")
    height, width = shape or generator.size
    needed = 4 * _FLOATS_PER_FEATURE * generator.settings["dim"] * height * width
    if needed > free_memory(chosen := resolve_device(device)):
        raise MemoryError(f"{width}x{height} needs about {needed / 1e9:.1f} GB, more than is free on {chosen}")
    generator, stream = generator.to(chosen), torch.Generator().manual_seed(seed)
    shown: list[torch.Tensor] = []
    with progress_bar(console()) as bar, advising_on_memory("choose a smaller --size"):
        for path in bar.track(paths, description="sampling"):
            image = generator.draw(shape, stream)[0].cpu()
            write_tensor(image, path, overwrite)
            if len(shown) < MAX_ON_SHEET:
                shown.append(thumbnail(image))
    write_tensor(contact_sheet(shown), sheet, overwrite)
    console().print(plain(f"Wrote {count} of {width}x{height} to {output}, and {sheet}"))


def parse_size(text: str) -> tuple[int, int]:
    """From ``WxH`` to (height, width)."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) * int(match[2]) <= MAX_PIXELS:
        raise ValueError(
            f"--size takes a width and a height such as 300x200, of 1 to {MAX_PIXELS:,} pixels, not {text!r}"
        )
    return int(match[2]), int(match[1])
