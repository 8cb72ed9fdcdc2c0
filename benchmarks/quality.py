"""What tiles and bfloat16 cost in PSNR: ``python -m benchmarks.quality SET... [--model NAME]...``."""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np

import attnlayers as al
from attnlayers.analysis.metrics import psnr
from attnlayers.imaging.bicubic import crop_to_multiple
from attnlayers.imaging.datasets import find_set
from attnlayers.imaging.pixels import to_float, with_channels
from attnlayers.imaging.reading import read_colours

from .report import write_table

WHOLE, SMALL_TILE = 4096, 96


def compare(model: al.MLAAN, folder: Path) -> list[str]:
    scores, levels = [], 0
    for original, supplied in find_set(folder, model.scale).supplied.items():
        truth = with_channels(crop_to_multiple(to_float(read_colours(original)), model.scale), 3)
        image = read_colours(supplied)
        outputs = [al.upscale(model, image, tile=tile, precision="float32") for tile in (WHOLE, SMALL_TILE)]
        with al.attention_backend("sdpa"):  # on some processors the fused blocks would stay in float32
            outputs.append(al.upscale(model, image, tile=WHOLE, precision="bf16"))
        scores.append([psnr(with_channels(to_float(output), 3), truth, model.scale) for output in outputs])
        levels = max(levels, np.abs(outputs[0].astype(int) - outputs[1]).max())
    whole, tiled, rough = map(fmean, zip(*scores, strict=True))
    return [f"{whole - tiled:.4f}", str(levels), f"{whole - rough:.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="sets that supply their inputs")
    parser.add_argument("--model", action="append", required=True)
    options = parser.parse_args()
    rows = [
        [Path(name).name, folder.name, *compare(al.from_pretrained(name), folder)]
        for name in options.model
        for folder in options.sets
    ]
    words = [folder.name for folder in options.sets] + [f"--model {Path(name).name}" for name in options.model]
    header = ["Model", "Set", "dB lost to 96-pixel tiles", "Largest change by tiles, in levels", "dB lost to bf16"]
    write_table("cpu-quality", f"python -m benchmarks.quality {' '.join(words)}", "cpu", header, rows)


if __name__ == "__main__":
    main()
