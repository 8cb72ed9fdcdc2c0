"""Write the small input of ``make demo``: NASA's public-domain portrait of Eileen Collins, with a caption."""

import sys
from pathlib import Path

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from skimage import data

SIDE = 128  # at x4, the whole result fits in the comparison


def main() -> None:
    photo = Image.fromarray(data.astronaut())
    draw = ImageDraw.Draw(photo)
    draw.rectangle((0, 440, 512, 512), "white")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 42)
    draw.text((256, 476), "Eileen Collins, NASA", "black", font, anchor="mm")
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(path)


if __name__ == "__main__":
    main()
