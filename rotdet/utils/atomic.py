"""Atomic file writes. Temporary files that a killed process left are removed by the next writer."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

_PARTIAL_PATTERN = f".{'[0-9a-f]' * 12}.partial"
_LOCK_NAME = ".lock"


@cache
def remove_abandoned_partials(directory: Path) -> None:
    """Remove the temporary entries in directory whose writer has died. Lists each directory once per process."""
    for path in directory.glob(_PARTIAL_PATTERN):
        with suppress(OSError):
            if not path.is_dir():
                path.unlink()
                continue
            with (path / _LOCK_NAME).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path, ignore_errors=True)
            path.rmdir()  # NFS keeps the lock file until it is closed


@contextmanager
def partial_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory in parent, from which files can be renamed atomically."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_partials(parent.absolute())
    while True:  # another process can remove the directory between its creation and its locking
        directory = parent / f".{uuid.uuid4().hex[:12]}.partial"
        directory.mkdir()
        try:
            descriptor = os.open(directory / _LOCK_NAME, os.O_WRONLY | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        with suppress(OSError):  # a file system without locks also prevents the removal
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if (directory / _LOCK_NAME).exists():
            break
        os.close(descriptor)
    try:
        yield directory
    finally:
        os.close(descriptor)
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def atomic_file(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that replaces path if the block ends without an error. If durable, fsync it first."""
    try:
        with partial_directory(path.parent) as directory:
            with (directory / "content").open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (directory / "content").replace(path)
    except OSError as error:
        if error.filename is None or ".partial" in str(error.filename):
            error.filename, error.filename2 = str(path), None
        raise


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace path with content. Text is encoded as UTF-8."""
    with atomic_file(path, durable=len(content) > 1 << 20) as file:  # large outputs are the costly ones to lose
        file.write(content.encode() if isinstance(content, str) else content)
