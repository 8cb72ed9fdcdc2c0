"""``attnlayers eval``."""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..checks import check_int
from ..pretrained.catalogue import published_psnr
from ..terminal import console, plain, print_table, progress_bar
from .options import MODEL_HELP, AsJson, Device, load_network

if TYPE_CHECKING:
    from ..analysis.evaluation import Score


def evaluate(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or bicubic.")],
    folders: Annotated[list[Path], Argument(metavar="FOLDER...", help="Originals, with or without their inputs.")],
    inputs: Annotated[
        list[Path] | None, Option(help="The folder of a set's low-resolution inputs. Give it once for each FOLDER.")
    ] = None,
    scale: Annotated[int | None, Option(help="For bicubic (4 if left out) and multi-scale checkpoints.")] = None,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Score a model by PSNR and SSIM, as the papers do."""
    from ..analysis.evaluation import PROTOCOL, evaluate
    from ..imaging.datasets import find_set

    if scale is not None:
        check_int("--scale", scale)
    if inputs and len(inputs) != len(folders):
        raise ValueError(f"give --inputs once for each of the {len(folders)} folders, not {len(inputs)} times")
    network = None if model == "bicubic" else load_network(model, device, scale)
    scale = (scale or 4) if network is None else network.scale
    found = [find_set(folder, scale, inputs[n] if inputs else None) for n, folder in enumerate(folders)]
    for problem in (problem for each in found for problem in each.problems):
        raise ValueError(problem)
    with progress_bar(console()) as bar:
        results = [
            list(bar.track(evaluate(network, each.pairs, scale), len(each.supplied), description=plain(each.folder)))
            for each in found
        ]
    for line in (line for each in found for line in each.describe("MATLAB's bicubic")):
        console().print(plain(line))
    sets = [
        {
            "folder": str(each.folder),
            **_means(scores),
            "published_psnr": published_psnr(model, scale, each.folder.resolve().name),
            "inputs": " and ".join(sorted({"supplied" if score.supplied else "MATLAB bicubic" for score in scores})),
            "left_out": [str(path) for path in each.left_out],
            "images": [{"name": score.name, **_means([score])} for score in scores],
        }
        for each, scores in zip(found, results, strict=True)
    ]
    protocol = PROTOCOL.format(scale=scale)
    if as_json:
        means = _means([score for scores in results for score in scores])
        print(json.dumps({"model": model, "scale": scale, **means, "protocol": protocol, "sets": sets}, indent=2))
        return
    for result in sets:
        _print_set(model, scale, result)
    print(f"Protocol: {protocol}")


def _means(scores: "list[Score]") -> dict[str, float | None]:
    psnr = fmean(score.psnr for score in scores)  # JSON has no infinity, the PSNR of a perfect result
    return {"psnr": psnr if math.isfinite(psnr) else None, "ssim": fmean(score.ssim for score in scores)}


def _print_set(model: str, scale: int, result: dict[str, Any]) -> None:
    print(plain(f"{model} at x{scale} on {result['folder']} (inputs: {result['inputs']})"))
    rows = [
        [row["name"], "inf" if row["psnr"] is None else f"{row['psnr']:.3f}", f"{row['ssim']:.4f}"]
        for row in [*result["images"], {**result, "name": "mean"}]
    ]
    if result["published_psnr"] is not None:
        rows.append(["published", f"{result['published_psnr']:.2f}", ""])
    print_table(["image", "PSNR", "SSIM"], rows)
