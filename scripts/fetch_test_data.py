"""Fetch the third-party files that some tests need: ``python scripts/fetch_test_data.py FOLDER``.

Each source is a GitHub archive. Its files are recognised by the SHA-256 in ``test-data.sha256``, and not by their
paths, so nothing else can ever reach the folder. They keep their own terms, and must not be committed.
"""

import argparse
import hashlib
import sys
import tarfile
from collections import defaultdict
from pathlib import Path
from urllib.request import urlopen

MANIFEST = Path(__file__).with_name("test-data.sha256")
ARCHIVE = "https://github.com/{repository}/archive/{commit}.tar.gz"
# For each part of the folder, its repository and commit. Where that is HEAD, the hashes alone pin the files.
SOURCES = {
    "bench/Set5": ("JingyunLiang/SwinIR", "6545850f"),
    "bench/Set14": ("SergiuDeveloper/FSRCNN-PyTorch", "f91bfbab"),
    "weights/carn_m.pth": ("nmhkahn/CARN-pytorch", "40d3514f81cccd680d846cd5ab07af35f2c8e0e2"),
    "weights/dctlsa-x4.pt": ("zengkun301/DCTLSA", "0756bc85"),
    "sifid": ("tohinz/ConSinGAN", "8b4681fc"),
    "formats/pngsuite": ("lunapaint/pngsuite", "HEAD"),
    "formats/exif-orientation": ("recurser/exif-orientation-examples", "HEAD"),
}
TIMEOUT_SECONDS = 60


def missing_files(folder: Path, part: str) -> dict[str, list[Path]]:
    """Return the paths of one part that are absent or damaged, by their hash."""
    missing = defaultdict(list)
    for digest, name in map(str.split, MANIFEST.read_text("utf-8").splitlines()):
        path = folder / name
        if Path(name).is_relative_to(part) and not (path.is_file() and _sha256(path.read_bytes()) == digest):
            missing[digest].append(path)
    return missing


def fetch(folder: Path, part: str, url: str) -> None:
    """Fill in one part from the archive at ``url``. Raise an OSError if that lacks one of its files."""
    if not (missing := missing_files(folder, part)):
        return
    print(f"Fetching {part} from {url}", file=sys.stderr)
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, tarfile.open(fileobj=response, mode="r|gz") as archive:
        for member in archive:
            content = archive.extractfile(member).read() if member.isfile() else b""
            for path in missing.pop(_sha256(content), []):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            if not missing:
                return
    raise OSError(f"the archive lacks {len(missing)} of the files, such as {next(iter(missing.values()))[0].name}")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, errors = parser.parse_args().folder, []
    for part, (repository, commit) in SOURCES.items():
        try:
            fetch(folder, part, ARCHIVE.format(repository=repository, commit=commit))
        except (OSError, tarfile.TarError) as error:
            errors.append(f"error: cannot fetch {part} from {repository}: {error}")
    if errors:
        sys.exit("\n".join(errors))
    (folder / "complete").touch()  # the Makefile looks for this


if __name__ == "__main__":
    main()
