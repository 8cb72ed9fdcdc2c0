"""The single-image GAN's quality, time and memory. The runs and their samples stay in ``runs/``. It needs Linux."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from .command import COMMAND, run_command

SAMPLES = 100
# Small enough for self-attention, whose penalty holds matrices of every pixel against every other.
COMPARISON = ["pyramid.max_side=48", "pyramid.stages=3"]
HEADER = ["SIFID", "Diversity", "Training (CPU minutes)", "Peak MB"]


def measure(recipe: str, image: Path, overrides: list[str]) -> list[float]:
    Path("runs").mkdir(exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=f"gan-{image.stem}-", dir="runs"))
    settings = (f"--set={each}" for each in overrides)
    _, cpu_seconds, peak = run_command("train", recipe, "--data", image, "--out", out, *settings)
    run_command("sample", out / "model", "-n", SAMPLES, "--seed", 1, "-o", out / "samples")
    scores = json.loads(subprocess.check_output([*COMMAND, "sifid", out / "real.png", out / "samples", "--json"]))
    print(out, scores["sifid"], scores["diversity"], flush=True)
    return [scores["sifid"], scores["diversity"], cpu_seconds / 60, peak / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["quick", "paper", "attention"], help="a recipe, or each kind of attention")
    parser.add_argument("images", nargs="+", type=Path)
    options = parser.parse_args()
    recipe = "lagan/paper" if options.suite == "paper" else "lagan/quick"
    if options.suite != "attention":
        first, overrides = "Image", []
        results = {image.name: measure(recipe, image, []) for image in options.images}
        results["mean"] = [fmean(column) for column in zip(*results.values(), strict=True)]
    else:
        first, overrides, (image,) = "Attention", COMPARISON, options.images
        results = {
            x: measure(recipe, image, [*overrides, f"settings.attention={x}"]) for x in ("linear", "self", "none")
        }

    from attnlayers.devices import resolve_device

    from .report import write_table

    rows = [[name, f"{a:.3f}", f"{b:.2f}", f"{c:.1f}", f"{d:,.0f}"] for name, (a, b, c, d) in results.items()]
    command = f"python -m benchmarks.gan {options.suite} {' '.join(image.name for image in options.images)}"
    note = f"`{recipe}`{''.join(f', `{x}`' for x in overrides)}; one run and {SAMPLES} samples a row."
    device = resolve_device().type
    write_table(f"{device}-gan-{options.suite}", command, device, [first, *HEADER], rows, note)


if __name__ == "__main__":
    main()
