"""``attnlayers models``."""

import json
from dataclasses import asdict

from ..pretrained.catalogue import CATALOGUE
from ..terminal import print_table
from .options import AsJson


def models(as_json: AsJson = False) -> None:
    """List the pretrained weights."""
    if as_json:
        entries = [
            {"name": name, **asdict(entry), "source": str(entry.source), "downloaded_by_us": entry.downloaded_by_us}
            for name, entry in CATALOGUE.items()
        ]
        print(json.dumps({"models": entries}, indent=2))
        return
    rows = []
    for name, entry in CATALOGUE.items():
        scores = [
            f"{entry.measured[each]:.2f}" if each in entry.measured
            else f"{entry.published[each]:.2f}*" if each in entry.published
            else "-"
            for each in ("Set5", "Set14")
        ]  # fmt: skip
        licence = f"{entry.licence}, and its teacher's terms" if entry.teacher_terms else entry.licence
        source = str(entry.source) if entry.downloaded_by_us else f"{entry.source} (untried)"
        rows.append([name, f"{entry.parameters / 1e6:.2f}M", *scores, entry.degradation, entry.author, licence, source])
    print_table(["name", "parameters", "Set5", "Set14", "degradation", "author", "licence", "source"], rows)
    print("Scores are PSNR in dB. * marks the authors' figure, and (untried) a file that we have not downloaded.")
