"""Time and whole-process peak memory of ``attnlayers upscale`` on large photos. Needs Linux."""

import tempfile
from pathlib import Path

import pyvips
from skimage import data

from .command import run_command

RUNS = [(8, 8, "3GB"), (1152, 864, "3GB"), (4000, 3000, "3GB"), (1152, 864, "1GB")]  # the first is start-up alone


def measure(folder: Path, width: int, height: int, memory: str) -> tuple[float, int]:
    photo = pyvips.Image.new_from_array(data.astronaut(), interpretation="srgb")
    photo.embed(0, 0, width, height, extend="mirror").write_to_file(folder / "in.png")
    options = ["--model", "mlaan-x4", "--device", "cpu", "--memory", memory, "--overwrite"]
    seconds, _, peak = run_command("upscale", folder / "in.png", "-o", folder / "out.png", *options)
    assert pyvips.Image.new_from_file(folder / "out.png", revalidate=True).width == 4 * width
    return seconds, peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (start_up, _), *results = [measure(Path(folder), *run) for run in RUNS]

    from .report import write_table  # only now: a child's peak starts from its parent's, and torch is large

    rows = [
        [f"{w}x{h}", memory, f"{seconds:.0f}", f"{(seconds - start_up) / (w * h) * 1e6:.1f}", f"{peak / 1e9:.2f}"]
        for (w, h, memory), (seconds, peak) in zip(RUNS[1:], results, strict=True)
    ]
    header = ["Input", "`--memory`", "Seconds", "Seconds a megapixel, without start-up", "Peak GB"]
    write_table("cpu-photo", "python -m benchmarks.photo", "cpu", header, rows, "`mlaan-x4`, PNG to PNG.")


if __name__ == "__main__":
    main()
