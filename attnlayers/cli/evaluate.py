"""``attnlayers eval``."""

import json
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..pretrained.catalogue import published_psnr
from ..terminal import console, plain, print_table, progress_bar
from .options import MODEL_HELP, AsJson, Device, load_image_model

if TYPE_CHECKING:
    from ..analysis.evaluation import ImageScore, Scores
    from ..imaging.datasets import ImageSet
    from ..models.image_model import ImageModel

Rgb = Annotated[bool, Option("--rgb", help="Score the three colours, as denoising papers do, and not luma.")]


def evaluate(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or bicubic.")],
    folders: Annotated[list[Path], Argument(metavar="FOLDER...", help="Originals, with or without their inputs.")],
    inputs: Annotated[
        list[Path] | None,
        Option(help="The folder of a set's low-resolution inputs, or none. Give it once for each FOLDER."),
    ] = None,
    scale: Annotated[int | None, Option(help="For bicubic (4 if left out) and multi-scale checkpoints.")] = None,
    rgb: Rgb = False,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Score a model by PSNR and SSIM, as the papers do."""
    from ..analysis.evaluation import protocol, scale_of

    network = None if model == "bicubic" else load_image_model(model, device, scale)
    scale = scale_of(network, scale)
    results = score_sets(network, scale, folders, inputs, rgb)
    for note in (note for _, scores in results for note in scores.notes):
        console().print(plain(note))
    sets = [
        {
            "folder": str(found.folder),
            **_means(scores.images.values()),
            "published_psnr": None if rgb else published_psnr(model, scale, found.folder.resolve().name),
            "inputs": " and ".join(sorted({"supplied" if x else "MATLAB bicubic" for x in found.supplied.values()})),
            "left_out": [str(path) for path in found.left_out],
            "images": [{"name": name, **_means([score])} for name, score in scores.images.items()],
        }
        for found, scores in results
    ]
    if as_json:
        means = _means([score for _, scores in results for score in scores.images.values()])
        summary = {"model": model, "scale": scale, **means, "protocol": protocol(scale, rgb), "sets": sets}
        print(json.dumps(summary, indent=2))
        return
    for result in sets:
        _print_set(model, scale, result)
    print(f"Protocol: {protocol(scale, rgb)}")


def score_sets(
    network: "ImageModel | None", scale: int, folders: list[Path], inputs: list[Path] | None, rgb: bool
) -> "list[tuple[ImageSet, Scores]]":
    """Check every set, and then score each under a progress bar."""
    from ..analysis.evaluation import checked_set, score_set

    if inputs and len(inputs) != len(folders):
        raise ValueError(f"give --inputs once for each of the {len(folders)} folders, not {len(inputs)} times")
    sets = [checked_set(folder, scale, inputs[n] if inputs else None) for n, folder in enumerate(folders)]
    with progress_bar(console()) as bar:
        tasks = (bar.add_task(plain(found.folder), total=len(found.supplied)) for found in sets)
        return [
            (found, score_set(network, found, scale, rgb, partial(bar.advance, task)))
            for found, task in zip(sets, tasks, strict=True)
        ]


def _means(scores: "Collection[ImageScore]") -> dict[str, float | None]:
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
