"""The host's time for a batch of training patches: ``python -m benchmarks.loader``."""

import tempfile
import time
from pathlib import Path
from statistics import fmean

import pyvips
import torch
from skimage import data

from attnlayers.devices import CPU
from attnlayers.training.degradation_schemas import RealMix
from attnlayers.training.restoration.arguments import Folders
from attnlayers.training.restoration.sources.folder.batches import Reader
from attnlayers.training.restoration.sources.folder.images import Images
from attnlayers.training.restoration.sources.folder.sampling import Sampler
from attnlayers.training.restoration.sources.folder.store import Store
from attnlayers.training.schemas import Data

from .report import write_table

IMAGES, WARM_UP, STEPS, SCALE = 32, 20, 100, 4
SETTINGS = Data(patch=64, batch=64)
MIXES = {"`bicubic`": None, "`real`, without WebP": RealMix(webp=0), "`real`": RealMix()}


def milliseconds(sampler: Sampler, is_resident: bool) -> float:
    resident = frozenset(table.key for table in sampler.tables() if is_resident)
    reader, seconds = Reader(sampler, channels=3, rank=0, processes=1, resident=resident, device=CPU), []
    for step in range(WARM_UP + STEPS):
        began = time.perf_counter()
        reader.read(SETTINGS, step)
        seconds.append(time.perf_counter() - began)
    return 1e3 * fmean(seconds[WARM_UP:])


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder, photo = Path(temporary), pyvips.Image.new_from_array(data.astronaut(), interpretation="srgb")
        for index in range(IMAGES):
            photo.embed(index, 0, 2040, 1356, extend="mirror").write_to_file(folder / f"{index}.tif")
        images = Images(Folders(folder), [SCALE], Store(folder / ".cache"))
        images.check(SETTINGS.patch, skip_small=False)
        rows = [
            [name, *(f"{milliseconds(Sampler(images, 0, mix), is_resident):.1f}" for is_resident in (False, True))]
            for name, mix in MIXES.items()
        ]
    note = (
        f"Milliseconds for {SETTINGS.batch} inputs of {SETTINGS.patch}x{SETTINGS.patch} at x{SCALE}, from {IMAGES} "
        f"originals of 2040x1356 in the page cache. Each is the mean of {STEPS} batches, after {WARM_UP} others."
    )
    header = ["Degradation", "Images on the host", "Images on the GPU"]
    write_table("cpu-loader", "python -m benchmarks.loader", "cpu", header, rows, note)


if __name__ == "__main__":
    main()
