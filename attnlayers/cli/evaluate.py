"""``attnlayers eval`` and ``attnlayers score``."""

import json
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..checks import check_int
from ..pretrained.catalogue import published_psnr
from ..terminal import console, plain, print_table, progress_bar
from .options import (
    MODEL_HELP,
    AsJson,
    Backend,
    Compile,
    Device,
    Ensemble,
    Jpeg,
    Noise,
    Range,
    Rgb,
    load_image_model,
    warn,
)

if TYPE_CHECKING:
    from ..analysis.protocol import Protocol
    from ..analysis.scoring import ImageScore, Scores
    from ..imaging.datasets import ImageSet
    from ..models.image_model import ImageModel


def evaluate(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or bicubic.")],
    folders: Annotated[list[Path], Argument(metavar="FOLDER...", help="Originals, with or without their inputs.")],
    inputs: Annotated[
        list[Path] | None,
        Option(help="The folder of a set's low-resolution inputs, or none. Give it once for each FOLDER."),
    ] = None,
    scale: Annotated[int | None, Option(help="For bicubic (4 if left out) and multi-scale checkpoints.")] = None,
    rgb: Rgb = False,
    noise: Noise = None,
    jpeg: Jpeg = None,
    ensemble: Ensemble = False,
    value_range: Range = None,
    as_json: AsJson = False,
    device: Device = "auto",
    backend: Backend = "auto",
    compile: Compile = None,
) -> None:
    """Score a model by PSNR and SSIM, as the papers do."""
    from ..acceleration import chosen_backend
    from ..analysis.protocol import Protocol

    protocol = Protocol(rgb, noise, jpeg, ensemble, value_range)
    network = None if model == "bicubic" else load_image_model(model, device, scale)
    scale = protocol.scale_of(network, scale)
    with chosen_backend(backend):
        results = score_sets(network, scale, folders, inputs, protocol, compile)
    for note in (note for _, scores in results for note in scores.notes):
        warn(note)
    made = protocol.made_by(scale).replace("MATLAB's", "MATLAB")
    sets = []
    for found, scores in results:
        published = published_psnr(model, scale, found.folder.resolve().name) if protocol == Protocol() else None
        origins = " and ".join(sorted({"supplied" if path else made for path in found.supplied.values()}))
        sets.append(_as_set(found, scores, published_psnr=published, inputs=origins))
    if as_json:
        means = _means([score for _, scores in results for score in scores.images.values()])
        summary = {"model": model, "scale": scale, **means, "protocol": protocol.describe(scale), "sets": sets}
        print(json.dumps(summary, indent=2))
        return
    for result in sets:
        _print_set(f"{model} at x{scale} on {result['folder']} (inputs: {result['inputs']})", result)
    print(f"Protocol: {protocol.describe(scale)}")


def score(
    results: Annotated[Path, Argument(help="A folder of any method's results, named like their originals.")],
    originals: Annotated[Path, Argument(help="The folder of the originals.")],
    border: Annotated[
        int | None, Option(help="The pixels to crop from each side. The papers crop the scale. Left out, --scale or 0.")
    ] = None,
    scale: Annotated[
        int | None, Option(help="Originals are cropped to a multiple of this, if results are. Left out, --border.")
    ] = None,
    rgb: Rgb = False,
    value_range: Range = None,
    as_json: AsJson = False,
) -> None:
    """Score saved results by PSNR and SSIM, as eval scores a model."""
    border = (scale or 0) if border is None else border
    scale = max(border, 1) if scale is None else scale
    check_int("--scale", scale)
    check_int("--border", border, 0)

    from ..analysis.evaluation import score_results
    from ..analysis.protocol import Protocol
    from ..analysis.scoring import describe_scoring
    from ..imaging.datasets import find_set

    protocol = Protocol(rgb, range=value_range)
    if originals.resolve().is_relative_to(results.resolve()):
        raise ValueError(f"{results}: the results' folder must not hold the originals too")
    found = find_set(originals, scale, results.absolute(), partner="result")
    if found.problems:
        raise ValueError(found.problems[0])
    with progress_bar(console()) as bar:
        advance = partial(bar.advance, bar.add_task(plain(results), total=len(found.supplied)))
        scores = score_results(found, scale, border, protocol, advance)
    result, description = _as_set(found, scores), f"{describe_scoring(border, rgb)}, mean over images"
    if as_json:
        summary = {"results": str(results), **_means(scores.images.values()), "protocol": description, "sets": [result]}
        print(json.dumps(summary, indent=2))
        return
    _print_set(f"{results} against {originals}", result)
    print(f"Protocol: {description}")


def score_sets(
    network: "ImageModel | None",
    scale: int,
    folders: list[Path],
    inputs: list[Path] | None,
    protocol: "Protocol",
    compile: bool | None = False,
) -> "list[tuple[ImageSet, Scores]]":
    """Check every set, and then score each under a progress bar."""
    from ..analysis.evaluation import checked_set, compiled_for_sets, score_set

    if inputs and len(inputs) != len(folders):
        raise ValueError(f"give --inputs once for each of the {len(folders)} folders, not {len(inputs)} times")
    sets = [checked_set(folder, scale, protocol, inputs[n] if inputs else None) for n, folder in enumerate(folders)]
    with compiled_for_sets(network, sets, protocol, compile, warn), progress_bar(console()) as bar:
        tasks = (bar.add_task(plain(found.folder), total=len(found.supplied)) for found in sets)
        return [
            (found, score_set(network, found, scale, protocol, advance=partial(bar.advance, task)))
            for found, task in zip(sets, tasks, strict=True)
        ]


def _as_set(found: "ImageSet", scores: "Scores", **details: object) -> dict[str, Any]:
    return {
        "folder": str(found.folder),
        **_means(scores.images.values()),
        **details,
        "left_out": [str(path) for path in found.left_out],
        "images": [{"name": name, **_means([score])} for name, score in scores.images.items()],
    }


def _means(scores: "Collection[ImageScore]") -> dict[str, float | None]:
    psnr = fmean(score.psnr for score in scores)  # JSON has no infinity, the PSNR of a perfect result
    return {"psnr": psnr if math.isfinite(psnr) else None, "ssim": fmean(score.ssim for score in scores)}


def _print_set(title: str, result: dict[str, Any]) -> None:
    print(plain(title))
    rows = [
        [row["name"], "inf" if row["psnr"] is None else f"{row['psnr']:.3f}", f"{row['ssim']:.4f}"]
        for row in [*result["images"], {**result, "name": "mean"}]
    ]
    if result.get("published_psnr") is not None:
        rows.append(["published", f"{result['published_psnr']:.2f}", ""])
    print_table(["image", "PSNR", "SSIM"], rows)
