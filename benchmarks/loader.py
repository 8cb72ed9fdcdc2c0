"""Training patches a second from one process, cut from 2K originals."""

import tempfile
import time
from pathlib import Path

import pyvips
from skimage import data

from attnlayers.training.degradation_tables import RealMix
from attnlayers.training.schemas import Data
from attnlayers.training.superres.data import Patches
from attnlayers.training.superres.images import Folders, Images
from attnlayers.training.superres.store import Store

from .report import write_table

STEPS, BATCH = 20, 32


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder, photo = Path(temporary), pyvips.Image.new_from_array(data.astronaut(), interpretation="srgb")
        for index in range(8):
            photo.embed(index, 0, 2040, 1356, extend="mirror").write_to_file(folder / f"{index}.png")
        images = Images(Folders(folder), [4], Store(folder / ".cache"))
        images.check(64, skip_small=False)
        for degradation, mix in (("bicubic", None), ("real", RealMix())):
            patches = Patches(images, 3, seed=0, mix=mix)
            began = time.perf_counter()
            for step in range(STEPS):
                patches.batch(Data(patch=64), step, range(BATCH))
            rows.append([degradation, f"{STEPS * BATCH / (time.perf_counter() - began):.0f}"])
    note = "64x64 inputs at x4, from 2040x1356 originals that are in the page cache."
    write_table("cpu-loader", "python -m benchmarks.loader", "cpu", ["Degradation", "Patches a second"], rows, note)


if __name__ == "__main__":
    main()
