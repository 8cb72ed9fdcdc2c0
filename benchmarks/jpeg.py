"""PSNR on inputs that were saved as JPEG: ``python -m benchmarks.jpeg SET --model NAME...``."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from PIL import Image

import attnlayers as al
from attnlayers.analysis.evaluation import evaluate
from attnlayers.imaging.datasets import Pair, find_pairs

from .report import write_table

SCALE = 4
QUALITIES = [None, 95, 85, 70, 50]


def mean_psnr(model: str, folder: Path, quality: int | None) -> float:
    """The score on a set that supplies its inputs. A quality of ``None`` leaves them as they are."""
    network, pairs = None if model == "bicubic" else al.from_pretrained(model), find_pairs(folder, SCALE)
    with tempfile.TemporaryDirectory() as scratch:
        if quality is not None:
            for index, (name, (original, supplied)) in enumerate(pairs.items()):
                pairs[name] = Pair(original, Path(scratch, f"{index}.jpg"))
                with Image.open(supplied) as image:
                    image.save(pairs[name].supplied, quality=quality)
        return fmean(score.psnr for score in evaluate(network, pairs, SCALE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path, help="a set that supplies its inputs")
    parser.add_argument("--model", action="append", required=True)
    options = parser.parse_args()
    rows = [
        [Path(name).name, *(f"{mean_psnr(name, options.set, quality):.2f}" for quality in QUALITIES)]
        for name in options.model
    ]
    command = f"python -m benchmarks.jpeg {options.set.name} {' '.join(f'--model {row[0]}' for row in rows)}"
    header = ["Model", *(f"Quality {quality}" if quality else "No JPEG" for quality in QUALITIES)]
    write_table("cpu-jpeg", command, "cpu", header, rows, "PSNR in dB; Pillow saved the inputs, with 4:2:0 chroma.")


if __name__ == "__main__":
    main()
