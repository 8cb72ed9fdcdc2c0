"""``attnlayers sifid``."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument

from ..terminal import console, print_table, progress_bar
from .options import AsJson


def sifid(
    real: Annotated[Path, Argument(help="An image, or a folder of them.")],
    fake: Annotated[Path, Argument(help="An image, a folder with the same names, or a folder of one image's samples.")],
    as_json: AsJson = False,
) -> None:
    """Score generated images by SIFID and, for many samples of one image, by diversity."""
    from ..analysis.samples import Comparison

    comparison = Comparison(real, fake)
    if comparison.resized:
        console().print(f"Note: {comparison.resized} differ in size from their real image, and SIFID depends on scale")
    with progress_bar(console()) as bar:
        scores = dict(bar.track(comparison.scores(), len(comparison.pairs), description="SIFID"))
    mean, diversity = fmean(scores.values()), comparison.diversity()
    if as_json:
        images = [{"name": name, "sifid": score} for name, score in scores.items()]
        print(json.dumps({"sifid": mean, "diversity": diversity, "images": images}, indent=2))
        return
    print_table(["image", "SIFID"], [[name, f"{score:.4f}"] for name, score in [*scores.items(), ("mean", mean)]])
    if diversity is not None:
        print(f"Diversity: {diversity:.3f}")
