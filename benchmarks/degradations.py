"""PSNR on six kinds of input: ``python -m benchmarks.degradations SET [--model FILE]...``."""

import argparse
import io
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

import attnlayers as al
from attnlayers.imaging.bicubic import enlarge
from attnlayers.imaging.datasets import find_set
from attnlayers.imaging.pixels import to_float

from .report import write_table

SIDE = 256
BICUBIC, BOX, BILINEAR, LANCZOS = (Image.Resampling[name] for name in ("BICUBIC", "BOX", "BILINEAR", "LANCZOS"))
# Each kind of input: its reduction, and its JPEG quality if it has one.
KINDS = {
    "Bicubic": (BICUBIC, None),
    "Box": (BOX, None),
    "Bilinear": (BILINEAR, None),
    "Lanczos": (LANCZOS, None),
    "JPEG 95": (BICUBIC, 95),
    "JPEG 70": (BICUBIC, 70),
}
ROWS = {4: ["bicubic", "mlaan-x4", "mlaan-x4-real"], 2: ["bicubic", "mlaan-x2", "mlaan-x4-real", "mlaan-x2-real"]}


def centre_crops(folder: Path) -> list[Image.Image]:
    crops = []
    for original, _ in find_set(folder, 4).supplied.items():
        image = Image.open(original).convert("RGB")
        width, height = (min(SIDE, length // 4 * 4) for length in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        crops.append(image.crop((left, top, left + width, top + height)))
    return crops


def degraded(truth: Image.Image, scale: int, resampling: Image.Resampling, quality: int | None) -> Image.Image:
    image = truth.resize((truth.width // scale, truth.height // scale), resampling)
    if quality is None:
        return image
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def row(name: str, scale: int, crops: list[Image.Image]) -> list[str]:
    """A model of a larger scale has its result shrunk, as ``--scale`` does."""
    model = None if name == "bicubic" else al.from_pretrained(name)

    def score(truth: Image.Image, image: Image.Image) -> float:
        if model is None:
            output = enlarge(to_float(np.asarray(image)), scale).clamp(0, 1)
        else:
            output = to_float(np.asarray(al.upscale(model, image, precision="float32").resize(truth.size, LANCZOS)))
        return al.psnr(output, to_float(np.asarray(truth)), scale)

    scores = [fmean(score(truth, degraded(truth, scale, *kind)) for truth in crops) for kind in KINDS.values()]
    label = Path(name).name.removesuffix(".safetensors") + (", shrunk" if model and model.scale > scale else "")
    return [f"x{scale}", label, *(f"{each:.2f}" for each in (*scores, fmean(scores)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("--model", action="append", default=[], help="a further model at x4")
    options = parser.parse_args()
    crops, names = centre_crops(options.set), ROWS | {4: ROWS[4] + options.model}
    rows = [row(name, scale, crops) for scale in names for name in names[scale]]
    command = " ".join(
        ["python -m benchmarks.degradations", options.set.name, *(f"--model {Path(x).name}" for x in options.model)]
    )
    note = (
        f"PSNR in dB on the central {SIDE} pixels of each image. Pillow reduced them, and saved JPEG with 4:2:0 chroma."
    )
    write_table("cpu-degradations", command, "cpu", ["Scale", "Model", *KINDS, "Mean"], rows, note)


if __name__ == "__main__":
    main()
