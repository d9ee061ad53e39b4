"""Reads zip and tar archives into memory, with limits on member paths and sizes. Nothing is extracted to disk."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from rotdet.utils.errors import InputError
from rotdet.utils.files import MAX_TEXT_BYTES, decode_text, has_suffix, list_files, read_text

MAX_MEMBER_BYTES = 4 << 30
MAX_EXPANSION_RATIO = 200  # label text compresses about fourfold, and images not at all

_Member = tuple[str, int, Callable[[], bytes]]  # name, uncompressed size, and a function that returns the content


def read_archive(path: Path, *suffixes: str, max_bytes: int | None = None) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yield the relative path and content of each regular file in a zip or tar that has one of the suffixes.

    max_bytes limits the total size of those files. It defaults to MAX_EXPANSION_RATIO times the archive's size.
    """
    limit = max_bytes or MAX_EXPANSION_RATIO * path.stat().st_size + (1 << 20)
    total_bytes = 0
    try:
        for name, size, read in _list_zip(path) if path.suffix.lower() == ".zip" else _list_tar(path):
            member = PurePosixPath(name.replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts:
                raise InputError(f"{path} contains {name!r}, a path outside the archive's directory")
            is_selected = has_suffix(member, *suffixes)
            total_bytes += size if is_selected or max_bytes is None else 0
            if total_bytes > limit or (is_selected and size > MAX_MEMBER_BYTES):
                raise InputError(
                    f"{path} exceeds the uncompressed size limit at {name!r}: "
                    f"{limit:,} bytes in total and {MAX_MEMBER_BYTES:,} per file"
                )
            if is_selected:
                yield member, _read_member(path, name, read)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise _create_damage_error(path, error) from error


def _read_member(path: Path, name: str, read: Callable[[], bytes]) -> bytes:
    try:
        return read()
    except RuntimeError as error:  # encryption, or an unsupported compression method
        raise InputError(f"{path}: {name} cannot be read ({error}); unpack the archive first") from error


def _create_damage_error(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}); delete it and download or create it again")


def _list_zip(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                yield entry.filename, entry.file_size, partial(archive.read, entry)


def _list_tar(path: Path) -> Iterator[_Member]:
    import tarfile

    try:
        with tarfile.open(path) as archive:
            for entry in archive:
                if entry.isfile() and (file := archive.extractfile(entry)):
                    yield entry.name, entry.size, file.read
    except tarfile.TarError as error:
        raise _create_damage_error(path, error) from error


def read_text_files(source: Path) -> Iterator[tuple[Path, str]]:
    """Yield the path and text of each .txt file in a directory or a zip, in sorted order, or of a single file."""
    if source.is_dir():
        yield from ((path, read_text(path)) for path in list_files(source, ".txt"))
    elif has_suffix(source, ".zip"):
        for member, content in sorted(read_archive(source, ".txt", max_bytes=MAX_TEXT_BYTES)):
            yield source / member, decode_text(source / member, content)
    else:
        yield source, read_text(source)
