"""The single-image GAN's quality, time and memory. The runs and their samples stay in ``runs/``. It needs Linux."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from .command import COMMAND, run_command

SAMPLES = 20
PEERS = ("SinGAN", "ConSinGAN")  # the folders beside an image's own that hold a sample of it
# Small enough for self-attention, whose penalty holds matrices of every pixel against every other.
COMPARISON = [
    *("pyramid.min_side=16", "pyramid.max_side=48", "pyramid.stages=3", "steps=[600,300,200]"),
    *("settings.dim=32", "settings.padding=noise", "settings.residual_scale=0.25", "loss.noise=4"),
]
SEEDS = (0, 1)

Table = tuple[list[str], list[list[str]], str]  # the header, the rows and a note


class Result(NamedTuple):
    sifid: float
    diversity: float
    minutes: float
    megabytes: float


def scores(real: Path, fake: Path) -> dict[str, float]:
    return json.loads(subprocess.check_output([*COMMAND, "sifid", real, fake, "--json"]))


def measure(recipe: str, image: Path, overrides: list[str]) -> Result:
    Path("runs").mkdir(exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=f"gan-{image.stem}-", dir="runs"))
    settings = (f"--set={each}" for each in overrides)
    _, cpu_seconds, peak = run_command("train", recipe, "--data", image, "--out", out, *settings)
    run_command("sample", out / "model", "-n", SAMPLES, "--seed", 1, "-o", out / "samples")
    found = scores(out / "real.png", out / "samples")
    result = Result(found["sifid"], found["diversity"], cpu_seconds / 60, peak / 1e6)
    print(out, *overrides, result, flush=True)
    return result


def of_recipe(recipe: str, images: list[Path], peers: tuple[str, ...]) -> Table:
    of_peers = {x: [scores(x, x.parent.with_name(peer) / x.name)["sifid"] for peer in peers] for x in images}
    results = {image.name: [*of_peers[image], *measure(recipe, image, [])] for image in images}
    results["mean"] = [fmean(column) for column in zip(*results.values(), strict=True)]
    header = ["Image", *(f"SIFID of {peer}" for peer in peers), "SIFID", "Diversity", "CPU minutes", "Peak MB"]
    formats = [*[".3f"] * len(peers), ".3f", ".2f", ".1f", ",.0f"]
    rows = [[name, *map(format, values, formats)] for name, values in results.items()]
    return header, rows, f"`{recipe}`; one run and {SAMPLES} samples a row."


def of_attentions(images: list[Path]) -> Table:
    runs, rows, without = [(image, seed) for image in images for seed in SEEDS], [], list[Result]()
    for kind in ("none", "linear", "self"):
        overrides = [*COMPARISON, f"settings.attention={kind}"]
        results = {run: measure("lagan/quick", run[0], [*overrides, f"seed={run[1]}"]) for run in runs}
        without = without or list(results.values())
        ratios = [ours.sifid / other.sifid for ours, other in zip(results.values(), without, strict=True)]
        mean = Result(*map(fmean, zip(*results.values(), strict=True)))
        of_images = [", ".join(f"{results[image, seed].sifid:.2f}" for seed in SEEDS) for image in images]
        ratio = "1" if kind == "none" else f"{fmean(ratios):.2f} ± {stdev(ratios):.2f}"
        rows.append([kind, *of_images, ratio, f"{mean.diversity:.2f}", f"{mean.minutes:.1f}"])
    header = ["Attention", *(f"SIFID, {image.name}" for image in images), "Over none's", "Diversity", "CPU minutes"]
    settings = ", ".join(f"`{each}`" for each in ("lagan/quick", *COMPARISON))
    return header, rows, f"{settings}; {len(SEEDS)} seeds, {SAMPLES} samples a run. ± is the runs' standard deviation."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["quick", "cpu", "paper", "attention"], help="a recipe, or each attention")
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--peers", action="store_true", help=f"also score the samples in ../{' and ../'.join(PEERS)}")
    options = parser.parse_args()
    if options.suite == "attention":
        table = of_attentions(options.images)
    else:
        table = of_recipe(f"lagan/{options.suite}", options.images, PEERS if options.peers else ())

    from attnlayers.devices import resolve_device

    from .report import write_table

    words = [options.suite, *(image.name for image in options.images), *(["--peers"] if options.peers else [])]
    device = resolve_device().type
    write_table(f"{device}-gan-{options.suite}", f"python -m benchmarks.gan {' '.join(words)}", device, *table)


if __name__ == "__main__":
    main()
