"""Five kinds of picture through several models: ``python -m benchmarks.sheet realesr-general-x4v3.safetensors``.

The photos are scikit-image's, in the public domain or under CC0. The screenshot and the drawing are made here, at
their own size and not by a reduction, as programs make them.
"""

import argparse
import io
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from skimage import data

import attnlayers as al

from .report import PICTURES

WIDTH, HEIGHT, SCALE = 80, 56, 4
MARGIN, GAP = 22, 4


def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def screenshot() -> Image.Image:
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, WIDTH, 15), "#2b2f36")
    draw.text((3, 1), "File  Edit  View", "#e8e8e8", font(10))
    draw.text((3, 18), "Save 12 files?", "black", font(11))
    draw.rectangle((3, 36, 36, 51), "#1a73e8")
    draw.text((11, 37), "OK", "white", font(11))
    draw.rectangle((41, 36, 76, 51), "#f4f4f4", "#666666")
    draw.text((45, 38), "Later", "#222222", font(10))
    return image


def drawing() -> Image.Image:
    figure = Figure((WIDTH / 72, HEIGHT / 72), dpi=72)
    axes, turn = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(0, HEIGHT)), np.linspace(0, 2 * np.pi, 200)
    axes.set_axis_off()
    for angle in np.radians(np.arange(8, 90, 15)):
        axes.plot([2, 2 + 52 * np.cos(angle)], [2, 2 + 52 * np.sin(angle)], "k", linewidth=0.9)
    axes.fill(62 + 14 * np.cos(turn), 36 + 16 * np.sin(turn), facecolor="#ffd966", edgecolor="k", linewidth=1.2)
    axes.plot(42 + 5.8 * turn, 10 + 5 * np.sin(2 * turn), "#c00000", linewidth=0.8)
    (canvas := FigureCanvasAgg(figure)).draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def crop(photo: np.ndarray, reduction: int, left: int, top: int) -> Image.Image:
    image = Image.fromarray(photo)
    image = image.resize((image.width // reduction, image.height // reduction), Image.Resampling.LANCZOS)
    return image.crop((left, top, left + WIDTH, top + HEIGHT))


def through_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def noisy(image: Image.Image) -> Image.Image:
    """A stand-in for a camera in dim light: slightly soft, with noise that grows with the brightness."""
    clean = np.asarray(image.filter(ImageFilter.GaussianBlur(0.4)), np.float32)
    noise = np.random.default_rng(0).normal(size=clean.shape) * np.sqrt(20 + 0.4 * clean)
    return through_jpeg(Image.fromarray((clean + noise).round().clip(0, 255).astype(np.uint8)), 92)


def inputs() -> dict[str, Image.Image]:
    return {
        "Screenshot": screenshot(),
        "Line drawing": drawing(),
        "JPEG 70, saved as PNG": through_jpeg(crop(data.astronaut(), 2, 72, 30), 70),
        "Fur": crop(data.chelsea(), 2, 50, 30),
        "Noisy photo": noisy(crop(data.coffee(), 2, 130, 100)),
    }


def draw_sheet(models: dict[str, str], path: Path) -> None:
    """``models`` has a source for each column's title."""
    rows, cell = inputs(), (WIDTH * SCALE, HEIGHT * SCALE)
    columns = {"bicubic": None} | {title: al.from_pretrained(source) for title, source in models.items()}
    sheet = Image.new("RGB", (len(columns) * (cell[0] + GAP) - GAP, len(rows) * (cell[1] + MARGIN)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, (kind, image) in enumerate(rows.items()):
        for column, (title, model) in enumerate(columns.items()):
            left, top = column * (cell[0] + GAP), row * (cell[1] + MARGIN)
            result = image.resize(cell, Image.Resampling.BICUBIC) if model is None else al.upscale(model, image)
            sheet.paste(result, (left, top + MARGIN))
            draw.text((left, top + 4), f"{kind}: {title}" if model is None else title, "black", font(13))
    sheet.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the weights of a model to compare with")
    peer = parser.parse_args().peer
    draw_sheet(
        {"mlaan-x4-real": "mlaan-x4-real", "mlaan-x4": "mlaan-x4", peer.stem: str(peer)}, PICTURES / "models.png"
    )


if __name__ == "__main__":
    main()
