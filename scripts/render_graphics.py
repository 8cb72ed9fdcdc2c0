"""Render training images that photo collections lack: text, interface elements and line art.

    python scripts/render_graphics.py train/graphics --fonts /usr/share/fonts

The images depend on the seed and on the fonts alone. Sizes are in pixels of the original, so that text of 48 pixels
is ordinary screen text after a reduction by 4.
"""

import argparse
import colorsys
import math
import random
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 512
OVERSAMPLING = 4  # Pillow draws shapes with no antialiasing, so we draw larger and reduce
LETTERS = "eeeeeetttttaaaaooooiiiinnnnsssshhhrrrddllccuummwfgypbvkjxqzéüñ"
CHINESE_AND_KANA = [*range(0x4E00, 0x6000, 7), *range(0x3041, 0x3097), *range(0x30A1, 0x30FB)]

Colour = tuple[int, int, int]
Point = tuple[float, float]
Box = tuple[float, float, float, float]  # left, top, right, bottom


class Canvas:
    """An oversampled image, drawn on in the pixels of the result."""

    def __init__(self, fonts: list[list[Path]], chance: random.Random) -> None:
        self.fonts, self.chance = fonts, chance
        self.image = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2)
        self.draw = ImageDraw.Draw(self.image)

    def between(self, lowest: float, highest: float) -> float:
        """A length whose logarithm is uniform."""
        return lowest * (highest / lowest) ** self.chance.random()

    def colour(self, light: bool) -> Colour:
        """A light or a dark colour: pure white or black, a grey, or a hue."""
        saturation = self.chance.choice([0, 0, self.chance.random()])
        depth = self.chance.choice([0, 0.15, 0.3, 0.45]) * self.chance.random() + 0.25 * saturation
        red, green, blue = colorsys.hls_to_rgb(self.chance.random(), 1 - depth if light else depth, saturation)
        return round(255 * red), round(255 * green), round(255 * blue)

    def vivid_colour(self) -> Colour:
        red, green, blue = colorsys.hsv_to_rgb(self.chance.random(), self.between(0.7, 1), self.between(0.6, 1))
        return round(255 * red), round(255 * green), round(255 * blue)

    def panel(self, box: Box, fill: Colour, outline: Colour | None = None, radius: float = 0) -> None:
        corners = [round(x) * OVERSAMPLING for x in box]
        width = self.chance.choice([2, 4, 4, 4, 8]) * OVERSAMPLING
        self.draw.rounded_rectangle(corners, round(radius * OVERSAMPLING), fill, outline, width)

    def stroke(self, points: list[Point], colour: Colour, width: float, fill: Colour | None = None) -> None:
        large = [(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in points]
        if fill:
            self.draw.polygon(large, fill)
        self.draw.line(large, colour, round(width * OVERSAMPLING), joint="curve")

    def text(self, box: Box, colour: Colour, size: float) -> None:
        """Fill the box with lines of made-up words in one font."""
        left, top, right, bottom = (round(x * OVERSAMPLING) for x in box)
        path = self.chance.choice(self.chance.choice(self.fonts))
        font = ImageFont.truetype(path, round(size * OVERSAMPLING))
        mask = Image.new("L", (max(right - left, 1), max(bottom - top, 1)))
        for y in range(0, mask.height, round(font.size * self.chance.uniform(1.15, 1.6))):
            words = " ".join(self._word(chinese="CJK" in path.name) for _ in range(12))
            ImageDraw.Draw(mask).text((0, y), words, 255, font)
        self.image.paste(colour, (left, top), mask)

    def _word(self, chinese: bool) -> str:
        length = self.chance.randint(1, 8)
        if chinese:
            return "".join(map(chr, self.chance.choices(CHINESE_AND_KANA, k=length)))
        alphabet = self.chance.choices([LETTERS, string.digits, string.digits + string.punctuation], [12, 2, 1])[0]
        word = "".join(self.chance.choices(alphabet, k=length))
        cased = self.chance.choices([word, word.title(), word.upper()], [6, 3, 1])[0]
        return cased + self.chance.choices(["", ",", ".", ":"], [12, 1, 1, 1])[0]

    def curve(self, box: Box) -> list[Point]:
        """A straight line, a zigzag, an ellipse or a cubic Bezier curve in the box."""
        left, top, right, bottom = box
        a, b, c, d = (complex(self.chance.uniform(left, right), self.chance.uniform(top, bottom)) for _ in range(4))
        times = [n / 64 for n in range(65)]
        turns = [complex(math.cos(math.tau * t), math.sin(math.tau * t)) for t in times]
        flatness = self.chance.choice([0, self.chance.random() / 2])
        ellipse = [(a + b) / 2 + (a - b) / 3 * (turn + flatness / turn) for turn in turns]
        bezier = [(1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t**3 * d for t in times]
        return [(z.real, z.imag) for z in self.chance.choice([[a, b], [a, b, c, d], ellipse, bezier, bezier])]

    def result(self) -> Image.Image:
        return self.image.reduce(OVERSAMPLING)


def draw_text(canvas: Canvas) -> None:
    """Paragraphs in several fonts, sizes and colours, between vivid bars whose colour must not leak into them."""
    top = 0.0
    while top < SIDE:
        light, size = canvas.chance.random() < 0.7, canvas.between(24, 72)
        box = (0, top, SIDE, top + size * canvas.chance.uniform(2.5, 4.5))
        canvas.panel(box, canvas.colour(light))
        canvas.text(box, canvas.colour(not light), size)
        top = box[3]
    for _ in range(canvas.chance.randint(0, 3)):
        start = canvas.chance.uniform(0, SIDE)
        end = start + canvas.between(12, 120)
        canvas.panel(canvas.chance.choice([(start, 0, end, SIDE), (0, start, SIDE, end)]), canvas.vivid_colour())


def draw_interface(canvas: Canvas) -> None:
    """Rows of buttons, fields, table cells and icons."""
    chance, light = canvas.chance, canvas.chance.random() < 0.65
    canvas.panel((0, 0, SIDE, SIDE), canvas.colour(light))
    top = -chance.uniform(0, 30)
    while top < SIDE:
        height, gap, left = canvas.between(50, 130), chance.choice([0, 8, 16, 28]), -chance.uniform(0, 30)
        radius = chance.choice([0, 12, 24, height / 2.2]) if gap else 0
        while left < SIDE:
            is_icon = chance.random() < 0.35
            right = left + (height if is_icon else canvas.between(130, 400))
            is_light = light != (chance.random() < 0.25)
            outline = chance.choice([None, canvas.colour(is_light), canvas.colour(not is_light)])
            canvas.panel((left, top, right, top + height), canvas.colour(is_light), outline, radius)
            inner = (left + height / 5, top + height / 6, right - height / 5, top + height * 5 / 6)
            ink = canvas.colour(not is_light)
            if is_icon:
                for _ in range(chance.randint(1, 3)):
                    canvas.stroke(canvas.curve(inner), ink, canvas.between(3, 9), chance.choice([None, None, ink]))
            else:
                canvas.text(inner, ink, height * 0.52)
            left = right + gap
        top += height + gap


def draw_line_art(canvas: Canvas) -> None:
    """Outlined shapes in flat colours, under thin strokes, a chart's grid and hatching."""
    chance, light = canvas.chance, canvas.chance.random() < 0.8
    canvas.panel((0, 0, SIDE, SIDE), canvas.colour(light))
    everywhere = (-100, -100, SIDE + 100, SIDE + 100)
    for _ in range(chance.choice([0, 4, 10])):
        canvas.stroke(canvas.curve(everywhere), canvas.colour(not light), canvas.between(2, 10), canvas.colour(light))
    if chance.random() < 0.3:
        colour, width = canvas.colour(light), canvas.between(2, 5)
        for place in range(chance.randrange(40), SIDE, chance.randrange(40, 130)):
            canvas.stroke([(place, 0), (place, SIDE)], colour, width)
            canvas.stroke([(0, place), (SIDE, place)], colour, width)
    for _ in range(chance.randint(12, 26)):
        points, colour, width = canvas.curve(everywhere), canvas.colour(not light), canvas.between(1.5, 10)
        spacing = width + canvas.between(8, 24)
        for copy in range(chance.choices([1, 5], [9, 1])[0]):
            canvas.stroke([(x + copy * spacing, y + copy * spacing) for x, y in points], colour, width)


KINDS = {"text": draw_text, "interface": draw_interface, "lines": draw_line_art}


def font_families(folder: Path) -> list[list[Path]]:
    """The font files of each subfolder, so that a family of many weights is drawn no more often than the others."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".ttf", ".ttc", ".otf"))
    return [[path for path in files if path.parent == parent] for parent in sorted({path.parent for path in files})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the images")
    parser.add_argument("--fonts", type=Path, required=True, help="a folder of TrueType or OpenType fonts")
    parser.add_argument("--count", type=int, default=25, help="the number of images of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    fonts = font_families(arguments.fonts)
    if not fonts:
        parser.error(f"{arguments.fonts}: no fonts in this folder")
    if arguments.out.exists():
        parser.error(f"{arguments.out}: already exists")
    arguments.out.mkdir(parents=True)
    for kind, draw in KINDS.items():
        for number in range(arguments.count):
            canvas = Canvas(fonts, random.Random(f"{arguments.seed} {kind} {number}"))
            draw(canvas)
            canvas.result().save(arguments.out / f"{kind}-{number:03}.png")


if __name__ == "__main__":
    main()
