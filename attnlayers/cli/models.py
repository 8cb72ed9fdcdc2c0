"""``attnlayers models``."""

import json
from dataclasses import asdict

from ..pretrained.catalogue import CATALOGUE
from ..terminal import print_table
from .options import AsJson


def models(as_json: AsJson = False) -> None:
    """List the pretrained weights."""
    if as_json:
        entries = [{"name": name, **asdict(entry), "source": str(entry.source)} for name, entry in CATALOGUE.items()]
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
        rows.append(
            [
                name,
                f"{entry.parameters / 1e6:.2f}M",
                *scores,
                entry.degradation,
                entry.licence,
                str(entry.source),
            ]
        )
    print_table(["name", "parameters", "Set5", "Set14", "degradation", "licence", "source"], rows)
    print("Scores are PSNR in dB. * marks the authors' figure, which we have not measured.")
