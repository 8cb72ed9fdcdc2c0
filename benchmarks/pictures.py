"""The manual's pictures of trained models, on scikit-image's public-domain photos."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from skimage import data
from skimage.color import gray2rgb

import attnlayers as al
from attnlayers.analysis import figures
from attnlayers.imaging.bicubic import enlarge, quantise, reduce
from attnlayers.imaging.pixels import to_float
from attnlayers.imaging.reading import read_colours
from attnlayers.imaging.sheets import contact_sheet
from attnlayers.imaging.writing import write_tensor

from .report import PICTURES


def draw_upscaling() -> None:
    net = al.from_pretrained("mlaan-x4")
    small = quantise(reduce(to_float(data.astronaut()), 4))
    crops = [x[:, 20:330, 90:490] for x in (enlarge(small, 4), al.upscale(net, small))]
    write_tensor(torch.cat([F.pad(crops[0], (0, 4), value=1), crops[1]], 2), PICTURES / "before-after.png")
    shown = small[:, 8:72, 64:]
    attribution = figures.draw_attribution(shown, al.upscale(net, shown), al.attribute(net, shown))
    figures.save(attribution, PICTURES / "attribution.png")
    figures.save(figures.draw_cka(al.block_cka(net, shown)), PICTURES / "cka.png")


def draw_samples(run: Path) -> None:
    gan = al.from_pretrained(run / "model")
    sheet = contact_sheet([to_float(read_colours(run / "real.png")), *gan.sample(5, seed=0)])
    wide = gan.sample(size=(gan.size[0], sheet.shape[2]), seed=0)[0]
    whole = torch.cat([F.pad(sheet, (0, 0, 0, 4), value=1), wide], 1)
    write_tensor(whole, PICTURES / "samples.png")


def draw_finetuned(run: Path) -> None:
    nets = [al.from_pretrained(source) for source in ("mlaan-x4-real", run / "model")]
    rows = []
    for photo in (data.chelsea()[40:232, 120:376], gray2rgb(data.grass()[:192, :256]), data.coffee()[200:392, 300:556]):
        original = to_float(photo)
        small = quantise(reduce(original, 4))
        rows.append(torch.cat([*(F.pad(al.upscale(net, small), (0, 4), value=1) for net in nets), original], 2))
    write_tensor(torch.cat(rows, 1), PICTURES / "finetune-gan.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gan", type=Path, help="draw the samples instead, from a run of lagan/cpu on rocket.jpg")
    parser.add_argument("--finetuned", type=Path, help="draw the results of this run of finetune-gan instead")
    options = parser.parse_args()
    if options.gan:
        draw_samples(options.gan)
    elif options.finetuned:
        draw_finetuned(options.finetuned)
    else:
        draw_upscaling()


if __name__ == "__main__":
    main()
