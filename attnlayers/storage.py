"""Writing files so that a crash never leaves half of one."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch(beside: Path) -> Iterator[Path]:
    """Yield a hidden, unused path in the same folder, and delete what is there afterwards."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    path = beside.with_name(f".attnlayers-{secrets.token_hex(8)}.partial")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` only if the block succeeds."""
    with scratch(path) as partial:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left in a folder. Only for a folder that no other process is writing."""
    for path in folder.glob(".attnlayers-*.partial"):
        path.unlink()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
