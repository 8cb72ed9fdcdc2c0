"""Enlarge a small set of training photos with copies that are reduced, turned and given another tone curve."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 448
OVERSAMPLING = 2  # turning blurs, so it happens at this multiple of the size
SCALES = (0.6, 0.9)
MAX_GAMMA = 1.4


def variant(enlarged: np.ndarray, random: np.random.Generator) -> Image.Image:
    """Return a random view of an oversampled photo, which is mirrored where the view leaves it."""
    scale = random.uniform(*SCALES)
    degrees = random.uniform(0, 45) if random.random() < 0.5 else 0
    side = round(OVERSAMPLING * SIDE / scale)
    reach = math.ceil(side / math.sqrt(2))  # from the centre to a corner
    y, x = (int(length * random.uniform(0.3, 0.7)) for length in enlarged.shape[:2])
    mirrored = np.pad(enlarged, ((reach, reach), (reach, reach), (0, 0)), mode="symmetric")
    view = Image.fromarray(mirrored[y : y + 2 * reach, x : x + 2 * reach]).rotate(degrees, Image.Resampling.BICUBIC)
    margin = reach - side // 2
    view = view.resize((SIDE, SIDE), Image.Resampling.LANCZOS, box=(margin, margin, margin + side, margin + side))
    gamma = MAX_GAMMA ** random.uniform(-1, 1)
    levels = 255 * (np.asarray(view) / 255) ** gamma
    return Image.fromarray(levels.round().astype(np.uint8))


def vary(seed: int, photo: Path, out: Path, copies: int) -> None:
    image, random = Image.open(photo).convert("RGB"), np.random.default_rng(seed)
    enlarged = image.resize((OVERSAMPLING * image.width, OVERSAMPLING * image.height), Image.Resampling.LANCZOS)
    for copy in range(copies):
        variant(np.asarray(enlarged), random).save(out / f"{photo.stem}-variant-{copy}.png", compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--copies", type=int, default=3)
    options = parser.parse_args()
    photos = sorted(options.photos.iterdir())
    options.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(vary, out=options.out, copies=options.copies), range(len(photos)), photos))


if __name__ == "__main__":
    main()
