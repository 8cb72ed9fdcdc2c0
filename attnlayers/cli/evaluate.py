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
    folders: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="Originals, or a set in EDSR's or BasicSR's layout.")
    ],
    scale: Annotated[int | None, Option(help="For bicubic (4 if left out) and multi-scale checkpoints.")] = None,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Score a model by PSNR and SSIM, as the papers do."""
    from ..analysis.evaluation import PROTOCOL, evaluate
    from ..imaging.datasets import find_pairs

    if scale is not None:
        check_int("--scale", scale)
    network = None if model == "bicubic" else load_network(model, device, scale)
    scale = (scale or 4) if network is None else network.scale
    found = [find_pairs(folder, scale) for folder in folders]
    with progress_bar(console()) as bar:
        results = [
            list(bar.track(evaluate(network, pairs, scale), len(pairs), description=plain(folder)))
            for folder, pairs in zip(folders, found, strict=True)
        ]
    sets = [
        {
            "folder": str(folder),
            **_means(scores),
            "published_psnr": published_psnr(model, scale, folder.resolve().name),
            "inputs": "supplied" if scores[0].supplied else "MATLAB bicubic",
            "images": [{"name": score.name, **_means([score])} for score in scores],
        }
        for folder, scores in zip(folders, results, strict=True)
    ]
    protocol = PROTOCOL.format(scale=scale)
    if as_json:
        means = _means([score for scores in results for score in scores])
        print(json.dumps({"model": model, "scale": scale, **means, "protocol": protocol, "sets": sets}, indent=2))
        return
    for each in sets:
        _print_set(model, scale, each)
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
