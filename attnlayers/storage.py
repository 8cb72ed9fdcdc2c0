"""Writing files so that a crash never leaves half of one, and another program's file is never lost."""

import errno
import hashlib
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def scratch(beside: Path) -> Iterator[Path]:
    """Yield a hidden, unused path in the same folder, and delete what is there afterwards."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    path = beside.with_name(f".attnlayers-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield path
    except OSError as error:
        if error.errno in _NO_ROOM:  # the error itself names no file
            raise OSError(f"{beside}: its disk has no room for it ({error.strerror})") from None
        raise
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which becomes ``path`` only if the block succeeds.

    Without ``replace``, a file that has taken the name in the meantime stays, and this raises a FileExistsError.
    """
    with scratch(path) as partial:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            _claim(path)
        partial.replace(path)


def _claim(path: Path) -> None:
    """Of several processes that create a file exclusively, one alone succeeds, on every file system."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(f"{path}: appeared during this run, and was kept") from None


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left in a folder. Only for a folder that no other process is writing."""
    for path in folder.glob(".attnlayers-*.partial"):
        path.unlink()


def remove_abandoned_partials(folder: Path) -> None:
    """Delete what processes of this machine that no longer run have left in a folder. Others may be writing there."""
    for path in folder.glob(f".attnlayers-{_machine()}-*-*.partial"):
        process = path.name.split("-")[2]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            path.unlink(missing_ok=True)


def _machine() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
