"""Finding the image files in a folder. Every command knows the same formats."""

from pathlib import Path

FORMATS = {
    "PNG": (".png",),
    "JPEG": (".jpg", ".jpeg", ".jfif", ".jpe"),
    "WebP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "TGA": (".tga",),
    "NPY": (".npy",),
}
FORMAT_NAMES = ", ".join(FORMATS)
_SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes}


def find_files(folder: Path, unreadable: list[OSError] | None = None) -> list[Path]:
    """The files under a folder, sorted, through links too. Hidden ones, such as ``._*``, are left out.

    A subfolder that cannot be listed is an error, unless ``unreadable`` is there to collect it.
    """

    def walk(here: Path, above: set[Path]) -> list[Path]:
        if here.resolve() in above:  # a link back up
            return []
        try:
            visible = sorted((path, path.is_dir()) for path in here.iterdir() if not path.name.startswith("."))
        except OSError as error:
            if unreadable is None or here == folder:
                raise
            unreadable.append(error)
            return []
        return [
            file for path, is_dir in visible for file in (walk(path, above | {here.resolve()}) if is_dir else [path])
        ]

    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder")
    return walk(folder, set())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_images(folder: Path) -> list[Path]:
    if found := [path for path in find_files(folder) if is_image(path)]:
        return found
    raise ValueError(f"{folder}: no images in this folder; the formats are {FORMAT_NAMES}")
